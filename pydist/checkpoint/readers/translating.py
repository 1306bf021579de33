"""Brings a trainer's tensors to the names of the model that they are read for.

A trainer saves its own module's `state_dict()`. That may be another implementation of the model,
as torchtitan's are, or a module that holds the model as a child, as a LightningModule does. Whoever
loads into that same module needs no translation, and gets none.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import TypeAlias

from pydist.checkpoint.readers.torchtitan import TorchtitanTranslation, is_torchtitans
from pydist.checkpoint.readers.trees import ChunkedTensors
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.naming import absent_tensors, recognise
from pydist.core.models.names import unwrapped
from pydist.core.models.spec import ModelSpec, stored_form

Translation: TypeAlias = Callable[[ChunkedTensors], ChunkedTensors]
"""Takes any of a module's tensors, or an optimizer's moments of them, by their saved names."""

_DEEPEST_CHILD = 3
_MOST_CHILDREN = 32
"""How far a saved module is searched for the model: the levels, and the children on each."""


def untranslated(tensors: ChunkedTensors) -> ChunkedTensors:
    """The translation of tensors that have the model's names already."""
    return tensors


def translation_for(model: ModelSpec, saved: ChunkedTensors) -> Translation:
    """The translation that makes the saved module's tensors those of `model`, if one does."""
    if is_torchtitans(saved):
        is_hugging_face = model.config_json and not recognise(model, ["tok_embeddings.weight"])
        return TorchtitanTranslation(model) if is_hugging_face else untranslated
    if _has_all(model, saved):
        return untranslated

    plain_names = [unwrapped(name).split(".") for name in saved]
    for depth in range(1, _DEEPEST_CHILD + 1):
        paths = dict.fromkeys(tuple(name[:depth]) for name in plain_names if len(name) > depth)
        children = [".".join(path) for path in paths if not any(map(str.isdecimal, path))]
        if len(children) > _MOST_CHILDREN:
            break
        holders = [child for child in children if _has_all(model, _names_within(child, saved))]
        if len(holders) > 1:
            raise PydistError(
                f"the saved module holds such a model as each of {abbreviate(holders)}, and pydist "
                "cannot tell which is meant; load it into a module that has those children"
            )
        if holders:
            return partial(_lifted, holders[0], set(_names_within(holders[0], saved)))
    return untranslated


def _has_all(model: ModelSpec, names: Collection[str]) -> bool:
    """Whether some names spell all of a model's tensors, as it is saved or as it is in memory."""
    forms = (model, stored_form(model))
    return any(not absent_tensors(form, recognise(form, names)) for form in forms)


def _name_within(child: str, name: str) -> str | None:
    plain_name = unwrapped(name)
    return plain_name[len(child) + 1 :] if plain_name.startswith(f"{child}.") else None


def _names_within(child: str, names: Iterable[str]) -> list[str]:
    """The names that a module's child has for those of the tensors that are its own."""
    inner_names = (_name_within(child, name) for name in names)
    return [name for name in inner_names if name]


def _lifted(child: str, childs_names: Collection[str], tensors: ChunkedTensors) -> ChunkedTensors:
    """The tensors by the child's names. Its siblings' stay, so that none is lost in silence."""
    lifted = {}
    for name, tensor in tensors.items():
        siblings_name = f"beside_{child}.{name}" if name in childs_names else name
        lifted[_name_within(child, name) or siblings_name] = tensor
    return lifted
