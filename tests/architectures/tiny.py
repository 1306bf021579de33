"""A tiny random model of any transformers class, made by shrinking its default config."""

import re

import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {
    250: "vocab_size vocab_size_per_layer_input encoder_vocab_size decoder_vocab_size",
    240: "unpadded_vocab_size",
    128: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size out_hidden_size "
    "text_hidden_size projection_dim max_position_embeddings n_positions",
    192: "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size",
    256: "mamba_d_ssm",
    64: "q_lora_rank",
    96: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size",
    32: "head_dim d_kv qk_nope_head_dim v_head_dim mamba_d_head mamba_head_dim",
    16: "linear_key_head_dim linear_value_head_dim mamba_d_state state_size ssm_state_size "
    "hidden_size_per_layer_input",
    8: "linear_num_value_heads mamba_n_heads mamba_num_heads",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads attention_heads "
    "decoder_attention_heads linear_num_key_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts num_hidden_layers n_layer n_layers num_layers",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts depth encoder_layers "
    "decoder_layers num_decoder_layers",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
NEW = {key: size for size, keys in SIZES.items() for key in keys.split()}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
CHANGES = {
    "Mamba2ForCausalLM": {"num_heads": 8},
    "DeepseekV3ForCausalLM": {"topk_method": "noaux_tc"},
    "Qwen2_5_VLForConditionalGeneration": {"rope_parameters": MROPE},
    "Qwen3VLMoeForConditionalGeneration": {"rope_parameters": MROPE, "norm_topk_prob": True},
    "Llama4ForCausalLM": {"num_experts_per_tok": 1},
    "LlamaForCausalLM": {"tie_word_embeddings": True},
    "Glm4MoeForCausalLM": {"use_qk_norm": True, "attention_bias": True, "head_dim": 32},
}


def shrunk(values):
    layers = values.get("num_hidden_layers")
    small = {}
    for key, value in values.items():
        if isinstance(value, dict) and key not in ("id2label", "label2id"):
            value = shrunk(value)
        elif (key in NEW and type(value) is int and value > 0) or (
            key == "head_dim" and value is None
        ):
            value = NEW[key]
        elif key == "per_layer_config":
            value = {}
        elif key == "moe_layers":
            continue
        elif key.endswith("token_id") and type(value) is int and value >= 250:
            value = 200 + value % 50
        elif isinstance(value, list) and layers and len(value) == layers > 4:
            value = value[:2] + value[-2:]
        small[key] = value
    if layers and "stage_names" in small:
        small = {k: v for k, v in small.items() if not k.startswith(("stage_", "out_", "_out_"))}
    if "kv_lora_rank" in small:
        small |= {"num_key_value_heads": 4, "qk_head_dim": 96}
        small.pop("head_dim", None)
    if small.get("mrope_section"):
        small["mrope_section"] = [4, 6, 6]
    return small


def config(name, **changes):
    kind = getattr(transformers, name).config_class
    values = shrunk(kind().to_dict())
    changes = CHANGES.get(name, {}) | changes
    for tower in changes.keys() & {"vision_config", "audio_config"}:
        values[tower] = (values[tower] or {}) | changes.pop(tower)
    language = values.get("text_config") or values
    for key, value in changes.items():
        if key in values:
            values[key] = value
        if key in language or key not in values:
            language[key] = value
    return kind.from_dict(values)


def model(name, dtype=torch.bfloat16, **changes):
    """Raises where shrinking gives a config that does not build, or a model that is not tiny."""
    kind = getattr(transformers, name)
    with torch.device("meta"):
        size = kind._from_config(config(name, **changes)).num_parameters()
    if size > 40_000_000:
        raise ValueError(f"{size} parameters are left")
    module = kind._from_config(config(name, **changes), dtype=dtype)
    generator = torch.Generator().manual_seed(0)
    unsaved = module._keys_to_ignore_on_save or ()
    for key, tensor in module.state_dict().items():
        if torch.is_tensor(tensor) and tensor.is_floating_point() and key not in unsaved:
            tensor.copy_(torch.empty(tensor.shape).normal_(generator=generator))
    for child in module.modules():
        if isinstance(child, torch.nn.Embedding) and child.padding_idx is not None:
            child.weight.data[child.padding_idx] = 0  # Some classes reset it as they load.
    return module.eval()


def quiet():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def write_checkpoint(name, folder, **changes):
    model(name, **changes).save_pretrained(folder)
    full = {n: t.clone() for n, t in load_file(folder / "model.safetensors").items()}
    # Engines take the published files, which differ here from what save_pretrained writes.
    if name.startswith("Qwen3VLMoe"):
        full = {n: t.mT.contiguous() if ".experts." in n else t for n, t in full.items()}
    tower = r"^vision_tower\.(?=embeddings|encoder|p[a-z]+_lay|head)"
    if not name.startswith(("Gemma4", "Kimi")):
        full = {re.sub(tower, "vision_tower.vision_model.", n): t for n, t in full.items()}
    save_file(full, folder / "model.safetensors", metadata={"format": "pt"})
    return full
