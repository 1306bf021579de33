"""Prediction layers into vLLM's classes for drafts, against vLLM's own start, at tp=2.

python -m tests.architectures.drafts [CLASS ...]
"""

import sys
from functools import partial

import torch
import transformers
from transformers.modeling_layers import MtpModel

from tests.architectures.forked_engine import check_update
from tests.architectures.nvidia import class_on_a_card
from tests.architectures.sweep import by_the_library, sweep
from tests.architectures.todays_models import older, save, write_published

TARGETS = (
    "DeepseekV3ForCausalLM",
    "Glm4MoeForCausalLM",
    "Glm4MoeLiteForCausalLM",
    "GlmMoeDsaForCausalLM",
    "Qwen3NextForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
)
_WITH_MTP_MODEL = ("DeepseekV3ForCausalLM", "Glm4MoeForCausalLM")
_HIDDEN = 128


def _prediction_layer(name, tensors):
    """One like the model's last layer, under the names that its family's checkpoints have."""
    last = next(key for key in tensors if key.endswith("layers.3.input_layernorm.weight"))
    last = last.removesuffix("input_layernorm.weight")
    if name.startswith("Qwen"):
        block, projection = "mtp.layers.0.", "mtp.fc"
        norms = ["mtp.norm", "mtp.pre_fc_norm_hidden", "mtp.pre_fc_norm_embedding"]
    else:
        block = "model.layers.4."
        projection = f"{block}eh_proj"
        norms = [block + norm for norm in ("enorm", "hnorm", "shared_head.norm")]
    shapes = {key.replace(last, block): x.shape for key, x in tensors.items() if last in key}
    shapes |= {f"{norm}.weight": (_HIDDEN,) for norm in norms}
    shapes[f"{projection}.weight"] = (_HIDDEN, 2 * _HIDDEN)
    return {key: torch.randn(shape).bfloat16() for key, shape in shapes.items()}


def _from_transformers(name, folder):
    model = getattr(transformers, name).from_pretrained(folder)
    # transformers knows where only the published sizes have their prediction layers.
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.4.*"]
    model.mtp = MtpModel.from_pretrained(model)
    return model


def check(name, folder):
    """Returns the draft's class."""
    torch.set_num_threads(1)
    old, new = folder / "old", folder / "new"
    config, tensors = by_the_library(write_published, name, new)
    tensors |= _prediction_layer(name, tensors)
    counts = {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
    (config.get("text_config") or config).update(counts)
    save(new, config, tensors)
    save(old, config, older(tensors))
    by_the_library(class_on_a_card, name)

    update = partial(check_update, old, new, has_draft=True)
    update(tensors.copy, by_layers=True)
    if name in _WITH_MTP_MODEL:
        update(partial(_from_transformers, name, new))
    _, draft_class = update(tensors.copy, expert_parallel="experts" in "".join(tensors))
    return draft_class


if __name__ == "__main__":
    sys.exit(sweep(check, TARGETS))
