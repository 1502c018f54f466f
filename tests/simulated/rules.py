"""The device is as strict as the cases rely on. Run like cases.py."""

import pytest
import torch
from torch import nn

from tests.simulated.machine import NAME, DeviceLost, machine


@pytest.fixture
def x():
    machine.restart()
    return torch.arange(4.0, device=NAME)


REFUSED = {
    "a cast to float64": (lambda x: x.double(), "float64"),
    "an upload of float64": (lambda x: torch.ones(2, dtype=torch.float64).to(x.device), "float64"),
    "a download as float64": (lambda x: x.to("cpu", torch.float64), "float64"),
    "a sum in float64": (lambda x: x.sum(dtype=torch.float64), "float64"),
    "a promotion to float64": (lambda x: x.sum().mul(torch.ones((), dtype=torch.float64)), "float64"),
    "mixed devices": (lambda x: x + torch.ones(4), "is on cpu"),
    "device indices into the host": (lambda x: torch.ones(4).index_select(0, x.long()), "is on cpu"),
    "a host generator": (lambda x: x.normal_(generator=torch.Generator()), "generator"),
}
BAD_INDICES = {
    "index": lambda x: x[x.long() + 1],
    "gather": lambda x: x.gather(0, x.long() + 1),
    "index_add": lambda x: x.index_add(0, x.long() + 1, x),
    "embedding": lambda x: nn.functional.embedding(x.long() + 1, x[:, None]),
    "label": lambda x: nn.functional.cross_entropy(x.expand(4, 4), x.long() + 1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_device_refuses(x, name):
    action, text = REFUSED[name]
    with pytest.raises((TypeError, RuntimeError), match=text):
        action(x)
    assert x.sum().item() == 6


@pytest.mark.parametrize("name", BAD_INDICES)
def test_a_bad_index_is_fatal(x, name):
    for action in (BAD_INDICES[name], torch.sum, torch.Tensor.cpu):
        with pytest.raises(DeviceLost):
            action(x)


def test_the_device_has_its_own_stream(x):
    torch.manual_seed(0)
    module, host = torch.get_device_module(torch.accelerator.current_accelerator()), torch.get_rng_state()
    state, drawn = module.get_rng_state(), torch.rand_like(x).tolist()
    assert torch.equal(torch.get_rng_state(), host)
    assert torch.rand(4).tolist() != drawn != torch.rand_like(x).tolist()
    module.set_rng_state(state)
    assert torch.rand_like(x).tolist() == drawn


def test_reads_are_counted_and_pay_for_queued_work(x):
    for read in (torch.Tensor.tolist, torch.nonzero, lambda x: x[0].item(), lambda x: x.equal(x), lambda x: x[x > 0]):
        reads, waited, machine.delay = machine.reads, machine.waited, 1.0
        x = x[torch.arange(4)] + 1
        assert (machine.reads, machine.waited) == (reads, waited)
        read(x)
        assert machine.reads == reads + 1
        assert machine.waited >= waited + 2


def test_memory_is_counted(x):
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    view = x.new_empty(1000)[:10]
    assert torch.accelerator.memory_allocated() == before + 4000
    del view
    assert torch.accelerator.memory_allocated() == before == torch.accelerator.max_memory_allocated() - 4000


def test_autocast(x):
    with torch.autocast(NAME, torch.bfloat16):
        product = x[:, None] @ x[None]
        assert (product.dtype, product.softmax(0).dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_recurrent_cells_agree_with_the_cpu(x, kind):
    layer = getattr(nn, kind)(1, 3)
    expected = layer(x.cpu()[:, None])[0]
    torch.testing.assert_close(layer.to(NAME)(x[:, None])[0].cpu(), expected)
