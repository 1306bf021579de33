"""Asks Megatron-Bridge how a checkpoint's tensors lie in a Megatron model that has no table."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from pydist._patching import replaced_in_this_thread
from pydist.core.errors import PydistError, some
from pydist.core.layouts.kinds.traced import Holding
from pydist.core.models.block_fp8 import CONFIG_KEY
from pydist.core.models.config import with_real_floats
from pydist.core.models.spec import ModelSpec
from pydist.integrations.megatron import module as megatron
from pydist.weights.binding.binding import PLUS_ONE
from pydist.weights.tracing.loaders import needing_values, trace

_DECIDING = """
    activation_func activation_func_clamp_value apply_residual_connection_post_layernorm
    attention_output_gate gated_linear_unit glu_linear_offset layernorm_epsilon
    layernorm_zero_centered_gamma moe_mlp_glu_interleave_size moe_router_group_topk
    moe_router_num_groups moe_router_pre_softmax moe_router_score_function moe_router_topk
    moe_router_topk_scaling_factor mrope_section normalization num_attention_heads
    num_query_groups position_embedding_type rotary_base rotary_interleaved rotary_percent
    share_embeddings_and_output_weights softmax_type window_size
""".split()  # noqa: SIM905
"""The settings that change what the same weights compute."""
_EMBEDDINGS = ("word_embeddings.weight", "output_layer.weight")


def _auto_bridge(model: ModelSpec) -> tuple[Any, Any]:
    values = json.loads(model.config_json or "{}")
    if not (kind := values.get("model_type")):
        raise PydistError(megatron.NEEDS_MODEL)
    if not find_spec("megatron.bridge"):
        raise PydistError(
            f"pydist has no table for {kind!r}; install Megatron-Bridge, or give a Family"
        )
    import transformers
    from megatron.bridge import AutoBridge

    values.pop(CONFIG_KEY, None)
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(with_real_floats(values))
        return AutoBridge.from_hf_config(config), config
    except (KeyError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise PydistError(f"neither pydist nor Megatron-Bridge knows {kind!r}: {reason}") from None


@contextmanager
def _each_rank_for_itself() -> Iterator[None]:
    """In Bridge, the first rank of a group cuts a tensor up, and sends the others their parts."""
    from megatron.bridge.models.conversion.param_mapping import MegatronParamMapping

    def own_part(mapping: Any, parts: list[Tensor], *_: object, **__: object) -> Tensor:
        return parts[mapping.tp_group.rank() if mapping.tp_size > 1 else 0]

    changes = {
        "tp_rank": 0,
        "scatter_to_tp_ranks": own_part,
        "broadcast_tensor_to_tp_ranks": lambda _, tensor, src_rank=0: tensor,
    }
    with ExitStack() as stack:
        for name, value in changes.items():
            stack.enter_context(replaced_in_this_thread(MegatronParamMapping, name, value))
        yield


def bridge_knows(model: ModelSpec) -> bool:
    try:
        _auto_bridge(model)
    except PydistError:
        return False
    return True


class BridgeMappings:
    def __init__(self, weights: nn.Module, model: ModelSpec) -> None:
        auto, self._config = _auto_bridge(model)
        self._bridge, self._chunks = auto._model_bridge, megatron.chunks_of(weights)
        self._tensors, self._model = megatron.tensors_of(weights), model
        ours = megatron.settings_of(self._chunks[0])
        if getattr(self._bridge, "MODEL_CONFIG_CLASS", None):
            theirs = vars((built := auto.get_model_config()).transformer) | vars(built)
        else:
            theirs = vars(auto.to_megatron_provider(load_weights=False))
        for name, wanted in megatron.comparable(theirs).items():
            # Gemma-3 has two rotary bases, and its module keeps one of them.
            allowed = wanted if name == "rotary_base" and isinstance(wanted, tuple) else ()
            if name in _DECIDING and name in ours and ours[name] not in (wanted, *allowed):
                raise PydistError(
                    f"the Megatron model has {name}={ours[name]!r}, and so computes something "
                    f"other than its config, for which Megatron-Bridge sets {wanted!r}"
                )
        self._tasks: list[Any] = []
        self._shifted: set[int] = set()

    def list_tasks(self) -> None:
        """Collective, over Megatron's pipeline group."""
        from megatron.bridge.models.hf_pretrained.state import StateDict

        blanks = {name: torch.empty(x, device="meta") for name, x in self._model.shapes.items()}
        files = SimpleNamespace(config=self._config, state=StateDict(blanks))
        check = self._bridge._validate_conversion_mappings
        # The trace tells what the files lack, and lets prediction layers pass.
        self._bridge._validate_conversion_mappings = lambda known, names, _: check(known, names)
        try:
            self._tasks = self._bridge.build_conversion_tasks(files, self._chunks)
        except ValueError as error:
            raise PydistError(f"Megatron-Bridge cannot map this model: {error}") from None

    def _convert(self, task: Any, tensors: Mapping[str, Tensor]) -> Tensor | None:
        from megatron.bridge.models.conversion import param_mapping

        mapping, convert = task.mapping, type(task.mapping).hf_to_megatron
        if isinstance(mapping, param_mapping.RMSNorm2ZeroCenteredRMSNormMapping):
            self._shifted.add(id(task.param_weight))
            convert = param_mapping.AutoMapping.hf_to_megatron
        try:
            stored = self._bridge.maybe_modify_loaded_hf_weight(mapping.hf_param, tensors)
        except KeyError:
            return None
        result: Tensor | None = convert(mapping, stored, task.megatron_module)
        return result

    def _load(self, given: Iterable[tuple[str, Tensor]]) -> None:
        tensors = dict(given)
        tensors |= {alias: tensors[name] for alias, name in self._model.tied.items()}
        own = [task for task in self._tasks if task.megatron_module is not None]
        for task in own:
            if (values := self._convert(task, tensors)) is None:
                continue
            if values.shape != task.param_weight.shape:
                raise PydistError(
                    f"the Megatron model's {task.param_name} has shape "
                    f"{tuple(task.param_weight.shape)}, and its config gives {tuple(values.shape)}"
                )
            task.param_weight.copy_(values)
        # Bridge fills a later stage's copy of the embedding by a broadcast.
        filled = {id(task.param_weight) for task in own}
        for name, copy in self._tensors.items():
            if name.endswith(_EMBEDDINGS) and id(copy) not in filled:
                task = next(x for x in self._tasks if x.global_param_name.endswith(_EMBEDDINGS[0]))
                rows = tensors[task.mapping.hf_param][task.mapping.tp_group.rank() * len(copy) :]
                copy.zero_()[: len(rows)].copy_(rows[: len(copy)])

    def trace(self, kept: ModelSpec) -> Holding:
        try:
            with _each_rank_for_itself(), torch.no_grad():
                holding = trace(self._tensors, self._load, self._model, kept)
        except PydistError as error:
            if names := needing_values(error):
                raise PydistError(
                    f"Megatron-Bridge computes with {some(names)}, and pydist only moves values"
                ) from error
            raise
        trained = [x for x in holding.others if isinstance(self._tensors[x], nn.Parameter)]
        if strays := [x for x in trained if self._tensors[x].numel() and "mtp" not in x.split(".")]:
            raise PydistError(f"the Megatron model has {some(strays)}, which its config lacks")
        held = [
            each._replace(
                name=each.name + PLUS_ONE * (id(self._tensors[each.name]) in self._shifted)
            )
            for each in holding.tensors
        ]
        return holding.model_copy(update={"tensors": tuple(held)})
