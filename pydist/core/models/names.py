"""Tensor names as they really are, with the components that wrappers add."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pydist.core.errors import PydistError

HIDDEN = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
"""Components that only a wrapper adds. `module` may also be the name of a real child."""


def unwrapped(name: str) -> str:
    """For matching only: every component that might be a wrapper's is dropped."""
    *path, leaf = name.split(".")
    return ".".join([*(step for step in path if step not in HIDDEN and step != "module"), leaf])


def _unless_alike(names: dict[str, str]) -> dict[str, str]:
    alike: dict[str, list[str]] = {}
    for name, plain in names.items():
        alike.setdefault(plain, []).append(name)
    return {name: plain if len(alike[plain]) == 1 else name for name, plain in names.items()}


def plain_names(names: Iterable[str]) -> dict[str, str]:
    """Map each name to itself unwrapped. Names that would then collide stay as they are."""
    return _unless_alike({name: unwrapped(name) for name in names})


def visible(path: str) -> list[str]:
    return [step for step in path.split(".") if step and step not in HIDDEN]


def own_names(names: Collection[str], wrappers: Collection[tuple[str, ...]]) -> dict[str, str]:
    """The names to save under. `wrappers` has the path of each wrapper that adds a `module`."""

    def own(name: str) -> str:
        steps = [step for step in name.split(".") if step not in HIDDEN]
        added = [s == "module" and tuple(steps[:at]) in wrappers for at, s in enumerate(steps[:-1])]
        return ".".join(step for step, drop in zip(steps, [*added, False], strict=True) if not drop)

    return _unless_alike({name: own(name) for name in names})


def leading_wrappers(names: Collection[str]) -> set[tuple[str, ...]]:
    """Where only names are known, `module` is a wrapper's if all of them begin with it."""
    paths, found = [visible(name)[:-1] for name in names], set[tuple[str, ...]]()
    while paths and all(path[len(found) :][:1] == ["module"] for path in paths):
        found.add(("module",) * len(found))
    return found


def likely_cause(absent: Collection[str], given: Collection[str]) -> str:
    """The end of a message that says what is absent, where the names show why."""
    names = [*absent, *given]
    if any(n.startswith("base_model.model.") or ".base_layer." in n for n in names):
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
class Skip:
    """The value of a `skip=` argument: shell-style patterns of tensors' names."""

    patterns: tuple[str, ...]

    def __init__(self, given: str | Iterable[str] = ()) -> None:
        is_many = isinstance(given, Iterable) and not isinstance(given, str)
        patterns = tuple(given) if is_many else (given,)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise PydistError(f'skip must be patterns of names, such as "v_head.*", not {given!r}')
        object.__setattr__(self, "patterns", tuple(sorted(patterns)))

    def matches(self, name: str) -> bool:
        """A name counts with or without what wrappers such as DDP have put into it."""
        return any(
            spelling == pattern or fnmatchcase(spelling, pattern)
            for pattern in self.patterns
            for spelling in (name, unwrapped(name))
        )


def is_prediction_layer(name: str) -> bool:
    """Layers for multi-token prediction do not change what a model generates."""
    return "mtp" in name.split(".")
