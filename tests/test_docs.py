"""The manual agrees with the code, and its examples run."""

import pkgutil
import re
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

import lightning_vp as vp
from tests.harness import CATALOGUE
from tests.models import Model, blob_loaders, blobs, mlp, poisoned
from tests.setups import SETUPS

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
TEXT = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
EXAMPLES = [(name, code) for name, text in TEXT.items() for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL)]


@pytest.mark.parametrize(("page", "code"), EXAMPLES, ids=[page for page, _ in EXAMPLES])
def test_examples_run_without_leaving_anything_out(page, code, tmp_path, monkeypatch, recwarn):
    monkeypatch.chdir(tmp_path)
    (train, val), model = blob_loaders(), Model(mlp())
    before = model.net[0].weight.clone()
    names = {"model": model, "train_loader": train, "val_loader": val, "spare_loader": DataLoader(blobs(128, 3), 16)}
    exec(code, scope := {"L": L, "vp": vp, "torch": torch, **names})
    assert not torch.equal(model.net[0].weight, before) if scope["model"] is model else scope["model"].global_step
    assert not [warning for warning in recwarn if issubclass(warning.category, vp.DiagnosticWarning)]


def spelled_out(patterns):
    """The tags with each optional part present and absent, and with each data set."""
    found = []
    for pattern in patterns:
        if choice := re.search(r"\[(.*?)\]|<set>", pattern):
            parts = ("", choice[1]) if choice[1] else ("batch", "dataset")
            found += spelled_out(pattern.replace(choice[0], part, 1) for part in parts)
        else:
            found.append(pattern)
    return sorted(found)


def test_the_tag_reference_is_the_catalogue_and_the_catalogue_is_what_fits_log(fit):
    rows = [line.split("|")[1] for line in TEXT["tags.md"].splitlines() if line.startswith("| `vp_")]
    families = CATALOGUE.families
    assert spelled_out(re.findall("`(.*?)`", " ".join(rows))) == spelled_out(family.pattern for family in families)
    callbacks = [
        vp.PredictableCovariance({"s": vp.PrefixObservable()}),
        vp.GradientProxies(by_layer=True),
        vp.OutputSensitivity(curvature=True, draws=2),
        vp.BatchAbnormality(watch=True, every_n_steps=20),
        vp.GradientDecomposition(),
        vp.SkipSGD(heldout="val", dry_run=True),
    ]
    loaders = DataLoader(blobs(64, 1, spread=3.0), 16), DataLoader(blobs(256, 2, spread=3.0), 64)
    logged = fit(Model(mlp(64)), callbacks, *loaders, max_steps=200, limit_val_batches=0).tags
    loaders = DataLoader(poisoned(blobs(320, 1), 16, [19], count=6), 16), blob_loaders()[1]
    logged |= fit(Model(mlp()), vp.diagnostics(watch=True), *loaders, max_epochs=1).tags
    ours = [tag for tag in logged if re.match("vp_(?!bands)", tag)]
    assert [tag for tag in ours if not any(family.covers(tag) for family in families)] == []
    unseen = [family.pattern for family in families if not any(map(family.matches, ours))]
    assert unseen == []


def test_the_equations_name_code_that_exists():
    names = re.findall(r"`((?!vp_)[a-z_]+\.[\w.]+)`", TEXT["equations.md"].replace("`lightning_vp.core`", ""))
    assert len(names) > 30
    assert all(pkgutil.resolve_name(f"lightning_vp.core.{name}") for name in names)


def test_each_row_of_the_support_table_is_a_test():
    table = TEXT["support.md"].partition("| Kind |")[2].partition("\n\n")[0]
    assert sorted(re.findall("`(.*?)`", table)) == sorted(SETUPS)
    sources = " ".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").glob("test_*.py"))
    assert all(f"def {name}(" in sources for name in re.findall(r"`(test_\w+)`", TEXT["support.md"]))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", TEXT[page])
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []
