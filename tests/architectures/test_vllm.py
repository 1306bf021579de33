"""Part of the vLLM sweep. vLLM changes the process that imports it, so one worker runs it all."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

import pytest

pytestmark = pytest.mark.slow
DENSE, SPARSE = "tp=2 tp=4 tp=2,pp=2", "tp=2 tp=4 tp=2,pp=2 tp=2,ep"
GRIDS = {
    # These also have a table, and the first three run on vLLM's Transformers backend.
    "LlamaForCausalLM": DENSE,
    "Qwen2ForCausalLM": DENSE,
    "Phi3ForCausalLM": DENSE,
    "MistralForCausalLM": DENSE,
    "Qwen3ForCausalLM": DENSE,
    "Gemma3ForCausalLM": DENSE,
    "GPT2LMHeadModel": DENSE,
    "MixtralForCausalLM": SPARSE,
    "Qwen3MoeForCausalLM": SPARSE,
    "Qwen2MoeForCausalLM": SPARSE,
    "Glm4MoeForCausalLM": SPARSE,
    "DeepseekV3ForCausalLM": SPARSE,
    "GPT2ForSequenceClassification": "tp=2 tp=4",
    # These have none.
    "BloomForCausalLM": DENSE,
    "PhiForCausalLM": DENSE,
    "GptOssForCausalLM": "tp=2 tp=2,pp=2 tp=2,ep",
    "Llama4ForCausalLM": SPARSE,
    "Qwen2_5_VLForConditionalGeneration": DENSE,
    "Qwen3VLMoeForConditionalGeneration": "tp=2 tp=4 tp=2,ep",
    "Qwen3NextForCausalLM": SPARSE,
    "FalconH1ForCausalLM": f"{DENSE} (without A_log)",
}


def _call(module, function, *arguments, **options):
    import_module("tests.architectures.tiny").quiet()
    return getattr(import_module(f"tests.architectures.{module}"), function)(*arguments, **options)


@pytest.fixture(scope="module")
def call():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        yield lambda *arguments, **options: worker.submit(_call, *arguments, **options).result()


@pytest.mark.parametrize("name", GRIDS)
def test_a_sync_leaves_what_load_weights_does(call, name, tmp_path):
    assert call("against_vllm", "check", name, tmp_path) == GRIDS[name]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("DeepseekV3ForCausalLM", {"q_lora_rank": None, "n_shared_experts": 2}),
        ("Qwen3MoeForCausalLM", {"tie_word_embeddings": True, "mlp_only_layers": [1]}),
    ],
)
def test_the_tables_other_forms(call, name, changes, tmp_path):
    assert call("against_vllm", "check", name, tmp_path, **changes) == SPARSE


@pytest.mark.parametrize("name", ["Qwen3VLMoeForConditionalGeneration", "GptOssForCausalLM"])
def test_a_transformers_module_feeds_a_traced_engine(call, name, tmp_path):
    assert call("against_vllm", "check_module_as_source", name, tmp_path) > 0


@pytest.mark.parametrize(
    ("name", "grid", "expert_size", "result"),
    [
        ("LlamaForCausalLM", {"tp": 4}, 0, "traced and table"),
        ("Qwen3MoeForCausalLM", {"tp": 2}, 256, "traced and table"),
        ("Qwen3MoeForCausalLM", {"tp": 2}, 384, "traced only"),
        ("DeepseekV3ForCausalLM", {"tp": 2, "expert_parallel": True}, 256, "traced and table"),
    ],
)
def test_block_fp8_is_what_vllm_loads(call, name, grid, expert_size, result, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
    if expert_size:
        sizes["moe_intermediate_size"] = expert_size
    if name.startswith("Deepseek"):
        sizes |= {"q_lora_rank": 128, "kv_lora_rank": 128, "head_dim": 64, "qk_head_dim": 192}
        sizes |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    assert call("against_vllm", "check_fp8", name, tmp_path, grid, **sizes) == result


def test_square_experts_that_the_two_mean_differently_are_refused(call, tmp_path):
    name = "Qwen3VLMoeForConditionalGeneration"
    with pytest.raises(
        ValueError, match="gate_up_proj is square, and the traced loader transposes"
    ):
        call("against_vllm", "check_module_as_source", name, tmp_path, moe_intermediate_size=64)


@pytest.mark.parametrize(
    ("name", "options", "route"),
    [
        ("DeepseekV3ForCausalLM", {}, "direct"),
        ("Gemma4ForCausalLM", {"per_layer_config": {"3": {"head_dim": 64}}}, "direct"),
        ("LlavaForConditionalGeneration", {"how": "meta"}, "direct"),
        ("LlavaForConditionalGeneration", {"how": "pretrained"}, "direct"),
        ("Gemma3ForConditionalGeneration", {}, "direct"),
        ("FalconH1ForCausalLM", {}, "mixed"),
        ("Qwen3ForCausalLM", {"by_layers": True}, "whole"),
    ],
)
def test_an_ordinary_trainer_connects_after_a_dummy_start(call, name, options, route, tmp_path):
    assert call("connecting", "connect", name, tmp_path, **options) == route


@pytest.mark.parametrize("by_layers", [False, True])
@pytest.mark.parametrize(
    ("name", "without"),
    [
        ("Qwen3ForCausalLM", "1.self_attn.k_proj.weight"),
        ("Qwen3ForCausalLM", "lm_head.weight"),
        ("Qwen3MoeForCausalLM", "1.mlp.experts.2.up_proj.weight"),
        ("FalconH1ForCausalLM", "1.mamba.A_log"),
    ],
)
def test_a_trainer_that_would_leave_a_part_stale_is_refused(
    call, name, without, by_layers, tmp_path
):
    with pytest.raises(ValueError, match=f"it loads [a-z.]*{without}, which the trainer lacks"):
        call("connecting", "connect", name, tmp_path, without=without, by_layers=by_layers)


@pytest.mark.parametrize("name", ["Gemma3ForConditionalGeneration", "LlamaForCausalLM"])
def test_a_head_that_an_adapter_has_untied_is_refused(call, name, tmp_path):
    with pytest.raises(ValueError, match="its head is its embedding, and the trainer has a"):
        call("connecting", "connect", name, tmp_path, "adapted head")


def test_a_rank_of_the_full_deepseek_v3_is_what_the_table_says(call, tmp_path):
    assert call("time_deepseek", "trace", tmp_path)[1:] == (45_395, 0)


@pytest.mark.parametrize("preset", ["FP8", "W8A8", "W4A16", "MXFP8", "NVFP4"])
def test_compressed_experts_end_as_a_fresh_load_leaves_them(call, preset, tmp_path):
    call("compressed_rank", "check", tmp_path, preset)


@pytest.mark.parametrize(
    "name",
    [
        *("awq", "gptq", "gptq-dynamic", "mxfp4", "modelopt-mixed"),
        *("modelopt-FP8", "modelopt-FP8_PER_CHANNEL_PER_TOKEN", "modelopt-FP8_PB_WO"),
        *("modelopt-MXFP8", "modelopt-NVFP4"),
    ],
)
def test_other_formats_end_as_a_fresh_load_leaves_them(call, name, tmp_path):
    call("compressed_rank", "check", tmp_path, name, "gpt_oss" if name == "mxfp4" else "qwen3")


@pytest.mark.parametrize(
    "name", ["Qwen3MoeForCausalLM", "DeepseekV3ForCausalLM", "GptOssForCausalLM"]
)
def test_transformers_and_vllm_read_what_convert_writes(call, name, tmp_path):
    assert call("converting", "check", name, tmp_path) is None
