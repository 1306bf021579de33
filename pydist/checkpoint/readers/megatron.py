"""Reads Megatron's torch_dist: a DCP folder in which layers and experts are stacked."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydist.checkpoint.readers import archives
from pydist.checkpoint.readers.chunks import Chunked
from pydist.checkpoint.readers.dcp import METADATA, Container
from pydist.checkpoint.readers.folder import read_json
from pydist.checkpoint.readers.foreign import ChunkedReader, config_in
from pydist.checkpoint.readers.megatron_options import Options, options_in
from pydist.checkpoint.readers.trees import Later, Tensors, Tree
from pydist.core.errors import PydistError, some
from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts.engines.megatron import MegatronLayout
from pydist.core.layouts.engines.megatron_live import require_same_function
from pydist.core.layouts.kinds.unsharded import Headers, Reading
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.block_fp8 import CONFIG_KEY
from pydist.core.models.decoder import Decoder
from pydist.core.models.spec import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

MOMENT = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(\w+)\.(.+)")
_EMBEDDING = "embedding.word_embeddings.weight"
_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
    "self_attention.linear_q_up_proj.layer_norm_": "self_attention.q_layernorm.",
    "self_attention.linear_kv_up_proj.layer_norm_": "self_attention.kv_layernorm.",
}
"""Each may have either name, whichever layers the model had."""


def _plain(name: str) -> str:
    for fused, apart in _NORMS.items():
        name = name.replace(fused, apart)
    return name


def unstacked(tensors: Tensors) -> Iterator[tuple[str, Chunked]]:
    """By the names of an uncut model of megatron-core's own layers."""
    for key, tensor in tensors.items():
        if match := re.fullmatch(r"(decoder\.layers)\.(\D.*)", key):
            yield from unstacked(
                {f"{match[1]}.{n}.{match[2]}": x for n, x in enumerate(tensor.rows())}
            )
        elif match := re.fullmatch(r"(.*\.mlp\.experts)\.experts\.(.*)", key):
            yield from (
                (f"{match[1]}.local_experts.{n}.{match[2]}", x) for n, x in enumerate(tensor.rows())
            )
        else:
            yield _plain(key), tensor


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """A config with the settings that it leaves to its class. Most configs state them all."""
    has_base = "rope_theta" in config or "rope_parameters" in config
    if has_base and "rms_norm_eps" in config and "hidden_act" in config:
        return config
    from pydist.integrations.transformers.same_function import completed_config

    return completed_config(config)


@dataclass(frozen=True, eq=False)
class TorchDist(ChunkedReader):
    """Its tensors are by the local names of `layout`, and its headers by logical names."""

    layout: MegatronLayout = field(kw_only=True)
    options: Options = field(kw_only=True)

    def checked(self, allow_different: Collection[str]) -> Self:
        model = self.layout.model
        assert isinstance(model.structure, Decoder)
        if self.options.has_centered_norms not in (
            None,
            model.structure.family.zero_centered_norms,
        ):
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
        if size == self.layout.glu_interleave:
            return self
        return replace(self, layout=self.layout.model_copy(update={"glu_interleave": size}))

    def moment(self, tensors: Tensors) -> Self:
        """The same files, for one kind of the optimizer's state."""
        return self._interleaved(self.options.interleave_of_moments(self.path)).having(tensors)

    def entry(self, name: str) -> Self:
        if name != "model":
            raise PydistError(f"{self.path} is Megatron's, whose only module is called 'model'")
        return self

    def unread(self) -> Collection[str]:
        return sorted(self.tensors.keys() - self.layout.shapes(0).keys())

    def headers_of(self, tensors: Tensors) -> Headers:
        index, found = index_of(self.layout), {}
        shard, shapes = index.shard(0), self.layout.model.shapes
        for tensor, number in dict.fromkeys(map(tuple, shard.pieces.rows[:, :2].tolist())):
            local = shard.locals[number]
            if tensor != PADDING and (stored := tensors.get(local.name)):
                if stored.shape != local.shape:
                    raise PydistError(
                        f"{self.path} has {local.name} as {stored.shape}, "
                        f"and the model's config gives {local.shape}"
                    )
                found[index.names[tensor]] = shapes[index.names[tensor]], stored.dtype
        return {name: found[name] for name in shapes if name in found}

    def _base(self, reading: Reading) -> tuple[Layout, Tensors]:
        return self.layout, self.tensors

    def whole(self) -> "Mapping[str, Tensor]":
        raise PydistError("the model is not the one that Megatron has saved; use pydist convert")


def _model_for(path: Path, given: ModelSpec | None) -> ModelSpec:
    config = config_in(path)
    if given and isinstance(given.structure, Decoder) and config is None:
        return given
    if not (config := config or json.loads((given and given.config_json) or "null")):
        raise PydistError(f"{path} is Megatron's, and has no config; give the model, or --model")
    return ModelSpec.from_hf_config({key: x for key, x in config.items() if key != CONFIG_KEY})


def _common_state(path: Path, container: Container) -> Tree:
    if isinstance(item := container.items.get("common_state/shard_0_1"), Later):
        (found,) = item.read()
    else:
        found = archives.load(path / "common.pt", None, lambda view, _: Chunked.of(view))
    return dict(found)


def read_torch_dist(path: Path, model: ModelSpec | None) -> ChunkedReader | None:
    if not all((path / name).is_file() for name in (METADATA, "metadata.json")):
        return None
    if read_json(path / "metadata.json").get("sharded_backend") != "torch_dist":
        return None
    container, model = Container(path), _model_for(path, model)
    tree, stored = _common_state(path, container), dict[str, Chunked]()
    for key, item in container.items.items():
        if isinstance(item, Chunked) and "optimizer." not in key:
            stored[key] = item
        elif "_extra_state" not in key and not key.startswith("common_state"):
            tree[key] = item
    tensors = dict(unstacked(stored))
    if _EMBEDDING not in tensors:
        raise PydistError(f"{path} has no {_EMBEDDING}, and so is no GPTModel's")
    padded_vocab = max(tensors[_EMBEDDING].shape[0], 1)
    layout = MegatronLayout(model=model, padded_vocab=padded_vocab, layer_spec="local")

    # Layers for multi-token prediction do not change what the model generates.
    strays = sorted(tensors.keys() - layout.shapes(0).keys())
    if unknown := [name for name in strays if "mtp" not in name.split(".")]:
        raise PydistError(f"{path} has {some(unknown)}, which the model's config lacks")
    files, options = frozenset(container.files), options_in(path, tree.get("args"))
    blank = TorchDist(
        None, None, files, path, {}, lambda rank: tree, layout=layout, options=options
    )
    config = json.loads(model.config_json or "{}")
    return blank.having(tensors).with_config({k: x for k, x in config.items() if k != CONFIG_KEY})
