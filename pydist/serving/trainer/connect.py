"""`connect_engines`: the trainer's ranks agree on its layout, and on where to meet workers."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from urllib.parse import urlsplit

import torch.distributed as dist
from torch import Tensor, nn

from pydist.copy.table import has_engine
from pydist.core.errors import PydistError
from pydist.core.layouts.layout import Layout
from pydist.core.models.adapter import LoraMode, checked_lora_mode
from pydist.core.models.function import allowed_names
from pydist.core.models.names import SkipPatterns
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.schedule import STAGING_BYTES
from pydist.core.values import as_int
from pydist.integrations.megatron import module as megatron
from pydist.integrations.transformers.prediction import is_mtp_model, with_mtp_model
from pydist.serving import rendezvous
from pydist.serving.http import ApiKey
from pydist.serving.protocol.tenants import DEFAULT_ADAPTER_NAME, checked_adapter_name
from pydist.serving.trainer.builtin import Engine, listed_engines
from pydist.serving.trainer.driver import Driver
from pydist.serving.trainer.engines import Engines
from pydist.serving.trainer.options import TrainerOptions
from pydist.serving.worker.adapter_receiver import describe_adapter
from pydist.serving.worker.source import TrainerModel
from pydist.shell.collective import Collective, collective
from pydist.shell.groups import GroupLike, session_of
from pydist.shell.timeouts import Timeout, as_timedelta
from pydist.weights.binding.binding import Weights, entries_of
from pydist.weights.sharded_model import ShardedModel


def _build_kernels(weights: Weights | None) -> None:
    """Build the copy kernels for the weights' GPUs now, and not while an engine is paused."""
    entries = () if weights is None else entries_of(weights).values()
    gpus = {entry.device for entry in entries if isinstance(entry, Tensor) and entry.is_cuda}
    for device in gpus:
        has_engine(device)


