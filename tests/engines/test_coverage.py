"""What connecting refuses of a loader whose model transformers cannot build, or that hides."""

import pytest
import torch

from pydist import ModelSpec, PydistError
from pydist.serving.worker.coverage import ProofOptions, trace_workers
from pydist.shell.collective import collective
from pydist.weights.tracing.loaders import trace
from tests.engines.toy import Engine

MEANT = ProofOptions(allow_different=("tensors",))
WHOLE = {"q": (2,), "k": (2,)}


class Fusing(Engine):
    """It loads q and k into the halves of one weight."""

    def __init__(self, *, is_traceable=True, checkpoint=None):
        super().__init__({"w": torch.ones(4)})
        self._is_traceable = is_traceable
        self.checkpoint = checkpoint and ModelSpec.from_shapes(checkpoint)

    def trace(self, model, kept):
        def load(tensors):
            if not self._is_traceable:
                raise RuntimeError("it needs a GPU")
            for name, tensor in tensors:
                self.weights["w"].chunk(2)["qk".index(name)].copy_(tensor)

        return trace(self.weights, load, model, kept)


def prove(engine, shapes, *options):
    with collective(None, "connect") as channel:
        trace_workers(channel, engine, ModelSpec.from_shapes(shapes), *options, is_direct=False)


@pytest.mark.parametrize(
    ("options", "shapes", "message"),
    [
        ({}, {"q": (2,)}, "fills only a part of its w"),
        ({"is_traceable": False}, WHOLE, "cannot tell which weights it loads.*needs a GPU"),
        ({"is_traceable": False, "checkpoint": WHOLE}, {"q": (2,)}, "has k, which the trainer"),
        ({"is_traceable": False, "checkpoint": WHOLE}, WHOLE | {"v": (2,)}, "no place for.* v,"),
    ],
)
def test_what_may_be_stale_or_lost_is_refused_unless_it_is_meant(options, shapes, message):
    with pytest.raises(PydistError, match=message):
        prove(Fusing(**options), shapes)
    prove(Fusing(**options), shapes, MEANT)


def test_a_trainer_with_every_tensor_passes_in_any_stored_form():
    prove(Fusing(), WHOLE)
    prove(Fusing(is_traceable=False, checkpoint=WHOLE), WHOLE)
    prove(Fusing(is_traceable=False, checkpoint=WHOLE), {"qk": (4,)})
