"""What `vp.diagnostics()` adds to a fit."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import lightning as L

import lightning_vp as vp
from benchmarks.promise import points
from benchmarks.timing import Timing, timed_fit
from benchmarks.workloads import workload
from examples import common
from lightning_vp.engine import idle
from lightning_vp.engine.trajectory import Demand, Trajectory

_NEVER = 10**9


def _fit(options, network: str, diagnose: bool) -> Timing:
    work = workload(options.fashion, network, 256)
    return timed_fit(work.module, work.train, vp.diagnostics(heldout=work.heldout) * diagnose, max_steps=5000)


def whole_fits(options) -> None:
    """5,000 steps of batch 256 on Fashion-MNIST: a plain fit, then one with the defaults."""
    rows = []
    for network in ("MLP", "CNN"):
        plain, ours = (_fit(options, network, diagnose) for diagnose in (False, True))
        fraction = ours.run.scalars["vp_overhead/fraction"].values[-1]
        ratios = [f"{ours.ratio:.3f}", f"{ours.wall / plain.wall:.3f}"]
        shares = [f"{fraction:.1%}", f"{ours.added / ours.wall:.1%}"]
        rows.append([network, f"{1e3 * plain.plain_step:.1f}", f"{ours.added:.1f}", *ratios, *shares, points(ours.run)])
    header = ["Model", "Step, ms", "Added, s", "By hooks", "Whole fits", "`vp_overhead/fraction`", "Outside clock"]
    common.print_table([*header, "Points"], rows)


@contextlib.contextmanager
def _no_short_cut() -> Iterator[None]:
    """Send every update down the path of a measured one, with every hook called."""
    demand = Trajectory.demand
    with (
        mock.patch.object(Trajectory, "demand", lambda self, step: max(demand(self, step), Demand.GRADIENT)),
        mock.patch.object(idle, "skip_unused_hooks"),
    ):
        yield


def _idle_fit(options, network: str, batch_size: int, epoch: int, ours: bool = True) -> Timing:
    work = workload(options.fashion, network, batch_size)
    small = {"heldout": work.heldout, "heldout_samples": 64, "train_samples": 64, "figures": False}
    callbacks = vp.diagnostics(every_n_steps=_NEVER, **small) if ours else [L.Callback() for _ in range(4)]
    return timed_fit(work.module, work.train, callbacks, max_steps=5 * epoch, limit_train_batches=epoch)


def idle_steps(options) -> None:
    """The median time inside the hooks on a step without a measurement, in the first of five epochs and later."""
    rows = []
    for case in (("MLP", 256, 150), ("CNN", 256, 100), ("ResNet-18", 32, 30), ("MLP, 10⁷", 256, 30)):
        empty, ours, later = (
            _idle_fit(options, *case, ours=False),
            _idle_fit(options, *case),
            range(case[2], 3 * case[2]),
        )
        with _no_short_cut():
            plain = _idle_fit(options, *case)
        added = empty.typical(later), ours.typical(later), ours.typical(range(2, case[2] // 2)), plain.typical(later)
        cells = [f"{1e6 * x:.0f} ({1 + x / ours.plain_step:.3f})" for x in added]
        rows.append([*case[:2], f"{1e3 * ours.plain_step:.1f}", *cells])
    header = ["Model", "Batch", "Step, ms", "Four empty callbacks, µs", "Ours", "In the first epoch", "No short cut"]
    common.print_table(header, rows)
