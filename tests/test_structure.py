"""The shape of the package: who may import whom, and what stays private."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import pydist

ROOT = Path(pydist.__file__).parent
FOLDERS = [
    "core",
    "core.geometry",
    "core.models.families",
    "core.models",
    "core.buffers",
    "core.layouts",
    "core.layouts.kinds",
    "core.layouts.engines",
    "core.planning",
    "core.formats",
    "core.job",
    "core.serving",
    "tensors",
    "tensors.copying",
    "tensors.buffers",
    "tensors.weights",
    "tensors.adapters",
    "tensors.training",
    "tensors.encodings",
    "tensors.running",
    "tensors.nn",
    "shell",
    "shell.group",
    "shell.helpers",
    "shell.transports",
    "shell.sync",
    "shell.stores",
    "shell.checkpoints",
    "shell.publishing",
    "shell.state",
    "engines.quantized",
    "engines",
    "engines.vllm",
    "engines.sglang",
    "engines.trainer",
    "trainers",
    "cli",
    "",
]
"""A folder imports only those before it."""
ALSO_TORCHS = {"_buffers", "_devices", "_modules", "_timeout"}
IMPURE = {"torch", "os", "pathlib", "socket", "time", "subprocess", "warnings"}


def _module(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


PATHS = {_module(path): path for path in ROOT.rglob("*.py")}
TREES = {name: ast.parse(path.read_text()) for name, path in PATHS.items()}


def folder(module):
    return ".".join(PATHS[module].parent.relative_to(ROOT).parts)


def imports(tree):
    """Every module that is imported anywhere in a file, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in TREES or name == "pydist._native" else node.module


GRAPH = {name: set(imports(tree)) & TREES.keys() for name, tree in TREES.items()}


def test_a_folder_imports_only_those_before_it():
    assert {folder(module) for module in TREES} == set(FOLDERS)
    place = {module: FOLDERS.index(folder(module)) for module in TREES}
    assert [(a, b) for a in GRAPH for b in GRAPH[a] if place[b] > place[a]] == []


def test_there_is_no_import_circle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(GRAPH)


def test_core_is_pure():
    core = {name: tree for name, tree in TREES.items() if name.startswith("pydist.core")}
    used = {(name, other.partition(".")[0]) for name in core for other in imports(core[name])}
    assert {pair for pair in used if pair[1] in IMPURE} == set()


def _is_own(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def private_names(tree):
    """Those that a file defines, and those that it uses of anything but itself."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute) and not _is_own(node.value):
            used.add(node.attr)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            defined.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("pydist."):
            used |= {alias.name for alias in node.names}
    return [{n for n in names if n[0] == "_" and n[-1] != "_"} for names in (defined, used)]


def trespasses(trees):
    names = {module: private_names(tree) for module, tree in trees.items()}
    ours = set().union(*(defined for defined, _ in names.values())) - ALSO_TORCHS
    return [(m, name) for m, (defined, used) in names.items() for name in used & ours - defined]


def test_no_module_reaches_into_another():
    assert trespasses(TREES) == []


@pytest.mark.parametrize("code", ["layout._index", "from pydist.core.dtypes import _DTYPES"])
def test_reaching_in_is_noticed(code):
    assert [module for module, _ in trespasses(TREES | {"new": ast.parse(code)})] == ["new"]


def test_every_file_says_what_it_is_for():
    assert [name for name, tree in TREES.items() if not ast.get_docstring(tree)] == []


def test_importing_pydist_and_all_of_core_loads_no_torch():
    core = ", ".join(name for name in TREES if name.startswith("pydist.core"))
    script = f"import sys, pydist.cli, {core}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_public_name_loads_and_is_documented():
    manual = "".join(path.read_text() for path in (Path(__file__).parents[1] / "docs").glob("*.md"))
    for module in (pydist, pydist.nn):
        for name in module.__all__:
            assert getattr(module, name) is not None
            assert f"`{name}" in manual or f".{name}`" in manual, name
    assert not hasattr(pydist, "no_such_name")
