"""Reads Megatron-Bridge's LoRA off a live model, and merges it. The user's model is not changed.

Bridge puts a *wrapper* in the place of each adapted layer. The wrapper holds the layer and one
adapter, or one for each of the projections that the layer fuses. A layer of grouped experts has a
weight for each local expert, and its adapter's factors are either shared by them or stacked.

All is said here in terms of this rank's weight. The factors that *fit* it are a B with its rows and
an A with its columns. Tensor parallelism cuts one of the two once more, so a rank holds only a part
of it: of A in a column-parallel layer, and of B in a row-parallel one.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from pydist.core.dtypes import CASTABLE, dtype_name
from pydist.core.errors import PydistError
from pydist.core.geometry.views import Ints
from pydist.integrations.megatron import compat
from pydist.integrations.megatron import module as megatron
from pydist.integrations.megatron.compat import BRIDGE
from pydist.integrations.peft.lora import LiveFactors, LoraMerge, merge_into
from pydist.weights.binding.liveness import require_gathered
from pydist.weights.binding.modules import is_a, skeleton_of

_SPLIT_QKV = "LoRALinearSplitQKV"
_SPLIT_MLP = "LoRALinearSplitFC1UpGate"
_PLAIN_WRAPPERS = ("LoRALinear", "LoRATopKRouter", _SPLIT_QKV, _SPLIT_MLP)


class LiveLora(NamedTuple):
    """What one adapter adds to one of this rank's weights."""

    weight: Tensor
    rows: Ints
    """For each row of the B that fits, the row of the weight that it changes."""
    expert: int
    """The weight's position among its layer's, and so in a factor that is a stack."""
    adapter: Any
    wrapper: Any

    @property
    def a(self) -> Tensor:
        a: Tensor = self.adapter.linear_in.weight
        return a

    @property
    def b(self) -> Tensor:
        b: Tensor = self.adapter.linear_out.weight
        return b

    @property
    def rank(self) -> int:
        return int(self.adapter.dim)

    @property
    def scale(self) -> float:
        return float(self.adapter.alpha / self.adapter.dim)

    @property
    def is_enabled(self) -> bool:
        return bool(BRIDGE.read(self.wrapper, compat.ADAPTER_ENABLED))

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The ranks among which a factor is cut."""
        group: dist.ProcessGroup | None = getattr(self.adapter, "tp_group", None)
        return group or getattr(self.adapter, "expert_tp_group", None)

    def first_row(self, factor: Tensor, fitting_rows: int) -> int:
        """Where this rank's part of a factor begins in the factor that fits."""
        rows = factor.shape[-2]
        return 0 if rows == fitting_rows else dist.get_rank(self.group) * rows


def _is_wrapper(module: nn.Module) -> bool:
    return "to_wrap" in module._modules and is_a(module, ["AdapterWrapper"])


def has_lora(weights: object) -> bool:
    """Whether `weights` is a Megatron model to which Bridge has added adapters on this rank."""
    chunks = megatron.chunks_of(weights)
    return any(_is_wrapper(module) for chunk in chunks for module in chunk.modules())


def base_of(model: nn.Module) -> nn.Module:
    """A copy of the model's tree with no adapters. It shares the model's tensors."""
    base: nn.Module = skeleton_of(model, lambda tensor: tensor)
    for parent in list(base.modules()):
        for name, child in parent.named_children():
            if _is_wrapper(child):
                parent._modules[name] = child._modules["to_wrap"]
    return base


def loras_of(model: nn.Module) -> list[LiveLora]:
    """Every pair of a weight and an adapter that changes it. Anything but LoRA is refused."""
    loras = []
    for path, wrapper in model.named_modules():
        if not _is_wrapper(wrapper):
            continue
        if not is_a(wrapper, _PLAIN_WRAPPERS):
            raise PydistError(
                f"{path} is a {type(wrapper).__name__}, and of Megatron-Bridge's adapters pydist "
                "knows only LoRA and CanonicalLoRA"
            )
        if path.endswith("output_layer") and _has_tied_head(model):
            raise PydistError(
                f"{path} has an adapter and shares its weight with the embedding, which no "
                "engine or checkpoint can express; leave it out of target_modules"
            )
        for expert, weight in enumerate(_weights_of(wrapper.to_wrap, path)):
            for adapter, rows in _adapters_of(wrapper, len(weight)):
                lora = LiveLora(weight, rows, expert, adapter, wrapper)
                _require_fit(lora, path)
                loras.append(lora)
    return loras


def _has_tied_head(model: nn.Module) -> bool:
    settings = megatron.settings_of(megatron.chunks_of(model)[0])
    return bool(settings.get("share_embeddings_and_output_weights"))


