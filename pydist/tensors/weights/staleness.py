"""Notices tensors in a mapping that have stopped being their module's weights."""

import sys
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor
from torch.nn import Parameter

from pydist.core.errors import some
from pydist.tensors.buffers.params import left_behind, place_of
from pydist.tensors.warning import warn


def _gathered_by_fsdp2() -> Iterator[tuple[int, int]]:
    """The storage of each whole copy that FSDP2 keeps from a forward pass, and its shard's."""
    states = getattr(
        sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {}
    )
    for reference in list(states.values()):
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None) or [
            getattr(state, "_fsdp_param_group", None)
        ]
        for parameter in (p for group in groups for p in getattr(group, "fsdp_params", ())):
            whole = getattr(parameter, "_unsharded_param", None)
            if type(whole) is Parameter and whole.untyped_storage().nbytes():
                yield place_of(whole)[0], place_of(parameter.sharded_param._local_tensor)[0]


def warn_if_stale(tensors: Callable[[], Mapping[str, Tensor]], side: str) -> None:
    copies, views = dict(_gathered_by_fsdp2()), left_behind()
    if not copies and not views:
        return
    places = {name: place_of(tensor) for name, tensor in tensors().items() if tensor.numel()}
    for stale, why in (
        ([n for n in places if places[n][0] in copies], "a copy that FSDP2 gathered for one step"),
        ([n for n in places if places[n] in views], "a view that its parameter has since left"),
    ):
        if stale:
            warn(f"the {side}'s {some(stale)} is {why}, so its values may be old; pass the module")
    shards = set(copies.values()) if side == "destination" else ()
    if hidden := [name for name in places if places[name][0] in shards]:
        warn(
            f"FSDP2 has gathered the destination's {some(hidden)}, so its next forward pass will "
            "use the old values; pass the module"
        )
