import ast
import subprocess
import sys
from pathlib import Path

import pydist

ROOT = Path(pydist.__file__).parent


def imports(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


def test_importing_pydist_and_all_of_core_loads_no_torch():
    script = """
import importlib, pkgutil, sys, pydist, pydist.cli, pydist.core
for module in pkgutil.walk_packages(pydist.core.__path__, "pydist.core."):
    importlib.import_module(module.name)
assert "pydist.core.layouts.vllm" in sys.modules and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_imports_run_one_way():
    impure = ("torch", "os", "pathlib", "socket", "time", "pydist.shell", "pydist.tensors")
    assert not [name for name in imports("core") if name.startswith(impure)]
    assert not [name for name in imports("tensors") if name.startswith("pydist.shell")]


def test_every_public_name_loads_and_is_documented():
    manual = "".join(path.read_text() for path in (Path(__file__).parents[2] / "docs").iterdir())
    for module in (pydist, pydist.nn):
        for name in module.__all__:
            assert getattr(module, name) is not None
            assert f"`{name}" in manual or f".{name}`" in manual, name
    assert not hasattr(pydist, "no_such_name")
