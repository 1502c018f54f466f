"""The held-out loss along a fit: where it was lowest, and how far it has risen since."""

import zlib
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor

from lightning_vp.core.comparisons import Difference, paired, unpaired


def digest(keys: Tensor) -> int:
    """Return one number for a list of samples. It is too short to give any of them away in a checkpoint."""
    return zlib.crc32(keys.numpy().tobytes())


#: A training loss that falls by this factor between two looks has leapt.
_LEAP = 10


@dataclass(frozen=True)
class Look:
    """The held-out losses at one step.

    Attributes:
        samples: the `digest` of the samples behind them.
        train: the mean and the median of the training losses, if there were any.
    """

    step: int
    epoch: int
    losses: Tensor
    samples: int
    train: tuple[float, float] | None


class LearningCurve:
    """Keeps the latest look and the lowest before it. A sample that grows keeps its first members, so looks pair up.

    Attributes:
        first: the first look's step, its mean loss, and its gap or else 0.
        rise: the latest loss minus the lowest before it.
        leap: the steps of the last two looks between which the training set was fitted at one go, and the lower of
            their losses. A far lower one may lie between them.
    """

    def __init__(self) -> None:
        self.looks, self.first = 0, (0, 0.0, 0.0)
        self.latest: Look | None = None
        self.lowest: Look | None = None
        self.rise: Difference | None = None
        self.leap: tuple[int, int, float] | None = None

    @property
    def best(self) -> Look | None:
        """The look with the lowest loss, the latest included."""
        return self.lowest if self.rise and self.rise.value > 0 else self.latest

    @property
    def grown(self) -> bool:
        """Whether the latest look has more samples than the lowest, so that `rise` rests on a part of them."""
        return bool(self.latest and self.lowest and len(self.latest.losses) > len(self.lowest.losses))

    def add(self, look: Look, keys: Tensor) -> None:
        """Take a look, with a key for each of its samples. One at the step of the latest replaces that."""
        if self.latest is None or look.step != self.latest.step:
            self.lowest, self.looks = self.best, self.looks + 1
        if self.latest and look.train:
            before, now = self.latest.losses.mean().item(), look.losses.mean().item()
            if 0 <= look.train[0] < min((self.latest.train or (before,))[0] / _LEAP, now / 2):
                self.leap = self.latest.step, look.step, min(before, now)
        self.latest = look
        if self.lowest is None:
            mean = look.losses.mean().item()
            self.first = look.step, mean, mean - look.train[0] if look.train else 0.0
        elif digest(keys[: (count := len(self.lowest.losses))]) == self.lowest.samples:
            self.rise = paired(look.losses[:count], self.lowest.losses)
        else:
            self.rise = unpaired(look.losses, self.lowest.losses)

    def state_dict(self) -> dict[str, Any]:
        """Return the state in plain containers."""
        looks = {name: look and asdict(look) for name, look in (("latest", self.latest), ("lowest", self.lowest))}
        rise = self.rise and tuple(self.rise)
        return {"looks": self.looks, "first": self.first, "rise": rise, "leap": self.leap, **looks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict`."""
        self.looks, self.first, self.rise = state["looks"], state["first"], state["rise"] and Difference(*state["rise"])
        self.leap = state["leap"]
        looks = (state[name] and Look(**state[name]) for name in ("latest", "lowest"))
        self.latest, self.lowest = (look and replace(look, losses=look.losses.cpu()) for look in looks)
