import logging
import os

import pytest
import torch

from tests.harness import run_fit

torch.set_num_threads(1)
torch.backends.cudnn.deterministic = True  # or two plain fits would differ
os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start
for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
    logging.getLogger(package).setLevel(logging.ERROR)


@pytest.fixture
def fit(tmp_path_factory):
    """`run_fit`, writing to a fresh folder on each call."""
    return lambda *args, **kwargs: run_fit(tmp_path_factory.mktemp("fit"), *args, **kwargs)