def _adapter_patterns(given: str | Iterable[str]) -> tuple[str, ...]:
    """`allow_adapters` as a tuple of patterns."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    patterns = tuple(given) if is_many else (given,)
    names = tuple(pattern for pattern in patterns if isinstance(pattern, str))
    if names != patterns:
        raise PydistError(f'allow_adapters takes patterns of names, such as "*", not {given!r}')
    return names


def _slot_name(lora: LoraMode, adapter_name: str) -> str:
    """The name of the adapter that is sent, or "" if the whole model is."""
    if lora == "adapter":
        return checked_adapter_name(adapter_name)
    if adapter_name != DEFAULT_ADAPTER_NAME:
        raise PydistError("adapter_name needs lora='adapter'; a merged model replaces the base")
    return ""


def default_address(channel: Collective, engines: Sequence[Engine]) -> str:
    """On rank 0, an address of this host that both the other ranks and the engines can reach."""
    meeting = session_of(channel.group).meeting if channel.group else None
    hosts = [meeting.address] if meeting else []
    engine_hosts = [urlsplit(url).hostname for url in engines if isinstance(url, str)]
    return rendezvous.address_towards(filter(None, [*hosts, *engine_hosts]))


def _listen(
    channel: Collective, engines: Sequence[Engine], address: str | None, port: int | None
) -> tuple[str, dist.TCPStore]:
    """On rank 0, host the store at which workers meet the trainer. Returns its address too."""
    address = (address or default_address(channel, engines)).strip()
    return address, rendezvous.listen(address, as_int(port or 0, "port", least=0))


def connect_engines(
    engines: Engine | Iterable[Engine],
    weights: Weights | Sequence[nn.Module] | None,
    *,
    model: ModelSpec | None = None,
    layout: Layout | None = None,
    draft: Weights | None = None,
    lora: LoraMode = "merge",
    adapter_name: str = DEFAULT_ADAPTER_NAME,
    group: GroupLike | None = None,
    address: str | None = None,
    port: int | None = None,
    api_key: ApiKey = None,
    staging_bytes: int | None = None,
    timeout: Timeout = timedelta(minutes=10),
    keep_mapped: bool = False,
    delta: bool = False,
    skip: str | Iterable[str] = (),
    allow_different: str | Iterable[str] = (),
    allow_adapters: str | Iterable[str] = (),
) -> Engines:
    """Join a trainer to live vLLM and SGLang engines. Collective. No weight moves until `update`.

    Args:
        engines: Servers' URLs, the same on all ranks; or a `vllm.LLM`, each rank's own.
        weights: The trainer's module or mapping, as for `Resharder.run`; or Megatron's chunks.
        model: As for `layout_of`.
        layout: That of `weights`, where `layout_of` cannot tell it.
        draft: A draft model that is trained apart, such as EAGLE's, for the engines' speculative
            decoding. It has the names of its own checkpoint, and is None on a rank that holds none
            of it. Prediction layers that are part of `weights` need no argument.
        lora: With "merge", a model's active adapters are merged into what is sent. With "adapter",
            only its LoRA is sent, and engines serve that on top of the base that they have.
        adapter_name: With lora="adapter", the model that requests ask for to get the adapter.
        group: The trainer's ranks. By default the default process group.
        address, port: Where rank 0 listens for the engines' workers. By default, a free port on
            the address by which it reaches the other hosts.
        api_key: The servers' key, or a mapping from URL to key. By default, and for a URL that
            the mapping lacks, PYDIST_API_KEY. For SGLang it is the admin key.
        staging_bytes: The most that a rank holds beyond its weights, for each kind of engine.
            By default 256 MiB, or after the engines have slept, up to an eighth of a GPU's free
            memory and 4 GiB.
        timeout: A rank or an engine that stalls is an error within this time, in seconds or as a
            timedelta.
        keep_mapped: As for `Resharder`, for workers on the trainer's hosts.
        delta: As for `Resharder`. An engine serves on while it takes in and checks the patches.
        skip: Shell-style patterns of trained tensors that no engine is to get, as "v_head.*".
            One that begins with "draft." is for `draft` alone.
        allow_different: Names of config settings, such as "rope_scaling", in which an engine is
            meant to differ from the trainer. "calibration" accepts static scales that were
            measured on other weights, "tensors" a loader that pydist cannot check, and "base" other
            weights under an adapter.
        allow_adapters: Shell-style patterns of the LoRA adapters on an engine whose base is meant
            to change under them.

    Raises:
        PydistError: An argument is bad, or an engine is not for pydist, is not for this model,
            computes another function, serves adapters on a base that is to change, or cannot
            serve this adapter.
        RankError: An engine is away, or one of its workers or another rank has failed.

    Example:
        >>> with pydist.connect_engines("http://host:8000", model) as engines:  # doctest: +SKIP
        ...     engines.update(version=1)
    """
    limit = as_timedelta(timeout)
    with collective(group, "connect_engines", limit) as channel:
        with channel.all_or_raise() as ballot:
            slot_name = _slot_name(checked_lora_mode(lora), adapter_name)
            ballot.vote("may grow staging", staging_bytes is None)
            staging_bytes = as_int(
                STAGING_BYTES if staging_bytes is None else staging_bytes, "staging_bytes", least=1
            )
            listed = listed_engines(engines)
            megatron_chunks = megatron.chunks_of(megatron.as_one_module(weights))
            if megatron_chunks and not (layout or model):
                raise PydistError(megatron.NEEDS_MODEL)
            different_settings = allowed_names(allow_different)
            adapters = _adapter_patterns(allow_adapters)
            patterns = SkipPatterns(skip).patterns
            if is_mtp_model(draft):
                # It is no draft apart, but prediction layers that transformers keeps apart.
                weights = with_mtp_model(weights, draft)
                draft = None
            if not isinstance(draft, nn.Module | Mapping | None):
                raise PydistError(f"draft must be a module or a mapping, not {draft!r:.60}")
            if draft is not None:
                if lora != "merge":
                    raise PydistError(
                        "an engine has one draft for all its adapters, so draft= cannot go with "
                        'lora="adapter"; leave it out, or use lora="merge"'
                    )
                ballot.vote("draft", True)
            ballot.vote("adapter_name", slot_name)
            ballot.vote("delta", bool(delta))
            ballot.vote("allow_different", sorted(different_settings))
            ballot.vote("allow_adapters", sorted(adapters))
            if channel.rank == 0:
                address, store = _listen(channel, listed, address, port)
                ballot.vote("rendezvous", (address, store.port, secrets.token_hex(16)))
        for option in ("adapter_name", "delta", "allow_different", "allow_adapters"):
            ballot.require_same(option)
        may_grow_staging = all(ballot.values("may grow staging", bool))
        address, port, secret = ballot.tally("rendezvous", tuple[str, int, str])[0]

        sharded = ShardedModel(
            channel,
            weights,
            layout=layout,
            model=model,
            skip=patterns,
            lora=lora,
            folds_scales=True,
            staging_bytes=staging_bytes,
        )
        adapter = describe_adapter(channel, sharded, different_settings) if slot_name else None
        sharded_draft = None
        if ballot.values("draft", bool):
            sharded_draft = ShardedModel(
                channel,
                draft,
                skip=[pattern.removeprefix("draft.") for pattern in patterns],
                lora="merge",
                staging_bytes=staging_bytes,
                side="draft",
            )
        with channel.all_or_raise():
            _build_kernels(sharded.weights)
            _build_kernels(draft)
            if channel.rank != 0:
                store = rendezvous.reach(address, port)
            options = TrainerOptions(
                store=store,
                secret=secret,
                staging_bytes=staging_bytes,
                may_grow_staging=may_grow_staging,
                keep_mapped=bool(keep_mapped),
                delta=bool(delta),
                timeout=limit,
                allow_different=different_settings,
                allow_adapters=adapters,
                adapter=slot_name,
            )
            trainer_model = TrainerModel(sharded, sharded_draft, adapter)
            driver = Driver(options, trainer_model, channel.rank, channel.size)

    connected = Engines(driver, group, sharded, api_key)
    try:
        connected.add(listed)
    except BaseException:
        connected.close()
        raise
    return connected
