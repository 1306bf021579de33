"""Each subcommand's `--help` says what it does, and has examples that it would accept."""

import argparse
import shlex

import pytest

from pydist import cli
from pydist.cli.command import build_parser

(COMMANDS,) = [
    action.choices
    for action in build_parser()._actions
    if isinstance(action, argparse._SubParsersAction)
]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_a_description_and_examples_that_parse(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([name, "--help"])
    text = capsys.readouterr().out
    _usage, description, *_ = text.split("\n\n")
    assert description.endswith(".")
    assert description[0].isupper()

    _, _, examples = text.partition("\nexamples:\n")
    lines = examples.replace("\\\n", " ").splitlines()
    commands = [shlex.split(line, comments=True) for line in lines]
    commands = [words[words.index("pydist") + 1 :] for words in commands if words]
    assert commands
    for words in commands:
        assert words[0] == name
        build_parser().parse_args(words)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_explained(name):
    assert [action.dest for action in COMMANDS[name]._actions if not action.help] == []
