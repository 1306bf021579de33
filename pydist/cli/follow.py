"""`pydist follow`: keeps live engines on the newest published version."""

import argparse
import logging
import math
from datetime import UTC, datetime
from typing import TYPE_CHECKING, get_args

from pydist.checkpoint.storage.lookup import open_storage
from pydist.cli.help import describe
from pydist.core.errors import PydistError, abbreviate
from pydist.core.planning.summary import in_units
from pydist.serving.protocol.commands import InFlight

if TYPE_CHECKING:
    from pydist.serving.trainer.follower import FollowOptions, ServedVersion

API_KEY_HELP = "the servers' key (default: PYDIST_API_KEY, which other users cannot see in ps)"
_INTERRUPTED = 130
"""The exit status that shells give to a process that Ctrl-C has ended."""
_LONGEST_SECONDS = 1e6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `pydist follow`."""
    describe(
        parser,
        "Keep vLLM and SGLang servers on the newest version that a Publisher has written. It "
        "prints a line with the engines, bytes and seconds of each update, and runs until it is "
        "ended. A server that is down, frozen or asleep holds no other up.",
        {
            "Two servers, whose key is in PYDIST_API_KEY": (
                "pydist follow s3://bucket/run http://node1:8000 http://node2:8000"
            ),
            "Running requests go on with the new weights": (
                "pydist follow runs/first http://node1:8000 --in-flight keep --keep-kv-cache"
            ),
            "Go back to one version, and stay there": (
                "pydist follow runs/first http://node1:8000 --revision 17"
            ),
        },
    )
    parser.add_argument("place", help="a Publisher's folder or URL")
    parser.add_argument("urls", nargs="+", metavar="URL", help="a server that is to be updated")
    parser.add_argument("--revision", metavar="N", help="serve this version, and not the newest")
    parser.add_argument(
        "--adapter-name",
        metavar="NAME",
        help="the model that requests ask for, if the place holds an adapter (default: policy)",
    )
    parser.add_argument(
        "--poll", type=float, default=1.0, metavar="SECONDS", help="between looks (default: 1)"
    )
    _add_update_arguments(parser)
    _add_connection_arguments(parser)
    parser.set_defaults(run=_follow)


def _add_update_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("each update")
    group.add_argument(
        "--in-flight",
        type=str.lower,
        choices=get_args(InFlight),
        default="wait",
        help="what becomes of running requests (default: wait)",
    )
    group.add_argument(
        "--keep-kv-cache",
        action="store_true",
        help="with --in-flight keep, running requests go on over the KV that they have",
    )
    group.add_argument(
        "--drain-timeout",
        type=float,
        metavar="SECONDS",
        help="with --in-flight wait, cut short what still runs after so long",
    )
    group.add_argument(
        "--max-unavailable", type=int, metavar="N", help="pause at most so many servers at once"
    )
    group.add_argument(
        "--delta",
        action="store_true",
        help="send engines only what changed, for a shorter pause; this doubles the host memory",
    )


def _add_connection_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("connecting")
    group.add_argument("--api-key", help=API_KEY_HELP)
    group.add_argument(
        "--timeout",
        type=float,
        default=600.0,
        metavar="SECONDS",
        help="give an update or a read up if it stalls for so long, and try again (default: 600)",
    )
    group.add_argument("--address", help="where to listen for the engines' workers")
    group.add_argument("--port", type=int, help="default: a free one")
    group.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="published tensors that no engine is to get",
    )
    group.add_argument(
        "--allow-different",
        action="append",
        default=[],
        metavar="NAME",
        help="a config setting in which the engines are meant to differ from the published model",
    )
    group.add_argument(
        "--allow-adapter",
        dest="allow_adapters",
        action="append",
        default=[],
        metavar="PATTERN",
        help="adapters whose base is meant to change",
    )


def _options_of(arguments: argparse.Namespace) -> "FollowOptions":
    """The follower's options. Any that is bad is refused now, and not at the first version."""
    for flag, seconds in (("--poll", arguments.poll), ("--timeout", arguments.timeout)):
        if not 0 < seconds < math.inf:
            raise PydistError(f"{flag} must be a positive number of seconds, not {seconds}")
    from pydist.core.models.function import allowed_names
    from pydist.serving.protocol.tenants import checked_adapter_name
    from pydist.serving.trainer.follower import FollowOptions
    from pydist.serving.trainer.options import UpdateOptions
    from pydist.shell.timeouts import as_timedelta

    update = UpdateOptions(
        in_flight=arguments.in_flight,
        keep_kv_cache=arguments.keep_kv_cache,
        drain_timeout=arguments.drain_timeout,
        max_unavailable=arguments.max_unavailable,
    )
    adapter_name = arguments.adapter_name
    return FollowOptions(
        revision=arguments.revision,
        adapter_name=None if adapter_name is None else checked_adapter_name(adapter_name),
        address=arguments.address,
        timeout=as_timedelta(min(arguments.timeout, _LONGEST_SECONDS)),
        api_key=arguments.api_key,
        update=update.checked(),
        connecting={
            "port": arguments.port,
            "delta": arguments.delta,
            "skip": arguments.skip,
            "allow_different": allowed_names(arguments.allow_different),
            "allow_adapters": arguments.allow_adapters,
        },
    )


def _print_news(news: "ServedVersion") -> None:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    if news.current:
        subject = f"serving version {news.version} on {abbreviate(news.current)} at {now}"
        print(f"{subject}: it was there already, and nothing was sent", flush=True)
    if news.updated:
        subject = f"serving version {news.version} on {abbreviate(news.updated)} at {now}"
        sent_bytes = int(news.metrics["pydist/wire_bytes"])
        print(
            f"{subject}: read {in_units(news.read.nbytes)} in {news.read.seconds:.2f} s, "
            f"sent {in_units(sent_bytes)} in {news.metrics['pydist/seconds']:.2f} s, "
            f"paused {news.metrics['pydist/paused_seconds']:.3f} s",
            flush=True,
        )


def _follow(arguments: argparse.Namespace) -> int:
    options = _options_of(arguments)
    from pydist.serving.trainer.builtin import listed_engines
    from pydist.serving.trainer.follower import Follower, following
    from pydist.shell.process import process_group

    urls = [str(url) for url in listed_engines(arguments.urls)]
    with process_group("gloo") as setting:
        logging.basicConfig(
            format="pydist: %(message)s", level="WARNING" if setting.is_master else "ERROR"
        )
        follower = Follower(open_storage(arguments.place, options.timeout), urls, options)
        try:
            for news in following(follower, min(arguments.poll, _LONGEST_SECONDS)):
                if setting.is_master:
                    _print_news(news)
        except KeyboardInterrupt:
            return _INTERRUPTED
    return 0
