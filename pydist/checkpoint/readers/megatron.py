"""Reads Megatron's torch_dist: a DCP folder in which layers and experts are stacked."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from pydist.checkpoint.formats.checkpoint import without_quantization
from pydist.checkpoint.readers.archives import parsing
from pydist.checkpoint.readers.base import ReadRequest
from pydist.checkpoint.readers.chunked_reader import ChunkedReader, config_in
from pydist.checkpoint.readers.chunks import ChunkedTensor
from pydist.checkpoint.readers.dcp import METADATA, DcpFolder, load_with_whole_tensors
from pydist.checkpoint.readers.huggingface import read_json
from pydist.checkpoint.readers.megatron_options import MegatronOptions, options_in
from pydist.checkpoint.readers.trees import ChunkedTensors, LazyValue, StateTree
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts.engines.megatron import MegatronLayout
from pydist.core.layouts.engines.megatron_settings import require_same_function
from pydist.core.layouts.kinds.unsharded import Headers, Reading
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.decoder import Decoder
from pydist.core.models.spec import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

MOMENT = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(\w+)\.(.+)")
"""The key of an optimizer's tensor. The groups are the moment's name and the parameter's."""
_STACKED_LAYERS = re.compile(r"(decoder\.layers)\.(\D.*)")
_STACKED_EXPERTS = re.compile(r"(.*\.mlp\.experts)\.experts\.(.*)")
EMBEDDING = "embedding.word_embeddings.weight"
_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
    "self_attention.linear_q_up_proj.layer_norm_": "self_attention.q_layernorm.",
    "self_attention.linear_kv_up_proj.layer_norm_": "self_attention.kv_layernorm.",
}
"""Each norm's name when it is fused into the next linear layer, and when it stands apart.

The files may have either name, whichever layers the model had.
"""


def _with_norms_apart(name: str) -> str:
    for fused, apart in _NORMS.items():
        name = name.replace(fused, apart)
    return name


def unstacked(tensors: ChunkedTensors) -> Iterator[tuple[str, ChunkedTensor]]:
    """Split stacked layers and experts, and name them as an unsharded megatron-core model does."""
    for key, tensor in tensors.items():
        layers = _STACKED_LAYERS.fullmatch(key)
        experts = _STACKED_EXPERTS.fullmatch(key)
        if layers:
            prefix, suffix = layers.groups()
            rows = enumerate(tensor.rows())
            # Each layer's tensor may in turn be a stack of experts.
            yield from unstacked({f"{prefix}.{number}.{suffix}": row for number, row in rows})
        elif experts:
            prefix, suffix = experts.groups()
            for number, row in enumerate(tensor.rows()):
                yield f"{prefix}.local_experts.{number}.{suffix}", row
        else:
            yield _with_norms_apart(key), tensor


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """A config with the settings that it leaves to its class. Most configs state them all."""
    has_base = "rope_theta" in config or "rope_parameters" in config
    if has_base and "rms_norm_eps" in config and "hidden_act" in config:
        return config
    from pydist.integrations.transformers.same_function import completed_config

    return completed_config(config)


@dataclass(frozen=True, eq=False)
class MegatronReader(ChunkedReader):
    """Reads Megatron's tensors, which are fused and padded as a `MegatronLayout` on one rank.

    `tensors` is by the local names of that layout, and `headers` by the model's logical names.
    """

    layout: MegatronLayout = field(kw_only=True)
    options: MegatronOptions = field(kw_only=True)

    def checked(self, allow_different: Collection[str]) -> Self:
        model = self.layout.model
        assert isinstance(model.structure, Decoder)
        config_centers_norms = model.structure.family.zero_centered_norms
        if self.options.has_centered_norms not in (None, config_centers_norms):
            raise PydistError(
                f"{self.path} and the model's config disagree on zero-centred norms, so every norm "
                "would be off by one; give the config of the architecture that was trained"
            )
        if self.options.values:
            require_same_function(
                self.options.settings,
                model,
                config=_with_defaults(json.loads(model.config_json or "{}")),
                allow_different=allow_different,
                whose=f"the run that saved {self.path}",
            )
        return self._interleaved(self.options.interleave_of_weights(self.path, allow_different))

    def _interleaved(self, size: int | None) -> Self:
        """The reader for experts in which so many rows of gate and of up alternate."""
        if size == self.layout.glu_interleave:
            return self
        return replace(self, layout=self.layout.model_copy(update={"glu_interleave": size}))

    def moment(self, tensors: ChunkedTensors) -> Self:
        """A reader of the same files, for one kind of the optimizer's state."""
        return self._interleaved(self.options.interleave_of_moments(self.path)).having(tensors)

    def entry(self, name: str) -> Self:
        if name != "model":
            raise PydistError(f"{self.path} is Megatron's, whose only module is called 'model'")
        return self

    def unread(self) -> Collection[str]:
        return sorted(self.tensors.keys() - self.layout.shapes(0).keys())

    def headers_of(self, tensors: ChunkedTensors) -> Headers:
        """The logical tensors that lie in those local ones, whose shapes are checked."""
        index = index_of(self.layout)
        shard = index.shard(0)
        logical_numbers = shard.pieces.tensor.tolist()
        local_numbers = shard.pieces.local.tolist()
        pairs = dict.fromkeys(zip(logical_numbers, local_numbers, strict=True))

        dtypes = {}
        for logical_number, local_number in pairs:
            local = shard.locals[local_number]
            stored = tensors.get(local.name)
            if logical_number == PADDING or stored is None:
                continue
            if stored.shape != local.shape:
                raise PydistError(
                    f"{self.path} has {local.name} as {stored.shape}, "
                    f"and the model's config gives {local.shape}"
                )
            dtypes[index.names[logical_number]] = stored.dtype
        shapes = self.layout.model.shapes
        return {name: (shape, dtypes[name]) for name, shape in shapes.items() if name in dtypes}

    def _unchunked(self, reading: Reading) -> tuple[Layout, ChunkedTensors]:
        return self.layout, self.tensors

    def whole(self) -> "Mapping[str, Tensor]":
        raise PydistError("the model is not the one that Megatron has saved; use pydist convert")


