"""Random generators of every kind that users hold: how to save, restore and seed each."""

import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.quasirandom import SobolEngine

from lightning_vp.core.randomness import seed_for


class _Access(NamedTuple):
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], Any]
    seed: Callable[[Any, int], Any]


def _set_bits(bits: Any, state: Any) -> None:
    bits.state = state


def _seed_bits(bits: Any, seed: int) -> None:
    bits.state = type(bits)(seed).state


def _set_sobol(engine: SobolEngine, state: Any) -> None:
    engine.quasi, engine.num_generated = state[0].clone(), state[1]


GENERATORS: dict[type, _Access] = {
    torch.Generator: _Access(torch.Generator.get_state, torch.Generator.set_state, torch.Generator.manual_seed),
    SobolEngine: _Access(
        lambda g: (g.quasi.clone(), g.num_generated), _set_sobol, lambda g, s: g.fast_forward(s % 4096)
    ),
    np.random.BitGenerator: _Access(lambda g: g.state, _set_bits, _seed_bits),
    np.random.Generator: _Access(
        lambda g: g.bit_generator.state,
        lambda g, state: _set_bits(g.bit_generator, state),
        lambda g, seed: _seed_bits(g.bit_generator, seed),
    ),
    np.random.RandomState: _Access(
        lambda g: g.get_state(legacy=False),
        np.random.RandomState.set_state,
        lambda g, seed: g.set_state(getattr(np.random, g.get_state(legacy=False)["bit_generator"])(seed).state),
    ),
    random.SystemRandom: _Access(lambda g: None, lambda g, state: None, lambda g, seed: None),
    random.Random: _Access(random.Random.getstate, random.Random.setstate, random.Random.seed),
}


class SavedGenerators:
    """The states of some generators."""

    def __init__(self, generators: Iterable[Any]) -> None:
        self._saved = [
            (generator, access, access.get(generator))
            for generator in generators
            for access in [next(access for cls, access in GENERATORS.items() if isinstance(generator, cls))]
        ]

    def restore(self) -> None:
        """Put each back."""
        for generator, access, state in self._saved:
            access.set(generator, state)

    def seed(self, seed: int) -> None:
        """Give each a stream of its own that depends on `seed`."""
        for number, (generator, access, _) in enumerate(self._saved):
            access.seed(generator, seed_for(seed, "generator", number))
