"""The packages depend on each other in one direction, read from the source with every kind of import counted."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from tests.harness import CALLBACKS

PACKAGE = Path(__file__).parents[1] / "lightning_vp"
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in PACKAGE.rglob("*.py")
}
BELOW = {
    "core": set(),
    "probing": {"core"},
    "reporting": {"core"},
    "engine": {"core", "probing", "reporting"},
    "callbacks": {"core", "probing", "reporting", "engine"},
}


def imports(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (x if (x := f"{node.module}.{alias.name}") in TREES else node.module for alias in node.names)


def modules_of(package):
    found = [module for module in TREES if module.startswith(f"lightning_vp.{package}.")]
    assert found
    return found


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: set(imports(module)) & TREES.keys() for module in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


@pytest.mark.parametrize("package", BELOW)
def test_a_package_imports_only_those_below_it(package):
    used = {name for module in modules_of(package) for name in imports(module)}
    assert {f"{name}.".split(".")[1] for name in used & TREES.keys()} <= BELOW[package] | {package}
    if package == "core":
        assert not {name.partition(".")[0] for name in used} & {"lightning", "pytorch_lightning"}


def test_the_engine_names_no_callback():
    names = re.compile("|".join(callback.__name__ for callback in CALLBACKS))
    assert [module for module in modules_of("engine") if names.search(ast.unparse(TREES[module]))] == []


def test_private_names_of_other_packages_stand_in_one_module():
    nodes = [(module, node) for module, tree in TREES.items() for node in ast.walk(tree)]
    ours = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    attributes = [(module, node) for module, node in nodes if isinstance(node, ast.Attribute)]
    ours |= {node.attr for _, node in attributes if ast.unparse(node.value) == "self"}
    foreign = {
        (module, node.attr)
        for module, node in attributes
        if re.match("_(?!replace)[a-z]", node.attr) and node.attr not in ours
    }
    assert {x for x in foreign if x[0] != "lightning_vp.probing.internals"} == {
        ("lightning_vp.core.space", "_foreach_norm"),
        ("lightning_vp.probing.isolation", "_exit"),  # os._exit is public
    }
