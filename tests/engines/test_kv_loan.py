"""vLLM unmaps its KV cache for an update, unless much of the GPU is free. Few need that."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import pydist
from pydist.serving.protocol.commands import WorkerReport
from tests import ranks
from tests.engines import toy

pytestmark = pytest.mark.engines


def is_lent_to(worker):
    """Whether a write unmaps the cache of a full GPU, in vLLM's own code for that."""
    from vllm.v1.worker import extensible_kv_cache

    from pydist.integrations.vllm import backend

    cache = mock.Mock(torch_memory_limit=None)

    def start_weight_update():
        loan = extensible_kv_cache.kv_cache_lent_for_weight_update
        with loan(cache, torch.nn.Linear(2, 2), reclaimable=True, fail_if_short=False):
            pass

    vllm_worker = mock.Mock(start_weight_update=start_weight_update)
    vllm_worker.weight_transfer_engine.worker = mock.Mock(
        writes_in_place=worker.writes_in_place, handle=lambda *_, **__: WorkerReport()
    )
    full_gpu = SimpleNamespace(free_device_memory=lambda: 0)
    nothing_cached = dict.fromkeys(("memory_reserved", "memory_allocated", "empty_cache"), int)
    with (
        mock.patch.multiple(
            extensible_kv_cache, current_platform=full_gpu, max_layer_reload_bytes=lambda _: 1
        ),
        mock.patch.multiple(torch.accelerator, **nothing_cached),
        mock.patch.object(backend, "set_current_vllm_config"),
    ):
        assert backend.handle_command(vllm_worker, '{"name": "write"}', False)[0] is None
    return cache.release_physical.called


def update_once(rank, repacks):
    group = pydist.connect("127.0.0.1", int(os.environ["MASTER_PORT"]), rank=rank, world_size=2)
    if rank == 0:
        with toy.connected(group, toy.values(1)) as engines:
            toy.over(group)
            engines.update()
            toy.over(group)
        return None
    engine = toy.Engine(toy.values(0))
    if repacks:
        engine.finish = lambda _: engine.weights["w"].neg_()
    lent = []
    for _ in range(2):
        engine.serve(group)
        lent.append(is_lent_to(engine._worker))
    engine.serve(group)
    return lent


@pytest.mark.parametrize("repacks", [False, True])
def test_the_cache_stays_once_an_update_has_shown_that_it_needs_no_room(repacks):
    assert ranks.run(2, update_once, repacks, group=None, seconds=200)[1] == [True, repacks]