def _weights_of(layer: Any, path: str) -> list[Tensor]:
    """A layer's weight, or that of each of its local experts."""
    names = [f"weight{expert}" for expert in range(getattr(layer, "num_gemms", 0))] or ["weight"]
    weights = [layer._parameters.get(name) for name in names]
    for weight in weights:
        if weight is None or weight.ndim != 2 or dtype_name(weight.dtype) not in CASTABLE:
            raise PydistError(f"{path} has an adapter, and its weights are not plain matrices")
    return weights


def _adapters_of(wrapper: Any, row_count: int) -> Iterator[tuple[Any, Ints]]:
    """A wrapper's adapters, each with the rows of the layer's weight that it changes."""
    rows = np.arange(row_count)
    if is_a(wrapper, [_SPLIT_QKV]):
        # Each group of heads has its queries, and then its key and its value.
        config = wrapper.to_wrap.config
        head = config.kv_channels
        queries = head * config.num_attention_heads // config.num_query_groups
        row_in_group = rows % (queries + 2 * head)
        projection = np.digitize(row_in_group, [queries, queries + head])
        names = ["adapter_q", "adapter_k", "adapter_v"]
    elif is_a(wrapper, [_SPLIT_MLP]):
        projection = np.digitize(rows, [row_count // 2])
        names = ["adapter_gate", "adapter_up"]
    else:
        yield wrapper.adapter, rows
        return
    for number, name in enumerate(names):
        adapter = wrapper.adapter._modules.get(name)
        if adapter is not None:
            yield adapter, rows[projection == number]


def _require_fit(lora: LiveLora, path: str) -> None:
    """Refuse an adapter that is not a product of factors which fit, or of even parts of those."""
    if not isinstance(getattr(lora.adapter, "activation", nn.Identity()), nn.Identity):
        raise PydistError(f"{path} has an activation between its adapter's factors, so is no LoRA")
    parts = 1 if lora.group is None else lora.group.size()
    is_expert = getattr(lora.adapter, "is_expert", False)
    if is_expert and parts > 1 and getattr(lora.adapter, "input_is_parallel", False):
        # Each rank's part of B gets only that rank's share of A's output, and not their sum.
        raise PydistError(
            f"{path} has an adapter under expert tensor parallelism, where Megatron-Bridge "
            "computes something other than the product of its factors; set "
            "expert_tensor_parallel_size=1, or leave the experts' linear_fc2 out of target_modules"
        )
    a_rows, a_columns = lora.a.shape[-2:]
    b_rows, b_columns = lora.b.shape[-2:]
    fits = (
        lora.rank in (a_rows, a_rows * parts)
        and len(lora.rows) in (b_rows, b_rows * parts)
        and (a_columns, b_columns) == (lora.weight.shape[1], lora.rank)
    )
    if not fits:
        raise PydistError(
            f"{path} has factors of shapes {tuple(lora.a.shape)} and {tuple(lora.b.shape)}, and "
            f"pydist cannot tell how they make a LoRA of rank {lora.rank} for its weight of shape "
            f"{tuple(lora.weight.shape)}"
        )


@torch.no_grad()
def merged(model: nn.Module, staging_bytes: int) -> nn.Module:
    """`base_of`, with new weights that have the adapters in them. Collective over each `group`."""
    require_gathered(model, "source")
    meshes: dict[dist.ProcessGroup, DeviceMesh] = {}

    def fitting(lora: LiveLora, factor: Tensor, fitting_rows: int) -> Tensor:
        """The factor that fits. If this rank has only a part, `merge_into` gathers the rest."""
        matrix = factor.detach()[lora.expert] if factor.ndim == 3 else factor.detach()
        if len(matrix) == fitting_rows or lora.group is None:
            return matrix
        if lora.group not in meshes:
            meshes[lora.group] = DeviceMesh.from_group(lora.group, matrix.device.type)
        return DTensor.from_local(matrix, meshes[lora.group], [Shard(0)], run_check=False)

    merges: dict[int, LoraMerge] = {}
    for lora in loras_of(model):
        if not lora.is_enabled:
            continue
        row_count, column_count = lora.weight.shape
        a = fitting(lora, lora.a, lora.rank)
        b = fitting(lora, lora.b, len(lora.rows))
        if len(lora.rows) < row_count:
            # The adapter of one fused projection adds zeros to the rows of the others.
            rows = torch.from_numpy(lora.rows).to(b.device)
            b = b.new_zeros(row_count, lora.rank).index_copy_(0, rows, b)
        everything = ((0, 1),), ((0, row_count),), ((0, column_count),)
        merge = merges.setdefault(id(lora.weight), LoraMerge(lora.weight, [everything], []))
        merge.adapters.append((LiveFactors(a, b, experts=1, is_transposed=False), lora.scale))

    shards = {key: merge.new_shard() for key, merge in merges.items()}
    merge_into([(merge, shards[key]) for key, merge in merges.items()], staging_bytes)

    base = base_of(model)
    for module in base.modules():
        for name, weight in module._parameters.items():
            if id(weight) in shards:
                module._parameters[name] = nn.Parameter(shards[id(weight)], requires_grad=False)
    return base
