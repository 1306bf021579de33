"""An engine of plain tensors around pydist's own machine and worker, for where vLLM cannot run.

Rank 1 of a group is the engine, and rank 0 a trainer that is otherwise alone.
"""

import os
from contextlib import contextmanager
from unittest import mock

import torch

import pydist
from pydist.serving.client import EngineClient
from pydist.serving.protocol.commands import Activity, Command, Profile, Status
from pydist.serving.protocol.machine import EngineStateMachine
from pydist.serving.trainer import engines
from pydist.serving.worker.worker import Worker
from pydist.weights.tracing.loaders import trace

URL = "http://127.0.0.1:1"
SHAPES = {"w": (512, 256), "v": (99,)}


class Engine:
    """Both its scheduler and its receiver."""

    checkpoint, doubt, memory_option = None, None, "--gpu-memory-utilization"

    def __init__(self, weights):
        self.weights, self.device = weights, weights["w"].device
        self.has_slept, self._worker = False, Worker(self, 0)
        self.machine = EngineStateMachine(
            Profile(instance="toy", workers=1, dtype="", replica_key=None), self
        )
        self.served = []
        """Its weights each time that it went back to serving."""

    def serve(self, group):
        """Until the trainer calls `over`."""
        while text := pydist.share(src=0, group=group):
            reply = lambda status: pydist.share(status.model_dump_json(), 1, group=group)  # noqa: E731
            self.machine.handle(Command.model_validate_json(text), reply)

    def call_later(self, seconds, callback):
        return self._nothing

    def activity(self):
        return Activity()

    def pause(self, pause, on_paused):
        on_paused(None)

    def resume(self):
        self.served.append({name: x.to("cpu", copy=True) for name, x in self.weights.items()})

    def run_on_workers(self, command):
        report = self._worker.handle(command, has_slept=self.has_slept)
        self.has_slept &= command.name != "write"
        return [report]

    def trace(self, model, kept):
        def load(tensors):
            for name, tensor in tensors:
                self.weights[name].copy_(tensor)

        return trace(self.weights, load, model, kept)

    def weight_views(self, names):
        return self.weights

    def _nothing(self, *arguments, **options):
        return None

    reject_requests = set_label = _nothing
    inspect = scheme = compressed = check = begin = finish = _nothing


class _Client(EngineClient):
    name = URL

    def __init__(self, group):
        self._group = group

    def examine(self):
        return []

    def send(self, command):
        pydist.share(command.model_dump_json(), 0, group=self._group)
        return Status.model_validate_json(pydist.share(src=1, group=self._group))


def over(group):
    pydist.share("", 0, group=group)


@contextmanager
def connected(group, weights, **options):
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = "1"
    try:
        with (
            mock.patch.object(engines, "client_for", return_value=_Client(group)),
            pydist.connect_engines(URL, weights, **options) as made,
        ):
            yield made
    finally:
        over(group)


def values(seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(x, generator=generator).to(device) for name, x in SHAPES.items()}
