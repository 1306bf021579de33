"""vLLM's model on two ranks, with pydist's real workers and no server, for `connect_engines`.

The trainer and each rank are forks of the calling process, which has imported vLLM once.
"""

import gc
import logging
import multiprocessing
import traceback
import warnings
from contextlib import contextmanager
from unittest import mock

import torch
from safetensors.torch import load_file

import pydist
from pydist.serving.client import EngineClient
from pydist.serving.protocol.commands import Profile
from pydist.serving.protocol.machine import EngineStateMachine
from pydist.serving.trainer import engines
from pydist.serving.worker.worker import Worker
from tests.architectures.sweep import NotBuilt, by_the_library
from tests.architectures.vllm_rank import become_rank
from tests.engines import toy

_RANKS = 2
_SECONDS = 300


class _Engine(toy.Engine, EngineClient):
    """The engine's scheduler, in the trainer's process. It is also the trainer's client."""

    name = toy.URL

    def __init__(self, pipes):
        self._pipes = pipes
        profile = Profile(instance="forks", workers=_RANKS, dtype="bfloat16", replica_key=None)
        self.machine = EngineStateMachine(profile, self)

    def examine(self):
        return []

    def send(self, command):
        replies = []
        self.machine.handle(command, replies.append)
        return replies[0]

    def resume(self):
        pass

    def run_on_workers(self, command):
        for pipe in self._pipes:
            pipe.send(command)
        return [pipe.recv() for pipe in self._pipes]


@contextmanager
def _started(folder, rank, grid, has_draft):
    """A rank's models, as vLLM's own steps at a start leave them: the target, and any draft."""
    from vllm.config import CacheConfig, SpeculativeConfig, set_current_vllm_config
    from vllm.model_executor.model_loader.reload.direct import track_loaded_params
    from vllm.model_executor.model_loader.utils import (
        initialize_model,
        process_weights_after_loading,
    )
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

    def load():
        # A CPU refuses a prefix cache for some hybrid models.
        cache = CacheConfig(enable_prefix_caching=False)
        config = become_rank(folder, rank, cache_config=cache, **grid)
        config.kernel_config.enable_jit_warmup = False
        config.load_config.use_tqdm_on_load = False
        if has_draft:
            config.speculative_config = SpeculativeConfig(
                method="mtp",
                num_speculative_tokens=1,
                target_model_config=config.model_config,
                target_parallel_config=config.parallel_config,
            )
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            target = initialize_model(config)
            assert not any(weight.is_meta for weight in target.parameters())
            assert "StageMissingLayer" not in repr(target)
            track_loaded_params(target)
            target.load_weights(load_file(folder / "model.safetensors").items())
            process_weights_after_loading(target, config.model_config, torch.device("cpu"))
            return config, [target, load_eagle_model(target, config)] if has_draft else [target]

    config, models = by_the_library(load)
    with set_current_vllm_config(config):
        yield config, models


def _bits_of(models):
    """With the plain attributes, where derived weights lie."""
    return {
        f"{number}:{path}.{name}": tensor.detach().contiguous().view(-1).view(torch.uint8).clone()
        for number, model in enumerate(models)
        for path, layer in model.named_modules()
        for name, tensor in (vars(layer) | layer._parameters | layer._buffers).items()
        if torch.is_tensor(tensor) and not tensor.is_meta
    }


def _differing(bits, wanted):
    assert bits.keys() == wanted.keys()
    return [name for name in wanted if not bits[name].equal(wanted[name])]


@torch.no_grad()
def _be_a_rank(pipe, rank, old, new, grid, has_draft):
    """Returns the models' classes."""
    from pydist.integrations.vllm.drafts import draft_receiver
    from pydist.integrations.vllm.receiver import VllmReceiver

    torch.use_deterministic_algorithms(True)  # Memory that nothing loads is then alike too.
    with _started(new, rank, grid, has_draft) as (_, models):
        wanted = _bits_of(models)
    with _started(old, rank, grid, has_draft) as (config, models):
        torch.use_deterministic_algorithms(False)
        stale = _differing(_bits_of(models), wanted)
        assert len({name.partition(":")[0] for name in stale}) == len(models)
        target, *drafts = models
        device = torch.device("cpu")
        receivers = [draft_receiver(draft, target, config, device) for draft in drafts]
        worker = Worker(VllmReceiver(target, config, device), rank, receivers)
        pipe.send("ready")
        while command := pipe.recv():
            pipe.send(worker.handle(command))
        stale = _differing(_bits_of(models), wanted)
        assert not stale, stale
    return [type(model) for model in models]


def _be_the_trainer(pipes, make_weights, by_layers):
    weights = by_the_library(make_weights)
    warnings.filterwarnings("error", module="pydist|tests")
    if by_layers:
        warnings.filterwarnings("ignore", "vLLM reloads layer by layer")
    for pipe in pipes:
        pipe.recv()
    with (
        mock.patch.object(engines, "client_for", return_value=_Engine(pipes)),
        pydist.connect_engines(toy.URL, weights) as connected,
    ):
        connected.update()
        connected.update()
    for pipe in pipes:
        pipe.send(None)
    return []


def _report(results, function, *arguments):
    logging.disable()
    torch.set_num_threads(1)  # After a fork, threads would race to make torch's pool anew.
    try:
        classes = function(*arguments)
        results.put((None, [f"{kind.__module__}.{kind.__name__}" for kind in classes]))
    except NotBuilt as error:
        results.put((NotBuilt, "".join(traceback.format_exception(error.__cause__, limit=-3))))
    except BaseException:
        results.put((AssertionError, traceback.format_exc(limit=-3)))


def check_update(old, new, make_weights, *, has_draft=False, by_layers=False, **grid):
    """Start on `old`, update from a trainer, and compare every rank with a start on `new`.

    With `by_layers`, vLLM reloads as it does with --enable-lora. Returns the names of the classes
    that it has built.
    """
    from vllm.config import WeightTransferConfig

    if not by_layers:
        grid["weight_transfer_config"] = WeightTransferConfig(backend="pydist")
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    trainer_ends, rank_ends = zip(*(context.Pipe() for _ in range(_RANKS)), strict=True)
    roles = [(_be_the_trainer, trainer_ends, make_weights, by_layers)]
    for rank, pipe in enumerate(rank_ends):
        roles.append((_be_a_rank, pipe, rank, old, new, grid | {"tp": _RANKS}, has_draft))
    processes = [context.Process(target=_report, args=(results, *role)) for role in roles]

    gc.freeze()  # vLLM's loader collects garbage, which would copy all of this process's memory.
    classes = []
    try:
        for process in processes:
            process.start()
        for _ in processes:
            error, note = results.get(timeout=_SECONDS)
            if error:
                raise error(note)
            classes = note or classes
    finally:
        for process in processes:
            process.kill()
            process.join()
    return classes
