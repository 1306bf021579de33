"""Random models, and random layouts of them."""

import math

from hypothesis import reject
from hypothesis import strategies as st

from pydist import Layout, MegatronLayout, ModelSpec, Piece, TorchLayout, VllmLayout
from tests.models import spec

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gpt2", "qwen3_moe", "mixtral"]
FAMILIES += ["deepseek_v3", "glm4_moe", "gemma3_text", "phi3", "qwen2_moe"]


@st.composite
def decoders(draw):
    family, layers = draw(st.sampled_from(FAMILIES)), draw(st.integers(1, 4))
    common = {"vocab_size": draw(st.integers(3, 140)), "tie_word_embeddings": draw(st.booleans())}
    if draw(st.integers(0, 5)) == 0:
        common |= {"architectures": ["XForTokenClassification"], "num_labels": 1}
    if family == "gpt2":
        return spec(family, n_layer=layers, **common)
    if family == "deepseek_v3":
        common["q_lora_rank"] = draw(st.sampled_from([None, 8]))
    kv_heads = draw(st.sampled_from([1, 2, 4]))
    return spec(
        family,
        num_hidden_layers=layers,
        hidden_size=draw(st.integers(1, 7)),
        num_key_value_heads=kv_heads,
        num_attention_heads=4 * draw(st.sampled_from([1, 3])),
        attention_bias=draw(st.booleans()),
        mlp_bias=draw(st.booleans()),
        mlp_only_layers=draw(st.lists(st.integers(0, 3), max_size=1)),
        **common,
    )


@st.composite
def listings(draw):
    sizes = draw(st.lists(st.lists(st.integers(0, 7), max_size=4), min_size=1, max_size=6))
    shapes = {f"t{i}": shape for i, shape in enumerate(sizes)}
    return ModelSpec.from_shapes(
        shapes,
        tied={"alias": "t0"} if draw(st.booleans()) else None,
        split_dims={n: draw(st.integers(0, len(s) - 1)) for n, s in shapes.items() if s},
        layers={name: i for i, name in enumerate(shapes)},
    )


def zero_layout(model, ranks):
    """ZeRO's: all tensors flattened, joined, padded and cut into equal runs."""
    size = -(-max(model.numel, 1) // len(ranks))
    pieces = {}
    for index, rank in enumerate(ranks):
        held, at = [], -index * size
        for name, shape in model.shapes.items():
            begin, end = max(-at, 0), min(size - at, math.prod(shape))
            if begin < end:
                held += Piece.flat(name, shape, begin, end, local="flat", offset=at + begin)
            at += math.prod(shape)
        filled = min(max(at, 0), size)
        pieces[rank] = [*held, Piece.padding("flat", filled, size - filled)]
    return Layout.from_pieces(model, pieces)


@st.composite
def layouts(draw, model, is_decoder):
    def pick(*values):
        return draw(st.sampled_from(values))

    kind = pick("torch", "zero", *["vllm", "megatron"] * 2 * is_decoder)
    grid = {"model": model, "dp": pick(1, 2, 3), "pp": pick(1, 1, 2)}
    try:
        if kind == "zero":
            layout = zero_layout(model, range(pick(1, 3, 5)))
        elif kind == "torch":
            layout = TorchLayout(**grid, tp=pick(1, 2, 3, 5), fsdp=pick(True, False))
        elif kind == "vllm":
            layout = VllmLayout(**grid, tp=pick(1, 2, 4), expert_parallel=pick(True, False))
        else:
            experts = any(".experts." in name for name in model.shapes)
            layout = MegatronLayout(
                **grid,
                tp=pick(1, 2, 4),
                cp=pick(1, 1, 2),
                vpp=pick(1, grid["pp"]),
                ep=pick(1, 2) if experts else 1,
                etp=pick(None, 1),
                layer_spec=pick("te", "local"),
            )
    except ValueError:
        reject()
    first = pick(0, 0, 1, 30)
    return layout.with_ranks(draw(st.permutations(range(first, first + len(layout.ranks)))))


@st.composite
def layout_pairs(draw):
    is_decoder = draw(st.integers(0, 3)) > 0
    model = draw(decoders() if is_decoder else listings())
    return draw(layouts(model, is_decoder)), draw(layouts(model, is_decoder))


EDGES = st.sampled_from([-(2**63), -1, 2**31, 2**59, 2**60, 2**62, 2**63 - 1])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | EDGES | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)
