"""A change in vLLM or verl that would give stale or wrong weights is an error, and not silent."""

import asyncio
import importlib.util
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from pydist import PydistError
from pydist.integrations.verl.backend import change_worker
from pydist.integrations.vllm import compat


def update_colocated(rollout_method):
    """Run a stand-in for verl's worker, which sends by that method of its rollout."""

    class ActorRolloutRefWorker:
        actor = SimpleNamespace(engine=SimpleNamespace(get_per_tensor_param=None))
        rollout = SimpleNamespace(update_weights=None, load_weights=mock.AsyncMock())
        checkpoint_engine = SimpleNamespace(update=lambda *_: {"pydist/seconds": 1.0})

        async def update_weights(self, global_steps=None, mode="auto"):
            tensors, _ = self.actor.engine.get_per_tensor_param()
            await getattr(self.rollout, rollout_method)(tensors)

    change_worker(SimpleNamespace(ActorRolloutRefWorker=ActorRolloutRefWorker))
    return asyncio.run(ActorRolloutRefWorker().update_weights(1, "naive", pydist_keys={}))


def test_a_verl_that_bypasses_our_send_is_refused():
    assert update_colocated("update_weights") == {"pydist/seconds": 1.0}
    with pytest.raises(PydistError, match="did not call rollout.update_weights"):
        update_colocated("load_weights")


def test_a_flag_that_only_prose_mentions_is_missing(tmp_path, monkeypatch):
    source = '''
def begin(weight):
    """It once read old_flag."""
    weight.as_attribute = getattr(weight, "as_string", False)
'''
    (tmp_path / "some_reloading.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    compat.require_flags("some_reloading", "as_attribute", "as_string")
    with pytest.raises(PydistError, match="lacks some_reloading.old_flag.*tested with vllm"):
        compat.require_flags("some_reloading", "old_flag")


@pytest.mark.parametrize("library", ["vllm", "sglang", "trl", "verl"])
def test_a_list_of_private_names_does_not_import_its_library(library, monkeypatch):
    name = f"pydist.integrations.{library}.compat"
    monkeypatch.setitem(sys.modules, library, None)
    spec = importlib.util.find_spec(name)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
