"""transformers' `MtpModel`, which holds a model's prediction layers apart from the model.

transformers loads one from the model's checkpoint, and cannot save it. As a child of its model, its
tensors here get the names and the form that they have in that checkpoint, which engines know.
"""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import nn

from pydist.core.errors import PydistError
from pydist.core.models.converted import StoredPart
from pydist.weights.binding.modules import is_a

Sources: TypeAlias = dict[str, tuple[StoredPart, ...]]

_CHILD = "mtp"
_IN_A_LAYER = re.compile(r"layers\.(\d+)\.(\w+)\.(.+)")
"""Its groups are a prediction layer's index, one of that layer's children, and the rest."""
_NUMBERED_ON = {
    "mtp_block": "model.layers.{number}",
    "enorm": "model.layers.{number}.enorm",
    "hnorm": "model.layers.{number}.hnorm",
    "eh_proj": "model.layers.{number}.eh_proj",
    "post_norm": "model.layers.{number}.shared_head.norm",
}
"""Where DeepSeek's and GLM's checkpoints have each child of a prediction layer."""
_UNDER_MTP = {
    "mtp_block": "mtp.layers.{index}",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "post_norm": "mtp.norm",
    "e_proj": "mtp.fc_embedding",
    "h_proj": "mtp.fc_hidden",
    "hyper_connection_mixer": "mtp.hyper_connection_mixer",
}
"""The same for Qwen's."""
_PLACES = {
    "deepseek_v3": _NUMBERED_ON,
    "glm4_moe": _NUMBERED_ON,
    "mellum": _UNDER_MTP,
    "qwen4_moe": _UNDER_MTP,
}
"""By the model's type."""


def is_mtp_model(module: object) -> bool:
    return is_a(module, ["MtpModel"])


def with_mtp_model(weights: Any, mtp_model: Any) -> nn.Module:
    """A model that has the same live tensors, and `mtp_model` as a child. Neither is changed."""
    holders = weights.named_modules() if isinstance(weights, nn.Module) else ()
    paths = (path for path, module in holders if is_a(module, ["PreTrainedModel"]))
    path = next(paths, None)
    if path is None:
        raise PydistError("an MtpModel needs its transformers model as the weights")

    def copied(module: nn.Module, steps: list[str]) -> nn.Module:
        twin: nn.Module = object.__new__(type(module))
        vars(twin).update(vars(module))
        twin._modules = dict(module._modules)
        if steps:
            twin._modules[steps[0]] = copied(module.get_submodule(steps[0]), steps[1:])
        else:
            twin._modules[_CHILD] = mtp_model
        return twin

    return copied(weights, path.split(".") if path else [])


def detach_mtp_models(skeleton: nn.Module) -> dict[str, Any]:
    """Take the `MtpModel`s out of a model's skeleton. Returns them by their paths."""
    found = {path: module for path, module in skeleton.named_modules() if is_mtp_model(module)}
    found.pop("", None)
    for path in found:
        parent, _, name = path.rpartition(".")
        del skeleton.get_submodule(parent)._modules[name]
    return found


def prediction_sources(model: Any, mtp_models: Mapping[str, Any], sources: Sources) -> Sources:
    """The stored tensors of which the live ones of some `MtpModel`s are made.

    Args:
        model: The skeleton from which they were detached.
        mtp_models: By their paths in it.
        sources: Those of the model's own live tensors that are not stored as they are.
    """
    found: Sources = {}
    if not mtp_models:
        return found
    own_names = {id(tensor): name for name, tensor in model.state_dict(keep_vars=True).items()}
    for path, mtp_model in mtp_models.items():
        for name, tensor in mtp_model.state_dict(keep_vars=True).items():
            shape = tuple(tensor.shape)
            if shared := own_names.get(id(tensor)):
                parts = sources.get(shared, (StoredPart.whole(shared, shape),))
            else:
                parts = _parts_of(model, name, shape, sources)
            found[f"{path}.{name}"] = parts
    return found


def _parts_of(
    model: Any, name: str, shape: tuple[int, ...], sources: Sources
) -> tuple[StoredPart, ...]:
    """The stored tensors of one live tensor of a prediction layer."""
    layers = model.config.get_text_config().num_hidden_layers
    places = _PLACES.get(model.config.model_type, {})
    match = _IN_A_LAYER.fullmatch(name)
    if match is None or match[2] not in places:
        raise PydistError(
            f"pydist does not know where a checkpoint of {model.config.model_type} has an "
            f"MtpModel's {name}; give the tensors as a mapping, under their names there"
        )
    index, child, rest = match.groups()
    place = places[child].format(index=index, number=layers + int(index))

    # The block is of the last layer's class, and is stored as that is, as with its experts apart.
    last_layer = f"model.layers.{layers - 1}"
    twin_parts = sources.get(f"{last_layer}.{rest}") if child == "mtp_block" else None
    if twin_parts is None:
        return (StoredPart.whole(f"{place}.{rest}", shape),)
    return tuple(
        part._replace(name=part.name and part.name.replace(last_layer, place, 1))
        for part in twin_parts
    )
