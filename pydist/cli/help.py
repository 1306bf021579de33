"""The text that a subcommand's `--help` has above and below its options."""

import argparse
import textwrap
from collections.abc import Mapping

_WIDTH = 78


def describe(
    parser: argparse.ArgumentParser, description: str, examples: Mapping[str, str]
) -> None:
    """Give a subcommand its description, and its examples: a command line for each purpose."""
    # This formatter wraps neither text, so a command line can be copied as it stands.
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.description = textwrap.fill(description, _WIDTH)
    shown = [f"  # {purpose}\n  {command}" for purpose, command in examples.items()]
    parser.epilog = "examples:\n" + "\n\n".join(shown)