def _model_for(path: StoredPath, given: ModelSpec | None) -> ModelSpec:
    """The model of a Megatron folder: by the config that was saved there, or else the caller's."""
    config = config_in(path)
    if config is None and given and isinstance(given.structure, Decoder):
        return given
    if not config and given and given.config_json:
        config = json.loads(given.config_json)
    if not config:
        raise PydistError(f"{path} is Megatron's, and has no config; give the model, or --model")
    return ModelSpec.from_hf_config(without_quantization(config))


def _common_state(path: StoredPath, dcp_folder: DcpFolder) -> StateTree:
    """The values that all ranks shared. They are in the DCP files, or else in `common.pt`."""
    item = dcp_folder.items.get("common_state/shard_0_1")
    saved = (
        item.read()
        if isinstance(item, LazyValue)
        else [load_with_whole_tensors(path / "common.pt")]
    )
    with parsing(path):
        (state,) = saved
        return dict(state)


def read_megatron(path: StoredPath, request: ReadRequest) -> ChunkedReader | None:
    """The reader for a torch_dist folder. The caller's model counts only if it has no config."""
    if not ((path / METADATA).is_file() and (path / "metadata.json").is_file()):
        return None
    if read_json(path / "metadata.json").get("sharded_backend") != "torch_dist":
        return None
    dcp_folder = DcpFolder(path)
    model = _model_for(path, request.model)

    tree = _common_state(path, dcp_folder)
    items = dcp_folder.items
    files = dcp_folder.files
    optimizer_folder = path.parent.parent / "optimizer" / path.name
    if request.wants_state and path.parent.name == "model" and optimizer_folder.is_dir():
        # verl saves the optimizer and the scheduler apart from the model.
        optimizer = DcpFolder(optimizer_folder)
        tree |= _common_state(optimizer_folder, optimizer)
        items = items | optimizer.items
        files = files | optimizer.files

    weights = {}
    for key, item in items.items():
        if isinstance(item, ChunkedTensor) and "optimizer." not in key:
            weights[key] = item
        elif "_extra_state" not in key and not key.startswith("common_state"):
            tree[key] = item
    with parsing(path):
        tensors = dict(unstacked(weights))

    empty = MegatronReader(
        config=None,
        headers=None,
        files=frozenset(files),
        path=path,
        tensors={},
        tree=lambda rank: tree,
        layout=_layout_of_tensors(path, tensors, model),
        options=options_in(path, tree.get("args")),
    )
    config = without_quantization(json.loads(model.config_json or "{}"))
    return empty.having(tensors).with_config(config)


def _layout_of_tensors(
    path: StoredPath, tensors: ChunkedTensors, model: ModelSpec
) -> MegatronLayout:
    """The layout on one rank that the stored tensors form. It must have a place for each."""
    if EMBEDDING not in tensors or not tensors[EMBEDDING].shape:
        raise PydistError(f"{path} has no {EMBEDDING}, and so is no GPTModel's")
    padded_vocab = max(tensors[EMBEDDING].shape[0], 1)
    layout = MegatronLayout(model=model, padded_vocab=padded_vocab, layer_spec="local")

    # Layers for multi-token prediction do not change what the model generates.
    strays = sorted(tensors.keys() - layout.shapes(0).keys())
    unknown = [name for name in strays if "mtp" not in name.split(".")]
    if unknown:
        raise PydistError(f"{path} has {abbreviate(unknown)}, which the model's config lacks")
    return layout
