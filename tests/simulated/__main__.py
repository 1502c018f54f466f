"""`python -m tests.simulated MODULE [ARGUMENTS]` runs a module with the device installed."""

import runpy
import sys

from tests import simulated

simulated.install()
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
