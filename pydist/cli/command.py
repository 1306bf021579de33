"""Parses the command line, and turns errors into one line. Commands load torch only to run."""

import argparse
import sys
from collections.abc import Sequence

from pydantic import ValidationError

from pydist.cli import convert, follow, plan, versions
from pydist.cli.help import describe
from pydist.core.errors import PydistError, RankError, explain


def build_parser() -> argparse.ArgumentParser:
    """The parser of all subcommands. Each sets `run`, which returns the exit status."""
    parser = argparse.ArgumentParser(prog="pydist", description="Move weights between layouts.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    plan.add_arguments(
        commands.add_parser("plan", help="show what a reshard would move, from config.json alone")
    )

    convert.add_arguments(
        commands.add_parser("convert", help="write any checkpoint as a Hugging Face folder")
    )

    follow.add_arguments(
        commands.add_parser("follow", help="keep live engines on the newest published version")
    )

    versions.add_arguments(
        commands.add_parser("versions", help="list what has been published in a place")
    )

    # These two modules import torch, so their options are here.
    doctor = commands.add_parser(
        "doctor", help="check this machine and its routes, or some servers"
    )
    describe(
        doctor,
        "With no URL, check this machine: its libraries, its devices and each route between "
        "processes. With URLs, check that those servers can be updated. The exit status is 1 if a "
        "check fails.",
        {
            "This machine": "pydist doctor",
            "Two servers, whose key is in PYDIST_API_KEY": (
                "pydist doctor http://node1:8000 http://node2:8000"
            ),
        },
    )
    doctor.add_argument(
        "urls", nargs="*", default=[], metavar="URL", help="a server that is to be updated"
    )
    doctor.add_argument("--api-key", help=follow.API_KEY_HELP)
    doctor.set_defaults(run=_doctor)

    demo = commands.add_parser("demo", help="reshard a real model between local processes")
    describe(
        demo,
        "Move a real model from a trainer's layout to an engine's, between processes on this "
        "machine, and check the result. It needs no GPU.",
        {
            "A small model from the hub": "pydist demo",
            "A model of your own": "pydist demo models/my-llama",
        },
    )
    demo.add_argument("model", nargs="?", help="a folder or a hub name (default: SmolLM2-135M)")
    demo.set_defaults(run=_demo)
    return parser


def _doctor(arguments: argparse.Namespace) -> int:
    from pydist.cli import doctor

    if arguments.urls:
        is_well = doctor.examine_servers(arguments.urls, arguments.api_key)
    else:
        is_well = doctor.examine_machine()
    return 0 if is_well else 1


def _demo(arguments: argparse.Namespace) -> int:
    from pydist.cli.demo import run

    run(arguments.model)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return its exit status."""
    arguments = build_parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (PydistError, RankError, ValidationError, OSError) as error:
        reason = explain(error) if isinstance(error, ValidationError) else error
        print(f"pydist: {reason}", file=sys.stderr)
        return 2
