"""Runs a check on many architectures, and counts how it went."""

import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from tests.architectures import tiny


class NotBuilt(Exception):
    """The library itself cannot make, save or load the tiny model, so there is nothing to check."""


def by_the_library(call, *arguments, **options):
    try:
        return call(*arguments, **options)
    except Exception as error:
        text = str(error).strip() or traceback.extract_tb(error.__traceback__)[-1].line
        raise NotBuilt(f"{type(error).__name__}: {text[:150]!r}") from error


def sweep(check, names):
    """The command's exit status. Names on the command line replace `names`."""
    tiny.quiet()
    counts = Counter()
    for name in sys.argv[1:] or names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcome, note = "equal", check(name, Path(folder)) or ""
            except NotBuilt as error:
                outcome, note = "not built", error
            except Exception:
                outcome, note = "FAILED", traceback.format_exc(limit=-3)
        counts[outcome] += 1
        print(f"{outcome:<10}{name} {note}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return int(counts["FAILED"] > 0)
