"""Which account of a failed write an update gives: the transfer's, or the engine's own."""

from unittest import mock

import pytest

from pydist.serving.protocol.commands import WorkerReport
from pydist.serving.protocol.steps import StepFault
from pydist.serving.trainer.options import UpdateOptions
from tests.serving.protocol.simulation import World

UNREACHED = "it could not command its workers: MemoryError: cannot wake"


@pytest.mark.parametrize(
    ("workers", "cause"),
    [
        ({"side_effect": MemoryError("cannot wake")}, UNREACHED),
        # The same words from a worker count for nothing, since that has told the trainer itself.
        ({"return_value": [WorkerReport(UNREACHED, has_written=True)]}, "the transfer failed"),
    ],
)
def test_only_an_engine_that_did_not_reach_its_workers_knows_better(workers, cause):
    world = World({"a": "x"})
    world.update(1)
    failed_transfer = StepFault("the transfer failed"), "lost"
    with (
        mock.patch.object(world.parts["a"][0], "run_on_workers", **workers),
        mock.patch.object(world, "_transfer", return_value=failed_transfer),
    ):
        failures = world.roll_out(UpdateOptions()).failures
    assert failures["a"].fault.text == cause
