"""A publish and a follower's poll in a place of 5,000 versions, beside those in a place of 10."""

import importlib
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch

import pydist
from benchmarks.measure import check, in_ms, medians, report
from pydist.checkpoint.storage.lookup import open_storage
from pydist.serving.trainer.held_version import HeldVersion
from pydist.shell.collective import collective

_COUNTS = (10, 5000)


def _calls_in(place: str, count: int) -> tuple[Callable[[], object], Callable[[], object]]:
    """A publish, and a poll that finds nothing new, in a place of so many versions."""
    weights = {"w": torch.randn(512, 512).bfloat16()}
    with pydist.Publisher(place, weights) as first:
        first.publish(0)
    importlib.import_module("tests.checkpoint.publishing.versions").lengthen(place, count - 1)
    publisher = pydist.Publisher(place, weights, keep=10 * count)

    def publish() -> None:
        weights["w"].view(torch.int16).view(-1)[::100] ^= 1
        publisher.publish((publisher.version or 0) + 1)

    publish()
    held = HeldVersion(open_storage(place), None)

    def poll() -> None:
        with collective(None, "a poll") as channel:
            check(held.advance(channel) is None, "the poll")
        check(held.manifest and held.manifest.version == publisher.version, "the newest version")

    return publish, poll


def _compare(kind: str, root: str) -> None:
    publishes = {}
    polls = {}
    for count in _COUNTS:
        name = f"{count} versions"
        publishes[name], polls[name] = _calls_in(f"{root}/{count}", count)
    for call, contenders in (("a publish", publishes), ("a poll", polls)):
        times = medians(contenders, repeats=21)
        few, many = times.values()
        report(f"{kind}: {call} with 5,000 versions, over one with 10", many / few, most=1.2)
        print(f"    {in_ms(times)}")


def main() -> None:
    seaweed = importlib.import_module("tests.checkpoint.publishing.seaweed")
    with ExitStack() as stack:
        _compare("a folder", stack.enter_context(tempfile.TemporaryDirectory()))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(seaweed.environment(stack.enter_context(seaweed.serving(folder))))
        _compare("a bucket", "s3://bucket")
