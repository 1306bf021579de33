"""`SteppedParam`: one parameter of an optimizer, and where its state lies on this rank.

A parameter's state is its *moments*, which are tensors cut like it, and its *scalars*, such as its
step. ZeRO and FSDP1 give the optimizer a *pool* to step: one flat tensor with this rank's part of
many parameters. Each of those then has a range of the pool's moments, and shares its scalars.
"""

import copy
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from pydist.checkpoint.formats.training_state import MASTERS
from pydist.core.errors import PydistError
from pydist.integrations.torch.dtensor import local_tensor
from pydist.shell.packing import pack_text

ShardViews: TypeAlias = Mapping[int, Sequence[Tensor]]
"""The shard views in a state's modules, by the id of the trainer's own tensor that has them."""

_KEY_SEPARATOR = "::"
"""Joins the keys that lead to a moment in a nested state."""
_OWN_MASTER = "master_param"
"""Megatron's offloaded optimizer lists the tensor that it steps in that tensor's own state."""
_ALGORITHM_NAMES = {"AdamW": "Adam", "DeepSpeedCPUAdam": "Adam"}


def is_built_into_torch(optimizer: object) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def counts_steps_by_group(optimizer: object) -> bool:
    """Whether an optimizer has one step count for each group, and not one for each parameter.

    That is so of the FusedAdam of Transformer Engine and of apex.
    """
    for base in type(optimizer).__mro__:
        is_fused_adam = base.__name__ == "FusedAdam"
        if is_fused_adam and base.__module__.startswith(("apex.", "transformer_engine.")):
            return True
    return False


def step_tensor(step: float) -> Tensor:
    """A step count in the form in which torch's Adam keeps it for a parameter."""
    return torch.tensor(float(step), device="cpu")


def holds_tensors(value: object) -> bool:
    """Whether a value is or holds a tensor or an array. One that has no dims does not count."""
    if isinstance(value, Mapping):
        return any(map(holds_tensors, value.values()))
    if isinstance(value, list | tuple | deque):
        return any(map(holds_tensors, value))
    return bool(getattr(value, "ndim", 0))


def _is_small_and_plain(value: object) -> bool:
    """Whether the listing can hold a value: it has no objects, and no more than a few numbers."""
    if type(value) is Tensor and not value.ndim:
        return True
    try:
        pack_text(value, "a value")
    except PydistError:
        return False
    return True


def _flatten_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter's state, with the moments of any inner dicts brought to the top."""
    flat = {}
    for key, value in state.items():
        has_names = isinstance(value, dict) and all(isinstance(name, str) for name in value)
        if has_names and holds_tensors(value):
            for inner_key, item in _flatten_state(value).items():
                flat[f"{key}{_KEY_SEPARATOR}{inner_key}"] = item
        else:
            flat[key] = value
    return flat


