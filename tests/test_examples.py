import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_vp as vp
from benchmarks.__main__ import ALL

STUDIES = {
    "schedules": "inverse adam",
    "batch_size": "decay 0.01",
    "skipping": "Early stopping",
    "bad_data": "Onset",
    "ranking": "Self-influence",
}


def test_the_quickstart(tmp_path):
    script = Path(__file__).parents[1] / "examples" / "quickstart.py"
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=True)
    run = vp.read_run(tmp_path / "lightning_logs" / "version_0")
    assert len({111, 222, 333, 444, 555} & set(run.samples["index"][:8])) == 5
    assert run.findings["samples"].brief in done.stdout
    assert run.findings["memorisation"].values["onset_by"] < 600
    assert all(len(run.scalars[f"vp_{tag}/isotropic"].steps) >= 10 for tag in ("sharpness", "deviation"))


@pytest.mark.parametrize("name", STUDIES)
def test_each_study_in_quick_mode(name, tmp_path, capsys):
    importlib.import_module(f"examples.study_{name}").main(["--quick", "--out", str(tmp_path)])
    table = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert any(STUDIES[name] in line for line in table)
    assert not re.search(r"\b(nan|inf)\b", "\n".join(table), re.IGNORECASE)
    assert list(tmp_path.glob("*/events.out.tfevents.*"))


@pytest.mark.parametrize("path", ALL.values())
def test_each_benchmark_can_be_loaded(path):
    module, function = path.split(".")
    assert getattr(importlib.import_module(f"benchmarks.{module}"), function).__doc__
