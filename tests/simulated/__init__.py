"""A simulated accelerator, "sim", that computes with the CPU's kernels and is as strict as CUDA and MPS together.

`install` changes torch and Lightning for the rest of the process, so only subprocesses of the test suite call it.
"""

import functools


@functools.cache
def install():
    """Make "sim" the process's accelerator, which `accelerator="auto"` then picks."""
    from tests.simulated import autocast, backend, kernels, trainers

    for part in (backend, kernels, autocast, trainers):
        part.install()
