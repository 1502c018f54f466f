"""What the five studies share: their command line, and means with error bars."""

import statistics
from dataclasses import dataclass
from pathlib import Path

import lightning_vp as vp
from examples import common


@dataclass(frozen=True)
class Study:
    """`quick` swaps Fashion-MNIST for the digits and shrinks every run, to check that a study works."""

    data: common.Data
    quick: bool
    folder: Path

    def pick(self, full, quick):
        return quick if self.quick else full

    @property
    def seeds(self) -> range:
        return range(self.pick(3, 2))

    def save(self, name: str, runs: dict[str, vp.Run], tags: list[str]) -> None:
        vp.compare_runs(runs, tags).savefig(self.folder / f"{name}.png")
        print(f"The plot and the runs are in {self.folder}. To browse them: tensorboard --logdir {self.folder}")


def start(description: str | None, name: str, argv: list[str] | None) -> Study:
    """Parse the command line and load the data."""
    parser = common.arguments(description)
    parser.add_argument("--quick", action="store_true", help="a few seconds on the digits")
    parser.add_argument("--out", type=Path, default=Path("lightning_logs", name), help="where runs and plots go")
    options = parser.parse_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    return Study(common.digits() if options.quick else common.fashion_mnist(options.data), options.quick, options.out)


def last(run: vp.Run, tag: str) -> float:
    """Return a tag's last value, or NaN if the run has none."""
    return run.scalars[tag].values[-1] if tag in run.scalars else float("nan")


def over_seeds(values: list[float]) -> str:
    """Return the mean ± its standard error."""
    mean = statistics.fmean(values)
    return f"{mean:.3g} ± {(sum((x - mean) ** 2 for x in values) / (len(values) - 1) / len(values)) ** 0.5:.1g}"
