"""`pydist follow`: keeps live engines on the newest published version."""

import argparse
import logging
import math
from typing import get_args

from pydist.checkpoint.storage.lookup import open_storage
from pydist.core.errors import PydistError
from pydist.serving.protocol.commands import InFlight

API_KEY_HELP = "the servers' key (default: PYDIST_API_KEY, which other users cannot see in ps)"
_INTERRUPTED = 130
"""The exit status that shells give to a process that Ctrl-C has ended."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `pydist follow`."""
    parser.add_argument("place", help="a Publisher's folder or URL")
    parser.add_argument("urls", nargs="+", metavar="URL", help="a server that is to be updated")
    parser.add_argument("--api-key", help=API_KEY_HELP)
    parser.add_argument(
        "--in-flight",
        type=str.lower,
        choices=get_args(InFlight),
        default="wait",
        help="what becomes of running requests (default: wait)",
    )
    parser.add_argument("--address", help="where to listen for the engines' workers")
    parser.add_argument("--port", type=int, help="default: a free one")
    parser.add_argument(
        "--poll", type=float, default=1.0, metavar="SECONDS", help="between looks (default: 1)"
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="published tensors that no engine is to get",
    )
    parser.add_argument(
        "--allow-different",
        action="append",
        default=[],
        metavar="NAME",
        help="a config setting in which the engines are meant to differ from the published model",
    )
    parser.add_argument(
        "--allow-adapter",
        dest="allow_adapters",
        action="append",
        default=[],
        metavar="PATTERN",
        help="adapters whose base is meant to change",
    )
    parser.set_defaults(run=_follow)


def _follow(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.poll < math.inf:
        raise PydistError(f"--poll must be a positive number of seconds, not {arguments.poll}")
    from pydist.serving.trainer.builtin import listed_engines
    from pydist.serving.trainer.connect import connect_engines
    from pydist.serving.trainer.follower import Follower, following
    from pydist.shell.process import process_group

    urls = listed_engines(arguments.urls)
    options = {
        "api_key": arguments.api_key,
        "address": arguments.address,
        "port": arguments.port,
        "skip": arguments.skip,
        "allow_different": arguments.allow_different,
        "allow_adapters": arguments.allow_adapters,
    }
    with process_group("gloo") as setting:
        logging.basicConfig(
            format="pydist: %(message)s", level="WARNING" if setting.is_master else "ERROR"
        )
        follower = Follower(
            open_storage(arguments.place),
            lambda weights, layout: connect_engines(urls, weights, layout=layout, **options),
            arguments.in_flight,
        )
        try:
            for version in following(follower, arguments.poll):
                if setting.is_master:
                    print(f"serving version {version}", flush=True)
        except KeyboardInterrupt:
            return _INTERRUPTED
    return 0
