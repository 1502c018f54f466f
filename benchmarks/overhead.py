"""What `vp.diagnostics()` adds to a fit."""

import contextlib
import re
from collections.abc import Iterator
from unittest import mock

import lightning as L

import lightning_vp as vp
from benchmarks.timing import Timing, timed_fit
from benchmarks.workloads import workload
from examples import common
from lightning_vp.engine import idle
from lightning_vp.engine.trajectory import Demand, Trajectory

_CURVES = ("vp_deviation/isotropic", "vp_sharpness/isotropic", "vp_abnormality/batch", "vp_loss/gap")
_NEVER = 10**9


def _points(timing: Timing) -> int:
    return min(len(timing.run.scalars[tag].steps) for tag in _CURVES)


def _error_bar(timing: Timing) -> str:
    value, stderr = (timing.run.scalars[f"vp_sharpness/isotropic{part}"].values[-1] for part in ("", "/stderr"))
    return f"{stderr / abs(value):.0%}"


def _fit(options, network: str, batch_size: int, steps: int, diagnose: bool = True, **shared) -> Timing:
    work = workload(options.fashion, network, batch_size)
    data = work.whole_samples if shared.get("every_n_steps") else {"heldout": work.heldout}
    callbacks = vp.diagnostics(**data, **shared) if diagnose else []
    return timed_fit(work.module, work.train, callbacks, max_steps=steps)


def whole_fits(options) -> None:
    """5,000 steps of batch 256 with the defaults. Two pairs of fits each, in the order plain, ours, ours, plain."""
    rows = []
    for network in ("MLP", "CNN"):
        first, *ours, last = (_fit(options, network, 256, 5000, diagnose) for diagnose in (False, True, True, False))
        fraction = ours[0].run.scalars["vp_overhead/fraction"].values[-1]
        rows.append(
            [
                network,
                f"{1e3 * first.plain_step:.1f}",
                ", ".join(f"{timing.ratio:.3f}" for timing in ours),
                ", ".join(f"{a.wall / b.wall:.3f}" for a, b in zip(ours, (first, last), strict=True)),
                f"{fraction:.2%} against {ours[0].added / ours[0].wall:.2%}",
                _points(ours[0]),
                _error_bar(ours[0]),
            ]
        )
    header = ["Model", "Step, ms", "By hooks", "Whole fits", "`vp_overhead/fraction` and outside clock", "Points"]
    common.print_table([*header, "Sharpness error"], rows)


def other_models(options) -> None:
    """Other sizes. The large models run a few steps with `every_n_steps`, so only their cost per measurement counts."""
    cases = [("Small MLP", 32, 5000, None), ("MLP", 1024, 1000, None), ("Transformer", 256, 500, None)]
    cases += [("ResNet-18", 256, 6, 6), ("MLP, 10⁷", 256, 12, 6), ("MLP, 10⁸", 256, 4, 4)]
    rows = []
    for network, batch_size, steps, period in cases:
        timing = _fit(options, network, batch_size, steps, every_n_steps=period)
        counted = re.findall(r"counts as ([\d.]+)", timing.run.texts["vp_run_card"])[0]
        full = set(timing.run.scalars["vp_deviation/isotropic"].steps) & set(
            timing.run.scalars["vp_sharpness/isotropic"].steps
        )
        measured = timing.typical(full) / timing.plain_step
        whole = [f"{timing.ratio:.3f}", _points(timing)] if period is None else ["", ""]
        rows.append(
            [
                network,
                batch_size,
                steps,
                f"{1e3 * timing.plain_step:.1f}",
                counted,
                f"{measured:.1f}",
                *whole,
                _error_bar(timing),
            ]
        )
    header = [
        "Model",
        "Batch",
        "Steps",
        "Step, ms",
        "Measurement: counted steps",
        "Measured steps",
        "By hooks",
        "Points",
    ]
    common.print_table([*header, "Sharpness error"], rows)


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
