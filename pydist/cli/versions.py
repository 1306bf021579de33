"""`pydist versions`: lists what has been published in a place."""

import argparse
import json
from datetime import UTC, datetime

from pydist.checkpoint.storage.history import VersionHistory
from pydist.checkpoint.storage.listing import ListedVersion, list_versions
from pydist.checkpoint.storage.lookup import open_storage
from pydist.cli.help import describe
from pydist.core.errors import PydistError
from pydist.core.planning.summary import in_units


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `pydist versions`."""
    describe(
        parser,
        "List the versions in a Publisher's folder or bucket, oldest first, each with its time, "
        "the size of its weights, and its kind: an anchor has the whole model, and a patch only "
        "what changed. No weights are read.",
        {
            "A table": "pydist versions s3://bucket/run",
            "For a program to read": "pydist versions runs/first --json",
        },
    )
    parser.add_argument("place", help="a Publisher's folder or URL")
    parser.add_argument("--json", action="store_true", help="print a JSON list in place of a table")
    parser.add_argument(
        "--all", action="store_true", help="also list what resumed runs have taken back"
    )
    parser.set_defaults(run=_versions)


def _time_text(listed: ListedVersion) -> str | None:
    if listed.time is None:
        return None
    return datetime.fromtimestamp(listed.time, UTC).isoformat(timespec="seconds")


def _print_table(versions: list[ListedVersion]) -> None:
    rows = [("version", "time", "size", "kind", "")]
    for listed in versions:
        version = "?" if listed.version is None else str(listed.version)
        size = "" if listed.nbytes is None else in_units(listed.nbytes)
        remark = listed.damage or ("taken back" if listed.is_dropped else "")
        rows.append((version, _time_text(listed) or "", size, listed.kind, remark))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for version, time, size, kind, remark in rows:
        cells = [version.rjust(widths[0]), time.ljust(widths[1]), size.rjust(widths[2])]
        print("  ".join([*cells, kind.ljust(widths[3]), remark]).rstrip())


def _versions(arguments: argparse.Namespace) -> int:
    history = VersionHistory(open_storage(arguments.place))
    if not history.numbers:
        raise PydistError(f"no version has been published in {history.store.name}")
    versions = [
        listed for listed in list_versions(history) if arguments.all or not listed.is_dropped
    ]
    if arguments.json:
        print(json.dumps([listed._asdict() for listed in versions], indent=2))
    else:
        _print_table(versions)
    return 0
