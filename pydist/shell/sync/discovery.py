"""Reads a layout off a live model."""

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError
from pydist.core.geometry.placement import Cut, placed_window
from pydist.core.geometry.windows import window_shape
from pydist.core.layouts.kinds.live import Entry, live_layout
from pydist.core.layouts.layout import Layout
from pydist.core.models.spec import ModelSpec
from pydist.core.models.wrappers import plain_names
from pydist.shell.group.channel import Channel
from pydist.shell.group.groups import Group
from pydist.tensors.copying.memory import identity
from pydist.tensors.weights.binding import Weights, entries_of, local_tensor
from pydist.tensors.weights.dtensor import cuts_of


def _describe(weights: Weights) -> tuple[tuple[Entry, ...], tuple[int, ...]]:
    """This rank's entries, which equal its peers', and its coordinates, which do not."""
    given = {
        name: value
        for name, value in entries_of(weights).items()
        if isinstance(value, Tensor) and not name.endswith("_extra_state")
    }
    names, entries = plain_names(given), []
    owners: dict[object, str] = {}
    axes: dict[object, tuple[int, int]] = {}
    for key, tensor in given.items():
        name, local, cuts = names[key], local_tensor(tensor), tuple[Cut, ...]()
        if isinstance(tensor, DTensor):
            if (placed := cuts_of(name, tensor)) is None:
                continue
            mesh, (own_cuts, coordinates) = tensor.device_mesh, placed
            expected = window_shape(placed_window(coordinates, own_cuts, tensor.shape))
            if expected != local.shape and (local.numel() or 0 not in expected):
                raise PydistError(
                    f"{name} has the local shape {tuple(local.shape)}, but its placements "
                    f"{tensor.placements} give {expected}; pydist cannot express that"
                )
            # Tensors may lie on different meshes, whose axes are numbered in one series.
            for cut in own_cuts:
                axis, _ = axes.setdefault((mesh, cut.axis), (len(axes), coordinates[cut.axis]))
                cuts += (cut._replace(axis=axis),)
        owner = owners.setdefault(identity(local), name)
        is_parameter, tied_to = isinstance(tensor, nn.Parameter), None if owner == name else owner
        dtype = dtype_name(tensor.dtype)
        entries.append(Entry(name, tuple(tensor.shape), dtype, cuts, is_parameter, tied_to))
    return tuple(entries), tuple(at for _, at in axes.values())


def layout_of(
    weights: Weights | None, *, model: ModelSpec | None = None, group: Group | None = None
) -> Layout:
    """The layout of live weights, read off their DTensor placements. Collective.

    Args:
        weights: A module or a mapping of tensors, or None on a rank that holds nothing.
            Plain tensors count as replicated.
        model: Gives the tensors its logical names, as the engine layouts need.
        group: By default the default process group.

    Raises:
        PydistError: A placement cannot be expressed, or the tensors do not fit `model`.
        RankError: Another rank failed.

    Example:
        >>> pydist.layout_of(torch.nn.Linear(3, 2)).shapes(0)
        {'weight': (2, 3), 'bias': (2,)}
    """
    channel = Channel(group)
    with channel.together("layout_of") as ballot:
        entries, coordinates = ((), ()) if weights is None else _describe(weights)
        if entries:
            ballot.vote("entries", entries)
    if not (tables := list(ballot.tally("entries"))):
        raise PydistError("no rank has any tensor")
    seats = channel.gather("layout_of", (tables.index(entries), coordinates) if entries else None)
    return live_layout({rank: seat for rank, seat in enumerate(seats) if seat}, tables, model)
