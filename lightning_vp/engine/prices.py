"""What the library's work costs beside a training step. It is worked out from counts, and no clock is read."""

from dataclasses import dataclass
from typing import NamedTuple

from lightning.pytorch import Trainer

from lightning_vp.core.ranks import Ranks
from lightning_vp.core.space import ParameterSpace
from lightning_vp.probing.loaders import loaders_in
from lightning_vp.probing.work import Count, Work


class _Speed(NamedTuple):
    """Seconds for a floating-point operation, a number in memory, a normal draw and a round of messages."""

    flop: float
    number: float
    draw: float
    message: float = 1.3e-3


#: A backward pass takes longer over a number, since it fills fresh memory.
_TWO_CORES, _TWO_CORES_BACKWARD = _Speed(1 / 115e9, 0.25e-9, 6e-9), _Speed(1 / 115e9, 1.4e-9, 0)
#: An H100's data sheet. The host is slowest beside the fastest card, so that is where a probe's share is largest.
_CARD = _Speed(1 / 35e12, 2e-12, 4e-12, 0.3e-3)
#: How many times as fast as in float32 it multiplies in half precision and in TF32, and a processor in either.
_HALF, _TF32, _HALF_ON_HOST = 12.0, 5.0, 2.0
#: The allowance must be short on a card that is this many times as slow, too, and on a laptop's GPU.
_SLOW_CARD, _LAPTOP = 5.0, 15.0
#: Seconds on the host: Lightning's for an update and a batch, and ours for a pass.
_UPDATE, _BATCH, _PASS = 0.8e-3, 0.9e-3, 0.22e-3
#: The least that a loader without workers takes over an item.
_ITEM = 8e-6
#: Seconds for an operator's call, for each container, item and array that a sandbox saves, and for opening one.
_OPERATOR, _CONTAINER, _ITEM_SAVED, _ARRAY, _SANDBOX = 9e-6, 1.5e-6, 0.2e-6, 50e-6, 1.2e-3


@dataclass(frozen=True)
class Prices:
    """Costs in training steps.

    Attributes:
        second: a second of the host's time.
        forward, gradient: a pass without and with a backward pass, over one update's batches.
        float32: how many times as much such a pass costs in float32 as in training's own precision.
        call: what a pass costs however few its samples.
        vector: one operation on a vector of the trained parameters.
        draw: filling such a vector with normal numbers.
        sandbox: opening a probe and closing it.
        message: a round of messages between the processes.
        slack: what a second's worth of the allowance buys.
    """

    second: float
    forward: float
    gradient: float
    float32: float
    call: float
    vector: float
    draw: float
    sandbox: float
    message: float
    slack: float


def prices_of(trainer: Trainer, ranks: Ranks, space: ParameterSpace, work: Work, items: int) -> Prices:
    """Return the prices for a module whose pass over a batch of `items` is `work`. The first process's hold for all."""
    on_host, tensors, batches = space.device.type == "cpu", len(space.parameters), trainer.accumulate_grad_batches
    speed, back = (_TWO_CORES, _TWO_CORES_BACKWARD) if on_host else (_CARD, _CARD)
    advantage = 1.0 if on_host or not work.spacing else _HALF if work.in_half else _TF32
    messages, watched = speed.message * (ranks.size > 1), 1 + work.state.watched

    def seconds(
        count: Count, speed: _Speed, advantage: float = advantage, slower: float = 1.0, per_call: int = 1
    ) -> float:
        calls = count.operators * _OPERATOR * per_call
        kernels = count.flops * speed.flop / advantage + count.numbers * speed.number
        # A card works while the host calls. Processes on the host share its cores.
        return calls + min(ranks.size, 1.7) * kernels if on_host else max(calls, slower * kernels)

    vector = seconds(Count(1 + tensors, 0, space.size), speed)
    fixed = _PASS + work.state.arrays * 5e-6 + 2 * messages
    fixed += work.state.swept * _ITEM_SAVED / 4 + work.state.written * 2 * speed.number
    forward = fixed + seconds(work.forward, speed, per_call=watched)
    float32 = (fixed + seconds(work.forward, speed, 1.0, per_call=watched)) / forward
    float32 = _HALF_ON_HOST if on_host and work.spacing else float32
    gradient = forward + seconds(work.backward, back, per_call=watched) + 6 * vector + messages
    sandbox = _SANDBOX + work.state.containers * _CONTAINER + work.state.arrays * _ARRAY + 4 * messages
    sandbox += work.state.items * _ITEM_SAVED + 10 * work.state.numbers * speed.number + 3 * vector
    loads_here = all(getattr(loader, "num_workers", None) == 0 for loader in loaders_in(trainer.train_dataloader))
    trained = _BATCH + loads_here * items * _ITEM + seconds(work.forward, speed) + seconds(work.backward, back)
    step = _UPDATE + batches * trained + vector + messages
    call, draw = fixed + work.forward.operators * _OPERATOR * watched, tensors * _OPERATOR + space.size * speed.draw
    slack = forward / (
        fixed
        + seconds(work.forward, speed, slower=_SLOW_CARD if space.device.type == "cuda" else _LAPTOP, per_call=watched)
    )
    costs = 1.0, batches * forward, batches * gradient, float32 * step, call, vector, draw, sandbox, messages, slack
    return ranks.gather(Prices(*(cost / step for cost in costs)))[0]
