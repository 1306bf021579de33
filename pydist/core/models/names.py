"""Tensor names as wrappers change them, and the patterns by which a user skips some.

torch.compile, activation checkpointing, FSDP1 and DDP each hold the model as a child, and so add a
*component* to the dotted name of every tensor in it. DDP's component, `module`, is the hard one,
because a model may also have a real child of that name.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pydist.core.errors import PydistError

STAGE_COMPONENTS = tuple(f"_pydist_stage_{number}" for number in range(64))
"""What pydist itself adds, when it takes a list of pipeline stages as one module."""
WRAPPER_COMPONENTS = frozenset(
    {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", *STAGE_COMPONENTS}
)
"""The components that only a wrapper adds."""


def unwrapped(name: str) -> str:
    """A name without any component that might be a wrapper's. It is fit only for matching."""
    *path, leaf = name.split(".")
    kept = [part for part in path if part not in WRAPPER_COMPONENTS and part != "module"]
    return ".".join([*kept, leaf])


def _may_have_wrappers(text: str) -> bool:
    """A quick test of many names at once, since most models have no wrapper."""
    return any(sign in text for sign in ("module.", "_orig_mod.", "_pydist_stage_"))


def _without_collisions(renames: dict[str, str]) -> dict[str, str]:
    """`renames`, except that names which would get the same new name keep their old ones."""
    uses = Counter(renames.values())
    return {old: new if uses[new] == 1 else old for old, new in renames.items()}


def plain_names(names: Iterable[str]) -> dict[str, str]:
    """Map each name to its `unwrapped` form. Names that would then collide stay as they are."""
    same = {name: name for name in names}
    if not _may_have_wrappers("\n".join(same)):
        return same
    return _without_collisions({name: unwrapped(name) for name in same})


def path_components(path: str) -> list[str]:
    """The components of a dotted path, other than the WRAPPER_COMPONENTS."""
    return [part for part in path.split(".") if part and part not in WRAPPER_COMPONENTS]


def own_names(names: Collection[str], wrappers: Collection[tuple[str, ...]]) -> dict[str, str]:
    """Map each name to the one that it has without its wrappers, under which it is saved.

    `wrappers` has the `path_components` of each wrapper that adds a `module`. Any other `module` is
    a real child, and stays. Names that would collide stay as they are.
    """

    def own_name(name: str) -> str:
        components = [part for part in name.split(".") if part not in WRAPPER_COMPONENTS]
        kept = [
            part
            for depth, part in enumerate(components[:-1])
            if part != "module" or tuple(components[:depth]) not in wrappers
        ]
        return ".".join(kept + components[-1:])

    return _without_collisions({name: own_name(name) for name in names})


def leading_wrappers(names: Collection[str]) -> set[tuple[str, ...]]:
    """Guess the `wrappers` of `own_names` from the names alone, as for a state dict.

    A `module` counts as a wrapper's if all the names begin with it.
    """
    paths = [path_components(name)[:-1] for name in names]
    depth = 0
    while paths and all(depth < len(path) and path[depth] == "module" for path in paths):
        depth += 1
    return {("module",) * outer_wrappers for outer_wrappers in range(depth)}


def likely_cause(absent: Collection[str], given: Collection[str]) -> str:
    """A sentence to append to an error about absent tensors. It is empty if no cause shows."""
    names = [*absent, *given]
    if any(name.startswith("base_model.model.") or ".base_layer." in name for name in names):
        return (
            ". These are the names of a peft model: load the weights before get_peft_model wraps "
            "it, and use merge_and_unload() for a model with the adapters in its weights"
        )
    if "score.weight" in absent or ("lm_head.weight" in absent and "score.weight" in given):
        return (
            ". One side is a reward model and the other is not: a config says so in its "
            "architectures, as with LlamaForSequenceClassification"
        )
    if "lm_head.weight" in absent:
        return (
            ". If the head is meant to be the embedding, the model has lost that tie, as it does "
            "in to_empty(): call its tie_weights(), or use pydist.nn.materialize_meta"
        )
    return ""


@dataclass(frozen=True, init=False)
class SkipPatterns:
    """The value of a `skip=` argument: shell-style patterns of the tensors to leave out."""

    patterns: tuple[str, ...]

    def __init__(self, given: str | Iterable[str] = ()) -> None:
        is_many = isinstance(given, Iterable) and not isinstance(given, str)
        patterns = tuple(given) if is_many else (given,)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise PydistError(f'skip must be patterns of names, such as "v_head.*", not {given!r}')
        object.__setattr__(self, "patterns", tuple(sorted(patterns)))

    def matches(self, name: str) -> bool:
        """Whether a pattern matches the name, with or without what wrappers have added to it."""
        return any(
            spelling == pattern or fnmatchcase(spelling, pattern)
            for pattern in self.patterns
            for spelling in (name, unwrapped(name))
        )


def is_prediction_layer(name: str) -> bool:
    """Whether a tensor is for multi-token prediction, which does not change what is generated."""
    return "mtp" in name.split(".")
