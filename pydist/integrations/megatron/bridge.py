"""Asks Megatron-Bridge how a checkpoint's tensors lie in a Megatron model that has no table.

Bridge lists a *task* for each of the model's parameters, which converts some of the checkpoint's
tensors into it. Running those tasks is a loader like any other, so the tracer can follow it.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from pydist._patching import replaced_in_this_thread
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.kinds.traced import ShardMetadata
from pydist.core.models.block_fp8 import QUANTIZATION_KEY
from pydist.core.models.config import with_real_floats
from pydist.core.models.spec import ModelSpec
from pydist.integrations.megatron import compat
from pydist.integrations.megatron import module as megatron
from pydist.integrations.megatron.compat import BRIDGE
from pydist.weights.binding.binding import PLUS_ONE
from pydist.weights.tracing.loaders import needing_values, trace

_FUNCTION_SETTINGS = """
    activation_func activation_func_clamp_value apply_residual_connection_post_layernorm
    attention_output_gate gated_linear_unit glu_linear_offset layernorm_epsilon
    layernorm_zero_centered_gamma moe_mlp_glu_interleave_size moe_router_group_topk
    moe_router_num_groups moe_router_pre_softmax moe_router_score_function moe_router_topk
    moe_router_topk_scaling_factor mrope_section normalization num_attention_heads
    num_query_groups position_embedding_type rotary_base rotary_interleaved rotary_percent
    share_embeddings_and_output_weights softmax_type window_size
""".split()  # noqa: SIM905
"""The settings that change what the same weights compute."""
_EMBEDDING = "word_embeddings.weight"
_HEAD = "output_layer.weight"


def bridge_knows(model: ModelSpec) -> bool:
    """Whether Bridge is installed, and has mappings for a model's architecture."""
    try:
        _auto_bridge(model)
    except PydistError:
        return False
    return True


