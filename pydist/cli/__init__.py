"""The `pydist` command, with a file for each subcommand."""

from pydist.cli.command import main

__all__ = ["main"]
