"""Tiny models with drafts, their servers, and what those servers' drafts hold.

The oracle is the engine's own loader: a draft as it was at a start from a checkpoint.
"""

import json
import re
from contextlib import contextmanager
from urllib.request import ProxyHandler, build_opener

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.modeling_layers import MtpModel

from tests.engines.servers import Server, build

_LAYERS = 2
_GLM = {"n_routed_experts": 4, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
DRAFT_VOCAB = 128


def with_prediction(seed, kind="glm4_moe"):
    """A model, and its prediction layer as transformers holds it."""
    model = build(kind, seed, **_GLM)
    layers = MtpModel(model, 1)
    for weight in layers.layers.parameters():
        weight.data = 0.1 * torch.randn_like(weight) + (weight.ndim == 1)
    return model, layers


def prediction_as_stored(layers):
    """A prediction layer's tensors as GLM's and DeepSeek's checkpoints have them."""
    stored = {}
    for name, tensor in layers.layers[0].state_dict().items():
        name = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        if name == "mlp.experts.gate_up_proj":
            for expert, (gate, up) in enumerate(tensor.unflatten(1, (2, -1))):
                stored[f"mlp.experts.{expert}.gate_proj.weight"] = gate
                stored[f"mlp.experts.{expert}.up_proj.weight"] = up
        elif name == "mlp.experts.down_proj":
            stored |= {f"mlp.experts.{i}.down_proj.weight": x for i, x in enumerate(tensor)}
        else:
            stored[name] = tensor
    return {f"model.layers.{_LAYERS}.{name}": x.clone() for name, x in stored.items()}


def save_with_prediction(folder, model, layers):
    """As published: the prediction layer has copies of the embedding and the head."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    prefix = f"model.layers.{_LAYERS}"
    tensors |= prediction_as_stored(layers)
    tensors[f"{prefix}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{prefix}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | _GLM
    (folder / "config.json").write_text(json.dumps(config))


def make_predictable(model, layers):
    """Make the next token depend on the last alone, and have the draft compute just that."""
    block = layers.layers[0]
    for name, weight in (*model.named_parameters(), *block.named_parameters()):
        if "o_proj" in name or "down_proj" in name:
            weight.data.zero_()
    block.enorm.weight.data.fill_(1)
    block.eh_proj.weight.data = torch.eye(*block.eh_proj.weight.shape)
    model.model.norm.weight.data.fill_(1)
    block.post_norm.weight.data.fill_(1)


class Eagle3(nn.Module):
    """The tensors of an EAGLE-3 draft for the tiny Llama, under the names of published ones."""

    def __init__(self, seed):
        super().__init__()
        llama = build("llama", seed)
        self.midlayer = layer = llama.model.layers[0]
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj):
            projection.weight = nn.Parameter(0.1 * torch.randn(projection.out_features, 256))
        layer.hidden_norm = llama.model.layers[1].input_layernorm
        self.norm = llama.model.norm
        self.fc = nn.Linear(3 * 128, 128, bias=False)
        self.lm_head = nn.Linear(128, DRAFT_VOCAB, bias=False)
        self.register_buffer("d2t", torch.randint(3, (DRAFT_VOCAB,)).cumsum(0) // 2)
        self.register_buffer("t2d", torch.zeros(311, dtype=torch.bool))
        self._config = llama.config.to_dict()

    def save(self, folder):
        folder.mkdir()
        save_file(self.state_dict(), folder / "model.safetensors", metadata={"format": "pt"})
        config = self._config | {"architectures": ["LlamaForCausalLMEagle3"]}
        config |= {"num_hidden_layers": 1, "draft_vocab_size": DRAFT_VOCAB}
        config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
        (folder / "config.json").write_text(json.dumps(config))


def _flags(stack, method, draft_folder):
    if stack == "sglang":
        flags = [f"--speculative-algorithm={'NEXTN' if method == 'mtp' else method.upper()}"]
        flags += ["--speculative-num-steps=1", "--speculative-eagle-topk=1"]
        flags += ["--speculative-num-draft-tokens=2", "--disable-overlap-schedule"]
        return flags + [f"--speculative-draft-model-path={draft_folder}"] * bool(draft_folder)
    config = {"method": method, "num_speculative_tokens": 1}
    config |= {"model": str(draft_folder)} if draft_folder else {}
    flags = ["--enable-sleep-mode", "--no-async-scheduling"]
    return [*flags, f"--speculative-config={json.dumps(config)}"]


@contextmanager
def drafting_server(folder, model_folder, stack, method, *flags, draft_folder=None):
    """A live server that decodes speculatively. `stack` None is this environment's vLLM."""
    folder.mkdir(exist_ok=True)
    flags = "--skip-tokenizer-init", "--dtype=float32", *_flags(stack, method, draft_folder), *flags
    server = Server(folder, model_folder, *flags, stack=stack).start()
    try:
        yield server.wait()
    finally:
        server.end()


def is_shared(name):
    """Whether a draft's tensor is in an embedding or a head, which follow the target."""
    return bool(re.search(r"embed_tokens\.|lm_head\.|shared_head\.head\.", name))


def draft_counts(url):
    """How many tokens a vLLM server has drafted, and how many of them it has accepted."""
    with build_opener(ProxyHandler({})).open(f"{url}/metrics", timeout=120) as reply:
        metrics = reply.read().decode()
    pattern = r"^vllm:spec_decode_num_{}_tokens_total\S* (\S+)"
    kinds = ("draft", "accepted")
    return torch.tensor([float(re.search(pattern.format(x), metrics, re.M)[1]) for x in kinds])
