"""The arguments that every diagnostic takes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from lightning_vp.core import checks
from lightning_vp.engine.needs import Needs
from lightning_vp.reporting.findings import Finding
from lightning_vp.reporting.tags import Tag


def _loader(name: str, value: Any) -> Any:
    if value is not None and (isinstance(value, str | Iterator) or not isinstance(value, Iterable)):
        remedy = "Wrap a data set in a `DataLoader`, and turn a generator into a list of batches."
        raise TypeError(f"`{name}` must be a loader that can be read more than once, but got {value!r:.80}. {remedy}")
    return value


class Settings:
    """What a diagnostic is told, and what it declares.

    Args:
        every_n_steps: measure where `(step + 1) % every_n_steps == 0`. By default measurements are spaced to keep
            within `budget`.
        budget: the share of the fit's time that the callbacks without `every_n_steps` may add together. About 3 s
            are allowed in any fit.
        heldout: a loader of data that training never sees. The default, also written "val", is the first validation
            loader.
        heldout_samples: how many held-out samples a measurement uses.
        train_data: a loader of the training set without augmentation. The default is batches that were trained on.
        train_samples: how many training samples a measurement uses.
        sample_memory: the megabytes of host memory that all kept samples may take, where their size is left open.
        loss_fn: `loss_fn(module, batch)` gives per-sample losses of shape (B,), whose mean is the training loss. With
            several optimizers, a list of one for each. The default is the module's `per_sample_loss(batch)` if it has
            one, else what its `training_step` computes.
        seed: seeds the library's own random draws.
        figures: draw the overview and the plots. They are left out if any callback says False.

    Attributes:
        needs: what it asks of the engine.
        tags: the families of tags that it logs.
        turn: its place within each phase, whatever its place in the Trainer's list.
        findings: the latest finding on each topic, the most serious first. All callbacks of a fit hold the same.
        run_card: the latest run card, in Markdown.
        folder: where the run's files are, for `read_run`. It is None without a logger.
    """

    needs = Needs()
    tags: Sequence[Tag] = ()
    turn = 10

    def __init__(
        self,
        *,
        every_n_steps: int | None = None,
        budget: float = 0.05,
        heldout: Any = None,
        heldout_samples: int | None = None,
        train_data: Any = None,
        train_samples: int | None = None,
        sample_memory: float = 512,
        loss_fn: Callable[..., Any] | list[Callable[..., Any]] | None = None,
        seed: int = 0,
        figures: bool = True,
    ) -> None:
        self.every_n_steps = checks.optional_count("every_n_steps", every_n_steps)
        self.budget = checks.number("budget", budget)
        self.heldout = None if isinstance(heldout, str) and heldout == "val" else _loader("heldout", heldout)
        self.heldout_samples = checks.optional_count("heldout_samples", heldout_samples, least=2)
        self.train_data = _loader("train_data", train_data)
        self.train_samples = checks.optional_count("train_samples", train_samples)
        self.sample_memory = checks.number("sample_memory", sample_memory)
        functions = loss_fn if isinstance(loss_fn, Sequence) else [loss_fn]
        if loss_fn is not None and not (functions and all(map(callable, functions))):
            raise TypeError(f"`loss_fn` must be a function `loss_fn(module, batch)`, but got {loss_fn!r:.80}.")
        self.loss_fn = loss_fn
        self.seed = checks.count("seed", seed, least=0)
        self.figures = checks.flag("figures", figures)
        self.run_card = ""
        self.findings: dict[str, Finding] = {}
        self.folder: str | None = None

    @property
    def at_rest(self) -> bool:
        """Whether it has anything to measure without an update, as at the final weights."""
        return not (self.tags and all(tag.at_update for tag in self.tags))

    @property
    def name(self) -> str:
        """What its state is saved under: the class that declares its tags, or else the first of tags of its own."""
        if "tags" in vars(self) and self.tags:
            return f"{type(self).__name__}({self.tags[0].pattern})"
        return next((cls for cls in type(self).__mro__ if vars(cls).get("tags")), type(self)).__name__
