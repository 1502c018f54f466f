"""Run the benchmarks that docs/performance.md and docs/calibration.md report. Each prints a Markdown table."""

import argparse
import importlib
import inspect
import platform
import time
from functools import cached_property
from pathlib import Path

import torch

from benchmarks.large import device_name
from examples import common

SPEED = {
    "promise": "promise.grid",
    "overhead": "overhead.whole_fits",
    "idle": "overhead.idle_steps",
    "measurement": "measurements.against_bare_work",
    "schedules": "measurements.five_schedules",
    "features": "measurements.features",
    "skipping": "skipping.cost",
    "sensitivity": "estimators.output_sensitivity",
    "trace": "estimators.hessian_trace",
    "noise": "estimators.gradient_noise",
    "rate": "estimators.rate_function",
    "memory": "footprint.memory",
    "frozen": "frozen.memory",
    "scaling": "footprint.scaling",
    "interfaces": "footprint.interfaces",
}
CALIBRATION = {
    "tails": "false_alarms.known_distributions",
    "small": "false_alarms.smallest_samples",
    "epochs": "false_alarms.first_epochs",
    "onset": "detection.onset",
    "pipelines": "detection.pipelines",
    "labels": "detection.wrong_labels",
    "verdicts": "verdicts.table",
    "scattered": "wrong_labels.scattered",
    "planted": "wrong_labels.planted_line",
    "screening": "skipping.missed_skips",
}
ALL = SPEED | CALIBRATION | {"large": "large.half_precision"}
GROUPS = {"speed": SPEED, "calibration": CALIBRATION}


class Options(argparse.Namespace):
    """The arguments, and the data of the sections that use it."""

    @cached_property
    def fashion(self) -> common.Data:
        return common.fashion_mnist(self.data)


def main() -> None:
    parser = common.arguments(__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(GROUPS | ALL)} (default: speed)")
    parser.add_argument("--losses", type=Path, help="an .npz file with `heldout_losses`, one row a model, for `tails`")
    parser.add_argument(
        "--seed", type=int, default=1, help="draws the settings of `promise` and the fits of `verdicts`"
    )
    parser.add_argument("--runs", type=int, default=20, help="the fits of each scenario of `verdicts`")
    parser.add_argument("--longest", type=float, default=60, help="about the seconds of its longest fit")
    parser.add_argument("--steps", type=int, default=2000, help="the length of the fits of `large`")
    parser.add_argument("--tiny", action="store_true", help="shrink the models of `large`, to check that it runs")
    options = parser.parse_args(namespace=Options())
    names = [name for given in options.names or ["speed"] for name in GROUPS.get(given, [given])]
    if unknown := set(names) - ALL.keys():
        parser.error(f"there is no benchmark named {', '.join(sorted(unknown))}")
    device = device_name() if torch.accelerator.is_available() else f"{platform.machine()} CPU"
    print(f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    for name in names:
        module, function = ALL[name].split(".")
        benchmark, began = getattr(importlib.import_module(f"benchmarks.{module}"), function), time.perf_counter()
        print(f"## {name}\n\n{inspect.getdoc(benchmark)}\n", flush=True)
        benchmark(options)
        print(f"({time.perf_counter() - began:.0f} s)\n", flush=True)


if __name__ == "__main__":
    main()
