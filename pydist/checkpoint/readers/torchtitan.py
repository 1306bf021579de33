"""Gives the tensors of torchtitan's models the names and forms of their Hugging Face twins.

torchtitan saves a DCP folder under its own modules' names, which have changed from one release to
the next. Since 0.4 it also stores fused weights as it holds them. Its Llama rotates neighbouring
pairs of a head's rows, and transformers rotates the two halves of a head against each other.

All of that only moves elements, so an optimizer's moments are translated just as weights are.
"""

import json
import re
from collections.abc import Iterator

from pydist.checkpoint.formats.checkpoint import without_quantization
from pydist.checkpoint.readers.chunks import ChunkedTensor
from pydist.checkpoint.readers.reshaping import joined, located_once, selected, sliced
from pydist.checkpoint.readers.trees import ChunkedTensors
from pydist.core.errors import PydistError, abbreviate
from pydist.core.models.decoder import Decoder
from pydist.core.models.spec import ModelSpec

_MODEL_TYPES = ("llama", "qwen3", "qwen3_moe", "deepseek_v3")
_EMBEDDING = "tok_embeddings.weight"
_ENDS = {
    _EMBEDDING: "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_IN_LAYER = re.compile(r"layers\.(\d+)\.(.+)")
_OLDER_SPELLINGS = (
    (re.compile(r"^moe\."), "feed_forward."),
    (re.compile(r"\.(qkv_linear|inner_attention|inner_experts)\."), "."),
    (re.compile(r"\.routed_experts\."), ".experts."),
    (re.compile(r"(\.weight|_E|_EFD|_EDF)$"), ""),
)
"""These bring a name within a layer to one spelling, whichever release has written it."""
_PLAIN = {
    "attention_norm": "input_layernorm.weight",
    "ffn_norm": "post_attention_layernorm.weight",
    "attention.wv": "self_attn.v_proj.weight",
    "attention.wo": "self_attn.o_proj.weight",
    "attention.k_norm": "self_attn.k_norm.weight",
    "attention.wq_a": "self_attn.q_a_proj.weight",
    "attention.wq_b": "self_attn.q_b_proj.weight",
    "attention.wkv_a": "self_attn.kv_a_proj_with_mqa.weight",
    "attention.wkv_b": "self_attn.kv_b_proj.weight",
    "attention.kv_norm": "self_attn.kv_a_layernorm.weight",
    "feed_forward.router.gate": "mlp.gate.weight",
    "feed_forward.expert_bias": "mlp.gate.e_score_correction_bias",
}
_MLP = re.compile(r"feed_forward\.(|experts\.|shared_experts\.)(w1|w2|w3|w13)")
_PROJECTIONS = {
    "w1": ["gate_proj"],
    "w2": ["down_proj"],
    "w3": ["up_proj"],
    "w13": ["gate_proj", "up_proj"],
}

_Named = Iterator[tuple[str, ChunkedTensor]]


def is_torchtitans(names: ChunkedTensors) -> bool:
    """Whether a module's tensors have the names of one of torchtitan's decoders."""
    return _EMBEDDING in names and any(name.startswith("layers.") for name in names)


class TorchtitanTranslation:
    """Translates torchtitan's tensors for one Hugging Face model."""

    def __init__(self, model: ModelSpec) -> None:
        config = json.loads(model.config_json or "{}")
        model_type = config.get("model_type")
        if model_type not in _MODEL_TYPES:
            raise PydistError(
                "it has torchtitan's own names, which pydist translates for "
                f"{abbreviate(_MODEL_TYPES)}, and not for {model_type}; have torchtitan export "
                "it, with last_save_in_hf"
            )
        if config.get("rope_interleave") is False:
            raise PydistError("torchtitan's DeepSeek needs a config with rope_interleave=true")
        # A live module's model only lists its tensors. The table knows the heads.
        decoder = ModelSpec.from_hf_config(without_quantization(config)).structure
        assert isinstance(decoder, Decoder)
        self._decoder = decoder
        self._pairs_rows = model_type == "llama"

    def __call__(self, tensors: ChunkedTensors) -> ChunkedTensors:
        """A tensor that has no Hugging Face name keeps its own, and so is refused as a stray."""
        translated: dict[str, ChunkedTensor] = {}
        for name, tensor in tensors.items():
            in_layer = _IN_LAYER.fullmatch(name)
            parts = dict(self._in_layer(in_layer[2], located_once(tensor))) if in_layer else {}
            if in_layer and parts:
                translated |= {f"model.layers.{in_layer[1]}.{key}": parts[key] for key in parts}
            else:
                translated[_ENDS.get(name, name)] = tensor
        return translated

    def _in_layer(self, name: str, tensor: ChunkedTensor) -> _Named:
        for pattern, replacement in _OLDER_SPELLINGS:
            name = pattern.sub(replacement, name)
        mlp = _MLP.fullmatch(name)
        if mlp:
            yield from _mlp_weights(mlp[1], _PROJECTIONS[mlp[2]], tensor)
        elif name in _PLAIN:
            yield _PLAIN[name], tensor
        elif name == "attention.q_norm":
            norm = "q_a_layernorm" if self._decoder.kv_rank else "q_norm"
            yield f"self_attn.{norm}.weight", tensor
        elif name in ("attention.wq", "attention.wk"):
            yield f"self_attn.{name[-1]}_proj.weight", self._rotated_by_halves(tensor)
        elif name == "attention.wqkv":
            yield from self._split_qkv(tensor)

    def _split_qkv(self, fused: ChunkedTensor) -> _Named:
        """The fused rows are each KV group's queries, its key and its value in turn."""
        decoder = self._decoder
        query_rows = decoder.heads // decoder.kv_heads * decoder.head_dim
        group_rows = query_rows + 2 * decoder.head_dim
        wanted_shape = (decoder.kv_heads * group_rows, decoder.hidden)
        if fused.shape != wanted_shape:
            raise PydistError(f"wqkv has shape {fused.shape}, but the model says {wanted_shape}")

        queries, keys, values = [], [], []
        for begin in range(0, fused.shape[0], group_rows):
            key_begin = begin + query_rows
            value_begin = key_begin + decoder.head_dim
            queries.append(self._rotated_by_halves(sliced(fused, 0, range(begin, key_begin))))
            keys.append(self._rotated_by_halves(sliced(fused, 0, range(key_begin, value_begin))))
            values.append(sliced(fused, 0, range(value_begin, begin + group_rows)))
        yield "self_attn.q_proj.weight", joined(queries)
        yield "self_attn.k_proj.weight", joined(keys)
        yield "self_attn.v_proj.weight", joined(values)

    def _rotated_by_halves(self, heads: ChunkedTensor) -> ChunkedTensor:
        """Some heads' rows, with each head's even ones before its odd ones if the model is so."""
        head_dim = self._decoder.head_dim
        row_count = heads.shape[0] if heads.shape else 0
        fits = 0 < row_count <= self._decoder.heads * head_dim and row_count % head_dim == 0
        if not self._pairs_rows or not fits:  # A wrong shape is refused later, by name.
            return heads
        halves = []
        for begin in range(0, row_count, head_dim):
            head = sliced(heads, 0, range(begin, begin + head_dim))
            halves += [sliced(head, 0, range(parity, head_dim, 2)) for parity in (0, 1)]
        return joined(halves)


def _mlp_weights(kind: str, projections: list[str], tensor: ChunkedTensor) -> _Named:
    """The weights in one tensor of an MLP, which may stack experts and then two projections."""
    is_routed = kind == "experts."
    is_fused = len(projections) > 1
    if len(tensor.shape) != 2 + is_routed + is_fused or (is_fused and tensor.shape[-3] != 2):
        return
    modules = {f"mlp.{kind}": tensor}
    if is_routed:
        modules = {f"mlp.experts.{number}.": row for number, row in enumerate(tensor.rows())}
    for module, weights in modules.items():
        for index, projection in enumerate(projections):
            weight = selected(weights, 0, index) if is_fused else weights
            yield f"{module}{projection}.weight", weight
