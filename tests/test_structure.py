"""The shape of the package: who may import whom, and what stays private."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter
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
    "core.job",
    "checkpoint.formats",
    "serving.protocol",
    "",
    "integrations",
    "integrations.torch",
    "integrations.deepspeed",
    "copy",
    "copy.flat",
    "shell",
    "shell.helpers",
    "weights.binding",
    "weights.tracing",
    "integrations.transformers",
    "integrations.peft",
    "integrations.megatron",
    "nn",
    "weights",
    "reshard.codecs",
    "reshard.executor",
    "reshard.transports",
    "reshard",
    "checkpoint.storage",
    "checkpoint.readers",
    "checkpoint.writers",
    "checkpoint",
    "checkpoint.publishing",
    "checkpoint.state.entries",
    "checkpoint.state",
    "serving",
    "serving.worker.quantized",
    "serving.worker",
    "integrations.vllm",
    "integrations.sglang",
    "serving.trainer",
    "integrations.trl",
    "integrations.verl",
    "cli",
]
"""A folder imports only those before it, and any library's compat module. "" is the top."""
PURE = ("pydist.core", "pydist.checkpoint.formats", "pydist.serving.protocol")
ALSO_TORCHS = {
    "_buffers",
    "_devices",
    "_handle",
    "_local_tensor",
    "_modules",
    "_params",
    "_shapes",
    "_parameters",
    "_timeout",
    "_version",
}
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


def is_compat(module):
    return module.endswith(".compat")


GRAPH = {name: set(imports(tree)) & TREES.keys() for name, tree in TREES.items()}


def test_a_folder_imports_only_those_before_it():
    assert {folder(module) for module in TREES} == set(FOLDERS)
    place = {module: FOLDERS.index(folder(module)) for module in TREES}
    place |= {module: FOLDERS.index("integrations.torch") for module in TREES if is_compat(module)}
    place |= {"pydist.integrations.compat": FOLDERS.index("integrations")}
    place |= {"pydist.__main__": len(FOLDERS)}
    assert [(a, b) for a in GRAPH for b in GRAPH[a] if place[b] > place[a]] == []


def test_there_is_no_import_circle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(GRAPH)


def test_the_pure_parts_are_pure():
    core = {name: tree for name, tree in TREES.items() if name.startswith(PURE)}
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


def test_no_type_name_is_defined_twice():
    classes = Counter(
        node.name
        for tree in TREES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in classes.items() if count > 1] == []


def test_shipped_code_uses_no_mock():
    assert [name for name, tree in TREES.items() if "unittest" in str(list(imports(tree)))] == []


def test_no_test_imports_another():
    importers = []
    for path in Path(__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
                importers += [path.name for name in names if name.startswith("test_")]
    assert importers == []


def test_every_file_says_what_it_is_for():
    assert [name for name, tree in TREES.items() if not ast.get_docstring(tree)] == []


def test_importing_pydist_and_the_pure_parts_loads_no_torch():
    core = ", ".join(name for name in TREES if name.startswith(PURE))
    script = f"import sys, pydist.cli, {core}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_public_name_loads_and_is_documented():
    manual = "".join(path.read_text() for path in (Path(__file__).parents[1] / "docs").glob("*.md"))
    for module in (pydist, pydist.nn):
        for name in module.__all__:
            assert getattr(module, name) is not None
            assert f"`{name}" in manual or f".{name}`" in manual, name
    assert not hasattr(pydist, "no_such_name")
