"""The backend "pydist" for verl, and the changes to verl that it needs.

A backend of verl's is handed gathered tensors, and a colocated run uses none. So three methods are
wrapped: the manager's and the worker's `update_weights`, and that which gives vLLM its arguments.
With any other backend they do as before.

Each of verl's servers has a key for pydist's route: the user's, or else a random one. The manager
asks the servers for their keys, and hands them to the workers with each update. Both are calls
between Ray's actors, so a key is in no config, which verl logs, and in no command line.

A LoRA is sent as verl would send it: by itself, unless `model.lora.merge` is set.
"""

import asyncio
import inspect
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

from pydist._patching import replaced_in_this_thread
from pydist.core.errors import PydistError
from pydist.core.models.spec import ModelSpec
from pydist.integrations.verl import compat
from pydist.integrations.verl.compat import FEATURE_FLAGS, NEWEST_TESTED, VERL
from pydist.integrations.vllm.adapter_names import lora_id_of
from pydist.integrations.vllm.settings import BACKEND
from pydist.serving.http import KEY_VARIABLE
from pydist.serving.trainer.connect import connect_engines
from pydist.serving.trainer.engines import Engines
from pydist.shell.devices import synchronize
from pydist.weights.binding.modules import has_adapters

_unlogged: dict[str, float] = {}
"""On the driver: the last update's metrics, until verl next logs."""


def _is_chosen(rollout_config: Any) -> bool:
    """Whether a rollout's config names pydist's backend."""
    checkpoint_engine = getattr(rollout_config, "checkpoint_engine", None)
    return getattr(checkpoint_engine, "backend", None) == BACKEND


def _serves_adapter(model_config: Any) -> bool:
    """Whether verl's servers generate with an adapter, by the config that its trainers have too."""
    lora = model_config.lora
    has_lora = model_config.lora_rank > 0 or lora.get("rank", 0) > 0
    return bool(has_lora and not lora.get("merge", False))


