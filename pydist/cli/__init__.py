"""The `pydist` command.

command.py parses the command line, and turns an error into one line and exit status 2. Each
subcommand has a file, which only reads its options, calls the library and prints:

- plan.py shows what a reshard would move. layout_string.py parses its layouts.
- convert.py writes any checkpoint as a Hugging Face folder.
- follow.py keeps live engines on the newest published version.
- doctor.py checks this machine, or some servers.
- demo.py reshards a real model between local processes.

`pydist plan` and `--help` must be quick, so building the parser loads no torch. A subcommand
imports what needs torch only when it runs.

To add a subcommand, write a file whose `add_arguments(parser)` sets `run` to a function from the
parsed arguments to an exit status, and call it in `build_parser`. It also calls `describe`
(help.py), which gives `--help` a description and examples.
"""

from pydist.cli.command import main  # The installed script calls `pydist.cli:main`.

__all__ = ["main"]
