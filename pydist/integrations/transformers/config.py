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
from pydist.integrations.transformers.compat import FROM_CONFIG, TRANSFORMERS
from pydist.weights.binding.modules import class_of


def config_to_save(module: Any) -> Any:
    """A copy of a model's config, with the class and dtype that `save_pretrained` would add."""
    config = copy.deepcopy(module.config)
    config.architectures = [class_of(module).__name__]
    # Not state_dict(), which under FSDP1 is collective: one rank alone may call this.
    for tensor in module.parameters():
        if tensor.is_floating_point():
            config.dtype = str(tensor.dtype).removeprefix("torch.")
            break
    return config


def saved_config_of(module: Any) -> dict[str, Any]:
    """The contents of the config.json that `save_pretrained` would write for a model."""
    values: dict[str, Any] = json.loads(config_to_save(module).to_json_string())
    return values


def module_for(values: Mapping[str, Any], like: Any = None) -> Any:
    """The model that a config describes, on the meta device.

    Code that the config points to is never run.

    Args:
        values: The contents of a config.json.
        like: A model whose classes to use. By default they are those that the config names.
    """
    try:
        import transformers
    except ImportError:
        raise PydistError("install transformers, which knows many more architectures") from None
    check_sizes(values)
    model_type = str(values.get("model_type"))
    if like is None and model_type not in transformers.CONFIG_MAPPING:
        raise PydistError(
            f"transformers {transformers.__version__} does not know {model_type!r} either"
        )

    try:
        if like is None:
            architectures = values.get("architectures") or [""]
            model_class = getattr(transformers, architectures[0], None)
            config_class = transformers.CONFIG_MAPPING[model_type]
        else:
            model_class = class_of(like)
            config_class = type(like.config)
        config = config_class.from_dict(with_real_floats(dict(values)))
        return _built_on_meta(model_class or _default_class(config), config)
    except Exception as error:  # A constructor may raise anything.
        raise PydistError(f"transformers cannot build this {model_type}: {error}") from error


def _default_class(config: Any) -> Any:
    """The class for a config that names none: its causal language model, or else its base model."""
    import transformers

    config_class = type(config)
    if config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    return transformers.MODEL_MAPPING[config_class]


def _built_on_meta(model_class: Any, config: Any) -> Any:
    """Build a model. transformers sets torch's default dtype, which other threads must not see."""
    TRANSFORMERS.require(FROM_CONFIG)
    with torch.device("meta"), OwnGenerator(seed=0):
        with own_default_dtype():
            module = model_class._from_config(config)
        # A few old models call `torch.Tensor(size)`, which ignores every mode, and so shows by not
        # being on meta. Only the real default dtype gives such a tensor its own.
        tensors = (value for value in module.state_dict().values() if isinstance(value, Tensor))
        if any(tensor.is_floating_point() and not tensor.is_meta for tensor in tensors):
            return model_class._from_config(config)
    return module
