"""Between a transformers model and its config.json, in both directions. No weight is allocated."""

import copy
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pydist.core.errors import PydistError
from pydist.core.models.config import check_sizes, with_real_floats
from pydist.integrations.torch.own_settings import OwnGenerator, own_default_dtype
from pydist.weights.binding.modules import class_of


def config_to_save(module: Any) -> Any:
    """A copy of the config, with the class and dtype that `save_pretrained` would put in it."""
    config = copy.deepcopy(module.config)
    config.architectures = [class_of(module).__name__]
    # Not state_dict(), which under FSDP1 is collective: one rank alone may call this.
    for tensor in module.parameters():
        if tensor.is_floating_point():
            config.dtype = str(tensor.dtype).removeprefix("torch.")
            break
    return config


def saved_config_of(module: Any) -> dict[str, Any]:
    values: dict[str, Any] = json.loads(config_to_save(module).to_json_string())
    return values


def _built_on_meta(kind: Any, config: Any) -> Any:
    """transformers sets torch's default dtype while it builds, which other threads must not see."""
    with torch.device("meta"), OwnGenerator(seed=0):
        with own_default_dtype():
            module = kind._from_config(config)
        # A few old models call `torch.Tensor(size)`, which ignores every mode, and so shows by not
        # being on meta. Only the real default dtype gives such a tensor its own.
        tensors = (value for value in module.state_dict().values() if isinstance(value, Tensor))
        if any(tensor.is_floating_point() and not tensor.is_meta for tensor in tensors):
            return kind._from_config(config)
    return module


def module_for(values: Mapping[str, Any], like: Any = None) -> Any:
    """The model that a config describes, on meta. Its class is that of `like`, if that is given.

    Code that a config points to is never run.
    """
    try:
        import transformers
    except ImportError:
        raise PydistError("install transformers, which knows many more architectures") from None
    check_sizes(values)
    name, classes = str(values.get("model_type")), values.get("architectures") or [""]
    if like is None and name not in transformers.CONFIG_MAPPING:
        raise PydistError(f"transformers {transformers.__version__} does not know {name!r} either")
    try:
        kind: Any = class_of(like) if like is not None else getattr(transformers, classes[0], None)
        config_class = transformers.CONFIG_MAPPING[name] if like is None else type(like.config)
        config = config_class.from_dict(with_real_floats(dict(values)))
        if kind is None:
            causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            kind = (causal if type(config) in causal else transformers.MODEL_MAPPING)[type(config)]
        return _built_on_meta(kind, config)
    except Exception as error:  # A constructor may raise anything.
        raise PydistError(f"transformers cannot build this {name}: {error}") from error