def _auto_bridge(model: ModelSpec) -> tuple[Any, Any]:
    """Bridge's entry point for a model, and the transformers config that it was made from."""
    values = json.loads(model.config_json or "{}")
    model_type = values.get("model_type")
    if not model_type:
        raise PydistError(megatron.NEEDS_MODEL)
    if not find_spec("megatron.bridge"):
        raise PydistError(
            f"pydist has no table for {model_type!r}; install Megatron-Bridge, or give a Family"
        )
    import transformers
    from megatron.bridge import AutoBridge

    values.pop(QUANTIZATION_KEY, None)
    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(with_real_floats(values))
        return AutoBridge.from_hf_config(config), config
    except (KeyError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise PydistError(
            f"neither pydist nor Megatron-Bridge knows {model_type!r}: {reason}"
        ) from None


@contextmanager
def _each_rank_for_itself() -> Iterator[None]:
    """Make each rank cut out its own part of a tensor, with no communication.

    In Bridge, the first rank of a group cuts a tensor up, and sends the others their parts. A trace
    has no values to send, so here every rank acts as the first, and keeps the part that is its own.
    """

    def own_part(mapping: Any, parts: list[Tensor], *_: object, **__: object) -> Tensor:
        return parts[mapping.tp_group.rank() if mapping.tp_size > 1 else 0]

    replacements = {
        "tp_rank": 0,
        "scatter_to_tp_ranks": own_part,
        "broadcast_tensor_to_tp_ranks": lambda _, tensor, src_rank=0: tensor,
    }
    mapping_class = BRIDGE.get(compat.PARAM_MAPPING)
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(replaced_in_this_thread(mapping_class, name, replacement))
        yield


class BridgeMappings:
    """Bridge's conversion of a checkpoint into one rank's part of a Megatron model.

    Make it, call `list_tasks`, and then `trace`. The second is a step of its own because it is
    collective, so all ranks must first agree that making it went well.
    """

    def __init__(self, weights: nn.Module, model: ModelSpec) -> None:
        auto_bridge, self._config = _auto_bridge(model)
        BRIDGE.require(*compat.BRIDGE_NAMES)
        self._bridge = auto_bridge._model_bridge
        self._model = model
        self._chunks = megatron.chunks_of(weights)
        self._tensors = megatron.tensors_of(weights)
        self._tasks: list[Any] = []
        self._shifted_ids: set[int] = set()
        """The ids of the weights that Megatron keeps as one less than they are stored."""
        self._require_same_function(auto_bridge)

    def _require_same_function(self, auto_bridge: Any) -> None:
        """Refuse a model that has other settings than Bridge would build it with."""
        live = megatron.settings_of(self._chunks[0])
        # Some of Bridge's architectures give a model config, and the others a provider.
        if getattr(self._bridge, "MODEL_CONFIG_CLASS", None):
            model_config = auto_bridge.get_model_config()
            built = vars(model_config.transformer) | vars(model_config)
        else:
            built = vars(auto_bridge.to_megatron_provider(load_weights=False))

        for name, wanted in megatron.comparable(built).items():
            if name not in _FUNCTION_SETTINGS or name not in live:
                continue
            allowed = [wanted]
            if name == "rotary_base" and isinstance(wanted, tuple):
                allowed += wanted  # Gemma-3 has two rotary bases, and its module keeps one of them.
            if live[name] not in allowed:
                raise PydistError(
                    f"the Megatron model has {name}={live[name]!r}, and so computes something "
                    f"other than its config, for which Megatron-Bridge sets {wanted!r}"
                )

    def list_tasks(self) -> None:
        """Have Bridge list its tasks. Collective, over Megatron's pipeline group."""
        shapes = self._model.shapes
        blanks = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        state_dict = BRIDGE.get(compat.STATE_DICT)(blanks)
        checkpoint = SimpleNamespace(config=self._config, state=state_dict)

        # Bridge must not check the checkpoint's names, which are its third argument. The trace
        # tells what the files lack, and lets prediction layers pass.
        validate = self._bridge._validate_conversion_mappings
        self._bridge._validate_conversion_mappings = lambda known, names, _: validate(known, names)
        try:
            self._tasks = self._bridge.build_conversion_tasks(checkpoint, self._chunks)
        except ValueError as error:
            raise PydistError(f"Megatron-Bridge cannot map this model: {error}") from None

    def trace(self, kept: ModelSpec) -> ShardMetadata:
        """What Bridge would put into this rank's weights, of the `kept` part of the model."""
        try:
            with _each_rank_for_itself(), torch.no_grad():
                shard = trace(self._tensors, self._load, self._model, kept)
        except PydistError as error:
            if names := needing_values(error):
                raise PydistError(
                    f"Megatron-Bridge computes with {abbreviate(names)}, and pydist only moves "
                    "values"
                ) from error
            raise

        if strays := [name for name in shard.others if self._must_be_loaded(name)]:
            raise PydistError(
                f"the Megatron model has {abbreviate(strays)}, which its config lacks"
            )
        local_tensors = []
        for local in shard.tensors:
            is_shifted = id(self._tensors[local.name]) in self._shifted_ids
            local_tensors.append(
                local._replace(name=local.name + PLUS_ONE) if is_shifted else local
            )
        return shard.model_copy(update={"tensors": tuple(local_tensors)})

    def _must_be_loaded(self, name: str) -> bool:
        """Whether a tensor is a parameter, outside the layers for multi-token prediction."""
        tensor = self._tensors[name]
        is_parameter = isinstance(tensor, nn.Parameter) and tensor.numel() > 0
        return is_parameter and "mtp" not in name.split(".")

    def _load(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        """The loader that is traced. It runs the tasks whose parameters are on this rank."""
        stored = dict(named_tensors)
        stored |= {alias: stored[name] for alias, name in self._model.tied.items()}
        own_tasks = [task for task in self._tasks if task.megatron_module is not None]
        for task in own_tasks:
            values = self._convert(task, stored)
            if values is None:
                continue
            if values.shape != task.param_weight.shape:
                raise PydistError(
                    f"the Megatron model's {task.param_name} has shape "
                    f"{tuple(task.param_weight.shape)}, and its config gives {tuple(values.shape)}"
                )
            task.param_weight.copy_(values)

        # Bridge fills a later stage's copy of the embedding by a broadcast, and has no task for it.
        filled_ids = {id(task.param_weight) for task in own_tasks}
        for name, weight in self._tensors.items():
            if name.endswith((_EMBEDDING, _HEAD)) and id(weight) not in filled_ids:
                self._load_embedding_copy(weight, stored)

    def _convert(self, task: Any, stored: Mapping[str, Tensor]) -> Tensor | None:
        """The values that a task gives its parameter, or None if the checkpoint lacks them."""
        mapping = task.mapping
        convert = type(mapping).hf_to_megatron
        if isinstance(mapping, BRIDGE.get(compat.ZERO_CENTERED_MAPPING)):
            # This mapping subtracts one, which a trace cannot follow. The binding does it instead.
            self._shifted_ids.add(id(task.param_weight))
            convert = BRIDGE.get(compat.AUTO_MAPPING).hf_to_megatron
        try:
            inputs = self._bridge.maybe_modify_loaded_hf_weight(mapping.hf_param, stored)
        except KeyError:
            return None
        values: Tensor | None = convert(mapping, inputs, task.megatron_module)
        return values

    def _load_embedding_copy(self, weight: Tensor, stored: Mapping[str, Tensor]) -> None:
        """Fill a weight with this rank's rows of the embedding, and pad it with zeros."""
        task = next(task for task in self._tasks if task.global_param_name.endswith(_EMBEDDING))
        first_row = task.mapping.tp_group.rank() * len(weight)
        rows = stored[task.mapping.hf_param][first_row : first_row + len(weight)]
        weight.zero_()
        weight[: len(rows)].copy_(rows)
