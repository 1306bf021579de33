"""Tied names: an alias shares its target's storage."""

from collections.abc import Mapping

from pydist.core.errors import PydistError


def resolve_ties(tied: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """Map each alias to the end of its chain, which must be a tensor of the same shape."""
    resolved: dict[str, str] = {}
    for alias, target in tied.items():
        seen = {alias}
        while target in tied and target not in resolved:
            if target in seen:
                raise PydistError(f"the ties of {alias} form a cycle; one name must own the tensor")
            seen.add(target)
            target = tied[target]
        target = resolved.get(target, target)
        if target not in shapes:
            raise PydistError(f"{alias} is tied to {target}, which is not among the tensors")
        if shapes.get(alias, shapes[target]) != shapes[target]:
            raise PydistError(
                f"{alias} has shape {shapes[alias]} and cannot be tied to {target}, "
                f"which has shape {shapes[target]}"
            )
        resolved |= dict.fromkeys(seen, target)
    return {alias: resolved[alias] for alias in tied}
