"""How often the findings are right, on fits whose truth is known."""

import contextlib
import io
import multiprocessing
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import lightning as L
import torch
from torch.utils.data import DataLoader

import lightning_vp as vp
from benchmarks.scenarios import SCENARIOS, Case
from examples import common

_ALARMS = {"diverged", "leaked", "differs", "harmful", "abnormal"}
_CLEAR = {"ok", "none", "harmless"}
#: A true rise of the test loss above the first is plain. Below the second, "harmful" is a false alarm.
_PLAIN_RISE, _NO_RISE = 0.15, 0.025
#: Above this share of the test loss, a gap is not "none". Below the second it plainly is.
_PLAIN_GAP, _NO_GAP = 0.3, 0.1


class _Truth(L.Callback):
    """Scores the test set thirty times in a fit."""

    def __init__(self, case: Case) -> None:
        self.case, self.losses = case, []

    def score(self, data) -> float:
        module = self.case.module
        with torch.no_grad(), torch.random.fork_rng([]):
            torch.manual_seed(0)
            return module.loss(module.net, *(x.to(module.device) for x in data.tensors)).item()

    def on_train_batch_end(self, trainer, module, *_) -> None:
        if trainer.global_step % (self.case.steps // 30) == 0 or trainer.global_step == self.case.steps:
            self.losses.append(self.score(self.case.test))


class Outcome(NamedTuple):
    plain: bool
    right: bool
    false_all_clear: bool
    false_alarm: bool
    said: str
    rise: float
    gap: float
    findings: dict[str, vp.Finding]


def outcome(data: common.Data, name: str, seed: int) -> Outcome:
    """Run one fit with the default callbacks, and judge its findings."""
    L.seed_everything(seed, verbose=False)
    case = SCENARIOS[name](data)
    truth, callbacks = _Truth(case), vp.diagnostics(figures=False, **case.arguments)
    loaders = common.loader(case.train, 64, collate_fn=case.collate), DataLoader(case.val, 256)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore", vp.DiagnosticWarning)
        warnings.simplefilter("error", vp.DiagnosticFailure)
        options = {"max_steps": case.steps, "accelerator": "cpu", "limit_val_batches": 0}
        common.trainer([truth, *callbacks], folder, **options).fit(case.module, *loaders)
    said = {topic: finding.verdict for topic, finding in callbacks[0].findings.items()}
    last, expected = truth.losses[-1], {topic: verdicts.split() for topic, verdicts in case.expected.items()}
    rise, gap = last / min(truth.losses) - 1, 1 - truth.score(case.train) / last
    true = {*case.allowed, *(x for verdicts in expected.values() for x in verdicts if x != "harmful")}
    alarms = _ALARMS - true - ({"harmful"} if rise > _NO_RISE else set())
    memorisation = said["memorisation"]
    cleared = [
        *(said[topic] in _CLEAR - {*verdicts} for topic, verdicts in expected.items() if topic != "memorisation"),
        memorisation in _CLEAR and not rise < _PLAIN_RISE,
        memorisation == "none" and (gap > _PLAIN_GAP or "none" not in expected.get("memorisation", ["none"])),
    ]
    wanted = expected.get("memorisation", [])
    plain = rise > _PLAIN_RISE if wanted == ["harmful"] else "harmful" in wanted or not wanted or rise < _NO_RISE
    plain &= wanted != ["none"] or gap < _NO_GAP
    right = all(said[topic] in verdicts for topic, verdicts in expected.items())
    shown = "/".join(said[topic] for topic in expected)
    return Outcome(plain, right, any(cleared), bool(alarms & {*said.values()}), shown, rise, gap, callbacks[0].findings)


@cache
def _fashion(folder: Path | None) -> common.Data:
    torch.set_num_threads(1)
    return common.fashion_mnist(folder)


def _in_a_worker(folder: Path | None, name: str, seed: int) -> Outcome:
    return outcome(_fashion(folder), name, seed)


def table(options) -> None:
    """Each scenario with the default callbacks. A run is plain if the test set confirms what the scenario intends."""
    rows, everything, seeds = [], [], range(options.seed * 1000, options.seed * 1000 + options.runs)
    with ProcessPoolExecutor(torch.get_num_threads(), multiprocessing.get_context("spawn")) as pool:
        pending = {name: pool.map(partial(_in_a_worker, options.data, name), seeds) for name in SCENARIOS}
        for name, results in [*((name, list(x)) for name, x in pending.items()), ("All", everything)]:
            everything += results * (name != "All")
            said = ", ".join(f"{verdict} {count}" for verdict, count in Counter(x.said for x in results).most_common())
            plain = [x.right for x in results if x.plain]
            errors = sum(x.false_all_clear for x in results), sum(x.false_alarm for x in results)
            rows.append([name, said * (name != "All"), f"{sum(plain)} of {len(plain)}", *errors])
    common.print_table(["Scenario", "Verdicts", "Right, of the plain runs", "False all-clears", "False alarms"], rows)
