"""Finds the model that engines serve in a module that holds it beside a head of its own."""

from torch import nn

from pydist.core.models.names import SkipPatterns
from pydist.integrations.torch.shard_views import weight_key
from pydist.weights.binding.entries import Weights, entries_of
from pydist.weights.binding.modules import has_adapters, pretrained_in, unwrapped


def without_heads(weights: Weights | None, skip: SkipPatterns) -> Weights | None:
    """The language model among a module's children, if `skip` names all its other parameters.

    An actor with a value head often holds its model so, and all that model's names then begin with
    the child's. Any other weights are returned as they are.
    """
    if not isinstance(weights, nn.Module) or _is_language_model(weights):
        return weights
    if pretrained_in(weights) is not None or has_adapters(weights):
        return weights
    models = list(filter(_is_language_model, unwrapped(weights).children()))
    if len(models) != 1:
        return weights

    entries = entries_of(weights)
    inner_keys = set(map(weight_key, entries_of(models[0]).values()))
    for name, value in entries.items():
        is_other = isinstance(value, nn.Parameter) and weight_key(value) not in inner_keys
        if is_other and not skip.matches(name):
            return weights
    return models[0]


def _is_language_model(module: nn.Module) -> bool:
    """Whether a module is or wraps a transformers model that has its own output layer."""
    inner = unwrapped(module)
    if has_adapters(inner) and hasattr(type(inner), "get_base_model"):
        inner = inner.get_base_model()  # type: ignore[operator]
    pretrained = pretrained_in(inner)
    return pretrained is not None and pretrained.get_output_embeddings() is not None
