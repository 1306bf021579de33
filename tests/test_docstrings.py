"""What an editor shows of each public function: its arguments, and an example that runs."""

import doctest
import inspect
import re
from pathlib import Path

import pytest
import torch

import pydist


def public():
    for module in (pydist, pydist.nn):
        for name in module.__all__:
            yield name, (value := getattr(module, name))
            for member in vars(value) if inspect.isclass(value) else ():
                if not member.startswith("_") and inspect.isroutine(getattr(value, member)):
                    yield f"{name}.{member}", getattr(value, member)


PUBLIC = {name: value for name, value in public() if callable(value)}
PAGES = [p for p in sorted(Path(__file__).parents[1].glob("docs/*.md")) if ">>>" in p.read_text()]


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring(name, tmp_path, monkeypatch):
    value, text = PUBLIC[name], inspect.getdoc(PUBLIC[name])
    assert text
    if inspect.isroutine(value):
        arguments = set(inspect.signature(value).parameters) - {"self"}
        listed = re.findall(r"(?m)^    ([\w*, ]+):", text.partition("Args:")[2].split("\n\n")[0])
        assert set(re.findall(r"\w+", " ".join(listed))) == arguments
        assert ">>>" in text or ("." in name and not arguments)
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(
        text, {"pydist": pydist, "torch": torch}, name, "", 0
    )
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_in_the_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text().replace("```\n", "\n")
    test = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    assert doctest.DocTestRunner().run(test).failed == 0