def _lora_options(model_config: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `connect_engines` by which verl's requests get a trainer's LoRA."""
    if "adapter_name" in options:
        raise PydistError("verl's requests ask for its own adapter_name; leave that option out")
    default = "adapter" if _serves_adapter(model_config) else "merge"
    if options.get("lora", default) != "adapter":
        return {}
    if default == "merge":
        raise PydistError(
            "verl's requests ask for no adapter unless the model has a LoRA and lora.merge is "
            "False, so lora='adapter' would never be used; leave that option out"
        )
    return {"lora": "adapter", "adapter_name": VERL.get(compat.ADAPTER_NAME)}


def _connect(trainer: Any, urls: Sequence[str], options: dict[str, Any]) -> Engines:
    """Connect the model of `trainer`, which is what verl calls an engine, to some replicas."""
    # Not every kind of trainer has these flags. The kinds that should are checked for them.
    for base in type(trainer).__mro__:
        VERL.require(*FEATURE_FLAGS.get(base.__name__, ()))
    if getattr(trainer, "_qat_enabled", False):
        raise PydistError("pydist does not do verl's QAT; use another backend")
    is_megatron = isinstance(trainer.module, list)
    model = ModelSpec.from_hf_config(trainer.model_config.hf_config) if is_megatron else None
    options = options | _lora_options(trainer.model_config, options)
    try:
        return connect_engines(urls, trainer.module, model=model, **options)
    except PydistError as error:
        if "lora='merge'" in str(error):
            error.add_note("In verl, lora='merge' is actor_rollout_ref.model.lora.merge=True.")
        raise


class _Fleet:
    """The replicas that are updated together. verl may add and remove some between updates."""

    def __init__(self, trainer: Any, keys: Mapping[str, Any], options: dict[str, Any]) -> None:
        self._keys = dict(keys)
        """The keys of the connected replicas, by URL. `Engines.add` reads this very mapping."""
        if any(keys.values()):
            options = options | {"api_key": self._keys}
        self.engines = _connect(trainer, list(keys), options)

    def change_to(self, keys: Mapping[str, Any]) -> None:
        """Make these the connected replicas."""
        # A replica that has another key at the same URL has been started anew.
        gone = [url for url, key in self._keys.items() if (url, key) not in keys.items()]
        if gone:
            self.engines.remove(gone)
            for url in gone:
                del self._keys[url]

        new = [url for url in keys if url not in self._keys]
        if new:
            self._keys.update(keys)
            try:
                self.engines.add(new)
            except BaseException:  # Then none was added.
                for url in new:
                    del self._keys[url]
                raise


class VerlBackend:
    """What verl makes in each worker. Its `engine_kwargs` are options of `connect_engines`."""

    def __init__(self, bucket_size: int, is_master: bool = False, **options: Any) -> None:
        self._options = options
        self._fleets: dict[str, _Fleet] = {}
        """A run may have colocated replicas and others, which are updated at different times."""

    def update(
        self, trainer: Any, fleet: str, keys: Mapping[str, str | None], step: int | None
    ) -> dict[str, float]:
        """Collective. Update a fleet, and return the metrics.

        `keys` has each replica's URL, with its key if verl has started that server.
        """
        from verl.utils.device import get_device_name

        def move(device: str) -> None:
            if trainer.is_param_offload_enabled:
                trainer.to(device, model=True, optimizer=False, grad=False)

        # An offloaded model is sent from the host, since the woken engine may need the GPU's room.
        # But Megatron's offload empties its tensors, and adapters are gathered on their device.
        if isinstance(trainer.module, list) or has_adapters(trainer.module):
            move(get_device_name())
        synchronize()  # verl does not wait for its copy to the host.
        try:
            if fleet not in self._fleets:
                self._fleets[fleet] = _Fleet(trainer, keys, self._options)
            self._fleets[fleet].change_to(keys)
            return self._fleets[fleet].engines.update(version=step).metrics()
        finally:
            move("cpu")


def _wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator that puts a function in place of a method, if this verl has that method.

    verl dispatches by a method's attributes, which `wraps` keeps.
    """

    def replace(new: Callable[..., Any]) -> None:
        if hasattr(owner, name):
            setattr(owner, name, wraps(getattr(owner, name))(new))

    return replace


def change_worker(module: Any) -> None:
    """Make a worker's `update_weights` send through pydist, when the manager gives it keys."""
    owner = getattr(module, "ActorRolloutRefWorker", None)
    original: Any = getattr(owner, "update_weights", None)

    @_wrap(owner, "update_weights")
    async def update_weights(
        worker: Any, global_steps: int | None = None, mode: str = "auto", **options: Any
    ) -> Any:
        keys = options.pop("pydist_keys", None)
        if keys is None:
            return await original(worker, global_steps, mode, **options)
        trainer = worker.actor.engine
        metrics: dict[str, float] = {}

        async def send(*_: object, **__: object) -> None:
            metrics.update(worker.checkpoint_engine.update(trainer, mode, keys, global_steps))

        def gather_nothing(*_: object, **__: object) -> tuple[None, None]:
            return None, None

        if mode == BACKEND:
            await send()
            return metrics
        # For colocated replicas, verl's own method still wakes the weights before the update and
        # the KV cache after it. Only its gather and its send are replaced.
        with (
            replaced_in_this_thread(trainer, "get_per_tensor_param", gather_nothing),
            replaced_in_this_thread(worker.rollout, "update_weights", send),
        ):
            await original(worker, global_steps, mode)
        # An update always gives metrics. Without one, the replicas would serve stale weights.
        if not metrics:
            raise PydistError(
                f"verl {VERL.version} did not call rollout.update_weights, so no weights were "
                f"sent; pydist is tested with verl up to {NEWEST_TESTED}"
            )
        return metrics


def _report(metrics: dict[str, float]) -> None:
    """Add metrics to verl's next log. Most of its trainers drop what `update_weights` returns."""
    from verl.utils.tracking import Tracking

    _unlogged.update(metrics)
    original = Tracking.log
    if not hasattr(original, "reports_pydist"):

        def log(tracking: Any, data: dict[str, Any], *arguments: Any, **options: Any) -> None:
            data = _unlogged | data
            _unlogged.clear()
            original(tracking, data, *arguments, **options)

        vars(log)["reports_pydist"] = True
        Tracking.log = log


async def _key_of(replica: Any) -> str | None:
    """A replica's key. None if its server is not of verl's own class, and has its user's key."""
    method = getattr(replica.server_handle, "get_pydist_key", None)
    reply = method.remote() if method else None
    key = await reply if inspect.isawaitable(reply) else None
    return key if isinstance(key, str) else None


async def _update_replicas(manager: Any, step: int | None) -> dict[str, float]:
    """On the driver: have the workers update all of a manager's replicas."""
    replicas = manager.replicas
    others = {replica.config.name for replica in replicas} - {"vllm"}
    if others:
        raise PydistError(f"pydist's backend needs rollout.name=vllm, not {others.pop()}")
    is_colocated = any(replica.rollout_mode.value == "hybrid" for replica in replicas)
    urls = [replica.server_address for replica in replicas]
    keys = await asyncio.gather(*map(_key_of, replicas))
    if not is_colocated:
        await manager.abort_replicas()
    updates = manager.actor_wg.update_weights(
        global_steps=step,
        mode="naive" if is_colocated else BACKEND,
        pydist_keys=dict(zip(urls, keys, strict=True)),
    )
    metrics: dict[str, float] = (await asyncio.gather(*updates))[0]
    if step is not None:
        servers = [replica.server_handle for replica in replicas]
        await asyncio.gather(*(server.set_global_steps.remote(step) for server in servers))
    if not is_colocated:
        await manager.resume_generation_replicas()
    _report(metrics)
    return metrics


def change_manager(module: Any) -> None:
    """Register the backend, and make the manager's `update_weights` use it where it is chosen."""
    owner = getattr(module, "CheckpointEngineManager", None)
    original: Any = getattr(owner, "update_weights", None)
    if not original or not hasattr(module, "auto_await"):
        return
    module.CheckpointEngineRegistry.register(BACKEND)(VerlBackend)

    @_wrap(owner, "update_weights")
    @module.auto_await  # type: ignore[untyped-decorator]
    async def update_weights(manager: Any, global_steps: int | None = None, **options: Any) -> Any:
        # For a colocated run, the manager's own backend has been set to "naive".
        if any(_is_chosen(getattr(replica, "config", None)) for replica in manager.replicas):
            return await _update_replicas(manager, global_steps)
        return await original(manager, global_steps, **options)


def _get_key(server: Any) -> str:
    """A server's key, made on first use. It is kept in the variable, where vLLM reads it."""
    if not os.environ.get(KEY_VARIABLE, "").strip():
        os.environ[KEY_VARIABLE] = secrets.token_urlsafe(32)
    return os.environ[KEY_VARIABLE]


def _prepare_for_adapter(module: Any, server: Any, engine_kwargs: dict[str, Any]) -> None:
    """Have a server start on the real base, and generate with pydist's adapter once it has that."""
    # verl would start with dummy weights, and gather the frozen base to send it.
    if "dummy" in engine_kwargs.get("load_format", server.config.load_format):
        engine_kwargs["load_format"] = "auto"
    # A request asks for the adapter only if the workers have one with this id.
    VERL.require(compat.ADAPTER_ID)
    module.VLLM_LORA_INT_ID = lora_id_of(VERL.get(compat.ADAPTER_NAME))


def change_server(module: Any) -> None:
    """Make verl start vLLM with pydist's backend and a key, where that backend is chosen."""
    owner = getattr(module, "vLLMHttpServer", None)
    original: Any = getattr(owner, "_preprocess_engine_kwargs", None)
    if owner is None or original is None:
        return
    owner.get_pydist_key = _get_key

    @_wrap(owner, "_preprocess_engine_kwargs")
    def preprocess(server: Any, engine_kwargs: dict[str, Any]) -> None:
        original(server, engine_kwargs)
        if _is_chosen(server.config):
            engine_kwargs["weight_transfer_config"] = {"backend": BACKEND}
            server.get_pydist_key()
            if _serves_adapter(server.model_config):
                _prepare_for_adapter(module, server, engine_kwargs)