def nest_state(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `_flatten_state`."""
    state: dict[str, Any] = {}
    for path, value in flat.items():
        *outer_keys, key = path.split(_KEY_SEPARATOR)
        level = state
        for outer_key in outer_keys:
            level = level.setdefault(outer_key, {})
        level[key] = value
    return state


def _placement_of(tensor: Tensor) -> object:
    return (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None


def _is_cut_like(value: object, stepped: Tensor) -> bool:
    """Whether a value has one plain element for each of this rank's elements of `stepped`."""
    if not isinstance(value, Tensor) or value.shape != stepped.shape:
        return False
    if _placement_of(value) != _placement_of(stepped):
        return False
    local = local_tensor(value)
    is_plain = type(local).__torch_dispatch__ is Tensor.__torch_dispatch__
    return bool(is_plain and local.layout == torch.strided)


class PoolRange(NamedTuple):
    """Where a parameter's part lies in a pool."""

    offset: int
    restored: dict[str, Tensor]
    """The pool's whole moments that a load is filling, by key. Its parameters share this dict."""


class SplitState(NamedTuple):
    """One parameter's state, sorted by how it can be stored."""

    moments: dict[str, Tensor]
    scalars: dict[str, Any]
    uncut: list[str]
    """The keys of whatever is neither, and so means something only in this layout."""


class SteppedParam(NamedTuple):
    """One parameter of an optimizer, and this rank's part of its state."""

    parameter: Tensor
    """The tensor that the module holds, or the shard view that stands for that."""
    stepped: Tensor
    """What the optimizer steps: the parameter, a flat range of it, or a float32 copy of either."""
    flat_offset: int | None
    """Where `stepped` begins in the flat parameter, if replicas divide the state among them."""
    group: dict[str, Any]
    owner: Any
    """The torch optimizer that steps it."""
    is_stepped_here: bool = True
    """False if other ranks have all of its state. It still tells what its group was."""
    listed_as: Tensor | None = None
    """The tensor that `owner` knows, if `stepped` is only a view of that."""
    pool: PoolRange | None = None
    """Set if `listed_as` is a pool."""
    is_copy: bool = False
    """Whether `stepped` is a copy on another device, whatever its dtype."""
    inner_group: dict[str, Any] | None = None
    """The group of `owner`, if that takes its settings from `group` at each step."""
    part: Any = None
    """The part of the entry that has it, as `wrappers` finds those."""

    @property
    def key(self) -> Tensor:
        """The tensor under which `owner` keeps its state."""
        return self.stepped if self.listed_as is None else self.listed_as

    @property
    def has_master(self) -> bool:
        """Whether the optimizer steps a float32 copy, and not the parameter itself."""
        return self.is_copy or self.stepped.dtype != self.parameter.dtype

    @property
    def state(self) -> Mapping[str, Any]:
        """Its live state, or its pool's. That is empty before the first step."""
        state: Mapping[str, Any] = self.owner.state.get(self.key, {})
        if state.get(_OWN_MASTER) is self.key:
            return {key: value for key, value in state.items() if key != _OWN_MASTER}
        return state

    @property
    def algorithm(self) -> str:
        """The algorithm that steps it. Optimizers with the same one can take each other's state."""
        name = type(self.owner).__name__.removeprefix("Fused")
        return _ALGORITHM_NAMES.get(name, name)

    @property
    def _like_a_moment(self) -> Tensor:
        """A tensor that is shaped and placed as the moments in `state` are."""
        return self.stepped if self.pool is None else self.key

    def own_part(self, moment: Tensor) -> Tensor:
        """This parameter's part of a moment in `state`."""
        if self.pool is None:
            return moment
        return moment.narrow(0, self.pool.offset, self.stepped.numel()).view(self.stepped.shape)

    def split_state(self, state: Mapping[str, Any]) -> SplitState:
        """Sort its exported `state`. A master counts as a moment."""
        split = SplitState({MASTERS: self.stepped} if self.has_master else {}, {}, [])
        counting_group = self.inner_group or self.group
        if counts_steps_by_group(self.owner) and "step" in counting_group:
            split.scalars["step"] = step_tensor(counting_group["step"])
        for key, value in _flatten_state(state).items():
            if isinstance(key, str) and key != "step" and _is_cut_like(value, self._like_a_moment):
                split.moments[key] = self.own_part(value)
                continue
            scalar = local_tensor(value)
            if isinstance(key, str) and not holds_tensors(value) and _is_small_and_plain(scalar):
                split.scalars[key] = scalar
            else:
                split.uncut.append(str(key).rpartition(_KEY_SEPARATOR)[2])
        return split

    def moment_destination(self, key: str, saved_dtype: torch.dtype, *, in_place: bool) -> Tensor:
        """The tensor into which a saved moment is read.

        For a write in place, that is the live moment itself, or a new one with the dtype that a
        step would give it. `load_state_dict` gets a new one, with the dtype that was saved.
        """
        if self.pool is None:
            return self._whole_destination(key, saved_dtype, in_place)
        if key not in self.pool.restored:
            self.pool.restored[key] = self._whole_destination(key, saved_dtype, in_place)
        return self.own_part(self.pool.restored[key])

    def _whole_destination(self, key: str, dtype: torch.dtype, in_place: bool) -> Tensor:
        like = self._like_a_moment
        if in_place:
            live: Any = self.state.get(key)
            if _is_cut_like(live, like):
                moment: Tensor = live
                return moment
            if is_built_into_torch(self.owner) and dtype.is_floating_point:
                dtype = like.dtype
        # Nothing is read into a pool's padding. And torchao wraps what `empty_like` makes of a
        # wrapped weight, but not the zeros with which an optimizer begins.
        is_plain = self.pool is None and local_tensor(like) is getattr(like, "_local_tensor", like)
        allocate = torch.empty_like if is_plain else torch.zeros_like
        return allocate(like, dtype=dtype, requires_grad=False)

    def set_state(self, moments: Mapping[str, Any], scalars: Mapping[str, Any]) -> None:
        """Replace its state. Scalars go to the devices that torch's `load_state_dict` chooses."""
        state: dict[str, Any] = dict(moments)
        counts_on_host = not (self.group.get("fused") or self.group.get("capturable"))
        for key, value in scalars.items():
            if key == "step" and self.inner_group and counts_steps_by_group(self.owner):
                self.inner_group["step"] = int(value)
            elif key == "step" and type(self.owner).__module__.startswith("deepspeed."):
                state[key] = int(value)  # DeepSpeed's kernels take no tensor for it.
            elif isinstance(value, Tensor) or (key == "step" and is_built_into_torch(self.owner)):
                value = value if isinstance(value, Tensor) else step_tensor(value)
                device = "cpu" if key == "step" and counts_on_host else self.stepped.device
                state[key] = value.to(device, copy=True)
            else:
                state[key] = copy.deepcopy(value)

        self.owner.state.pop(self.key, None)
        if state:
            self.owner.state[self.key] = nest_state(state)


class RestoredParam(NamedTuple):
    """The state that one parameter, or one pool, is to have."""

    param: SteppedParam
    moments: Mapping[str, Any]
    scalars: Mapping[str, Any]


def join_pools(
    optimizer_name: str, params: Sequence[RestoredParam]
) -> tuple[list[RestoredParam], list[Tensor]]:
    """The same states, with one for each pool in place of those of its parameters.

    Also returns the parts of the pools' moments for which nothing was saved, to be zeroed. A
    parameter that had no gradient would have had just those zeros in a pool.
    """
    joined: dict[int, RestoredParam] = {}
    blanks = []
    for param, moments, scalars in params:
        if param.pool is None:
            joined[id(param.key)] = RestoredParam(param, moments, scalars)
            continue
        pool_moments = param.pool.restored
        blanks += [param.own_part(pool_moments[key]) for key in pool_moments if key not in moments]

        known = joined.get(id(param.key))
        if known is None or not known.scalars:
            joined[id(param.key)] = RestoredParam(param, pool_moments, scalars)
        elif scalars and _text_of(scalars) != _text_of(known.scalars):
            raise PydistError(
                f"{optimizer_name} steps parameters as one flat tensor that were saved with "
                f"{dict(known.scalars)} and with {dict(scalars)}; resume them with FSDP2, or with "
                "FSDP1's use_orig_params=True"
            )
    return list(joined.values()), blanks


def _text_of(scalars: Mapping[str, Any]) -> str:
    return pack_text(dict(scalars), "a parameter's scalars")
