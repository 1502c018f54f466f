"""Reports what happens on the simulated device, which changes its whole process and so runs in another."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.simulated import cases, rules

ROOT = Path(__file__).parents[1]


def names_in(module):
    """The names that pytest gives a module's tests. Each has at most one mark, which lists strings."""
    for name, function in vars(module).items():
        if name.startswith("test_") and callable(function):
            marks = getattr(function, "pytestmark", None)
            yield from (f"{name}[{value}]" for value in marks[0].args[1]) if marks else [name]


NAMES = [*names_in(rules), *names_in(cases)]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated")
    report = folder / "report.xml"
    options = f"--junitxml={report}", f"--basetemp={folder / 'tmp'}", "--tb=short", "-p", "no:cacheprovider"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", rules.__file__, cases.__file__, *options],
        cwd=ROOT,
        env=os.environ | {"TEST_DEVICE": "sim"},
        capture_output=True,
        text=True,
    )
    output = done.stdout[-4000:] + done.stderr[-4000:]
    assert done.returncode in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), output
    found = list(ElementTree.parse(report).iter("testcase"))
    assert {case.get("name") for case in found} == set(NAMES), output
    return {name: [detail for case in found if case.get("name") == name for detail in case] for name in NAMES}


@pytest.mark.xdist_group("simulated")
@pytest.mark.parametrize("name", NAMES)
def test_on_the_device(outcomes, name):
    for detail in outcomes[name]:
        if detail.tag == "skipped":
            pytest.skip(detail.get("message"))
        pytest.fail(detail.text, pytrace=False)


def test_the_gpu_command_in_its_reduced_form():
    environment = os.environ | {"PYTHON": sys.executable}
    done = subprocess.run([ROOT / ".ci/gpu", "--simulated"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout
    assert "Simulated device, " in done.stdout
    header, _, *rows = (line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("|"))
    table = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
    assert list(table) == ["ResNet-50", "GPT-2", "GPT-2 with LoRA"]
    for row in table.values():
        assert 0 < float(row["Plain peak, GB"]) < float(row["Its peak, GB"])
