"""Reads the training state in a DCP, verl or Megatron checkpoint as a `SavedState`.

These files hold one nested mapping, the *tree*, and do not say what kind of thing each node was.
`readers.trees` finds an entry by the end of its path. No saved entry is given to two names, and no
optimizer to another module than its own.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from pydist.checkpoint.formats.param_groups import SavedParam
from pydist.checkpoint.formats.pickles import PickledObject
from pydist.checkpoint.formats.training_state import MASTERS, MODEL, EntryKind
from pydist.checkpoint.readers.archives import parsing
from pydist.checkpoint.readers.base import CheckpointReader
from pydist.checkpoint.readers.chunked_reader import ChunkedReader
from pydist.checkpoint.readers.chunks import ChunkedTensor
from pydist.checkpoint.readers.megatron import MOMENT, MegatronReader, unstacked
from pydist.checkpoint.readers.trees import (
    EXTRA_STATE,
    LazyValue,
    StateTree,
    TreePath,
    dotted,
    find,
    fitting,
    is_optimizer,
    module_in,
    modules_of,
    nodes_of,
    tensors_in,
)
from pydist.checkpoint.state.entries.optimizers import group_settings, step_tensor
from pydist.checkpoint.state.saved import (
    ParamOrder,
    SavedOptimizer,
    SavedState,
    SavedValue,
    state_in,
)
from pydist.core.errors import PydistError, abbreviate

_SCHEDULER_NAMES = ("scheduler", "lr_scheduler", "opt_param_scheduler")
_VERL_GENERATORS = frozenset(["rng.cpu", "rng.cuda", "rng.numpy", "rng.random"])
_TRANSIENT_FLAGS = ("_is_initial", "_get_lr_called_within_step")
"""torch's schedulers set these only within a step, and older versions do not save them."""


def _resolved(node: Any) -> Any:
    """A node's value, which is read now if that was put off."""
    return node.read() if isinstance(node, LazyValue) else node


def _step_scalars(step: float | None) -> dict[str, Tensor]:
    """The scalars of a parameter whose step count the files keep somewhere else."""
    return {} if step is None else {"step": step_tensor(step)}


def _is_dropped_by_dcp(value: object) -> bool:
    """Whether DCP saves nothing of a value, as of the `[{}, {}]` in a `LambdaLR` of partials."""
    if isinstance(value, Mapping):
        return all(map(_is_dropped_by_dcp, value.values()))
    return isinstance(value, list) and bool(value) and all(map(_is_dropped_by_dcp, value))


def _unflatten(saved: Any, live: Any) -> Any:
    """A value that DCP has saved, in the form of the `live` value that it is to replace.

    DCP makes text of a mapping's keys, and leaves out every mapping that is empty.
    """
    if isinstance(live, list) and isinstance(saved, list | dict):
        return _unflatten_list(saved, live)
    if isinstance(live, dict) and isinstance(saved, dict):
        return _unflatten_dict(saved, live)
    return saved


def _unflatten_list(saved: list[Any] | dict[Any, Any], live: list[Any]) -> Any:
    # A list with gaps was read as a mapping from its indices.
    saved_items = dict(enumerate(saved)) if isinstance(saved, list) else dict(saved)
    if not all(isinstance(index, int) for index in saved_items):
        return saved

    live_items = dict(enumerate(live))
    for index, item in live_items.items():
        if index not in saved_items and _is_dropped_by_dcp(item):
            saved_items[index] = item
    length = max(saved_items, default=-1) + 1
    return [
        _unflatten(saved_items.get(index, {}), live_items.get(index)) for index in range(length)
    ]


def _unflatten_dict(saved: dict[Any, Any], live: dict[Any, Any]) -> dict[Any, Any]:
    if not live and saved and all(str(name).isdecimal() for name in saved):
        raise PydistError(
            f"DCP has saved the keys {abbreviate(saved)} as text, and the mapping that is to take "
            "them is empty, so nothing says whether they were numbers; put one key in it first"
        )
    live_keys_by_text = {str(key): key for key in live}
    has_number_keys = any(isinstance(key, int) for key in live)

    restored = _empty_like(live)
    for key, item in live.items():
        if _is_dropped_by_dcp(item):
            restored[key] = item
    for name, item in saved.items():
        if name in live_keys_by_text:
            key = live_keys_by_text[name]
        elif has_number_keys and re.fullmatch(r"-?\d+", str(name)):
            key = int(name)
        else:
            key = name
        restored[key] = _unflatten(item, live.get(key))
    return restored


def _empty_like(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """An empty mapping of the same type, such as a `Counter`, and with any `default_factory`."""
    empty = mapping.copy()
    empty.clear()
    return empty


def _is_wrapper(node: object) -> bool:
    """Whether a node only groups entries, which shows in a module or an optimizer under it."""
    if not isinstance(node, dict) or is_optimizer(node):
        return False
    children = [child for key, child in node.items() if not str(key).endswith(EXTRA_STATE)]
    return any(is_optimizer(child) or tensors_in(child) or _is_wrapper(child) for child in children)


def _entries_in(tree: StateTree, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    """A tree's outermost nodes that are not wrappers, each with its path."""
    for key, node in tree.items():
        if _is_wrapper(node):
            yield from _entries_in(node, (*path, key))
        else:
            yield (*path, key), node


def _is_within(keys: TreePath, scope: TreePath) -> bool:
    return keys[: len(scope)] == scope


class ForeignState(SavedState):
    """The state in a checkpoint of DCP's or verl's."""

    def __init__(self, reader: ChunkedReader) -> None:
        self.path = reader.path
        self.size = reader.size
        self._reader = reader
        self._tree = reader.tree(0)
        self._nodes: dict[TreePath, Any] = {(): self._tree, **dict(nodes_of(self._tree))}
        # By path, the name of the live entry that each saved entry has been given to.
        self._taken_by: dict[TreePath, str] = {}

    def _take(self, keys: TreePath, name: str) -> None:
        """Give a saved entry to a live one, unless another has it."""
        taker = self._taken_by.setdefault(keys, name)
        if taker != name:
            raise PydistError(
                f"{taker!r} and {name!r} would both get {dotted(keys)!r} of {self.path}; call each "
                "entry of the state by the path that it was saved under, or leave it out"
            )

    def _read_plain(self, node: Any, name: str) -> Any:
        """Read a node and all under it as a plain value, with whole tensors."""
        node = _resolved(node)
        if isinstance(node, ChunkedTensor):
            return self._reader.maps.whole(node, name)
        if isinstance(node, PickledObject | type):
            raise PydistError(f"{name} in {self.path} has an object that is no plain value")
        if isinstance(node, dict):
            items = {key: self._read_plain(child, f"{name}.{key}") for key, child in node.items()}
            mapping = _empty_like(node)
            dict.update(mapping, items)  # A Counter's own `update` would add.
            return mapping
        if isinstance(node, list | tuple):
            return type(node)(self._read_plain(item, name) for item in node)
        return node

    def module(self, name: str, *, has_adapters: bool) -> CheckpointReader:
        keys, tensors = module_in(self._tree, name, self.path)
        self._take(keys, name)
        return self._reader.having(tensors)

    def extras(self, name: str) -> SavedValue:
        keys, _ = module_in(self._tree, name, self.path)
        extras = {
            key: self._read_plain(node, key)
            for key, node in self._nodes[keys].items()
            if str(key).endswith(EXTRA_STATE)
        }
        return SavedValue(lambda rank: extras)

    def optimizer(self, name: str, order: ParamOrder) -> SavedOptimizer:
        node = self._take_optimizer(name, order)
        groups = self._read_plain(node["param_groups"], name)
        saved_state = _resolved(node.get("state", {}))
        moments: dict[str, StateTree] = {}
        params = {}
        with parsing(self.path):
            states = {str(key): state for key, state in saved_state.items()}
            names = self._param_names(groups, states, order)
            for position, group in enumerate(groups):
                settings = group_settings(group, position)
                # FusedAdam counts in the group what the other Adams count for each parameter.
                group_step = group.get("step") if "bias_correction" in group else None
                for param_key in map(str, group["params"]):
                    param_name = names[param_key]
                    scalars: dict[str, Any] = _step_scalars(group_step)
                    for key, value in states.get(param_key, {}).items():
                        if isinstance(value, ChunkedTensor) and value.shape and key != "step":
                            moments.setdefault(key, {})[param_name] = value
                        else:
                            scalars[key] = self._read_plain(value, param_name)
                    params[param_name] = SavedParam([settings], scalars)
        readers = {key: self._reader.having(tensors) for key, tensors in moments.items()}
        return SavedOptimizer((), {order.module: readers}, {order.module: params})

    def _take_optimizer(self, name: str, order: ParamOrder) -> StateTree:
        """Find the node of an optimizer, and check that it belongs to the live one's module."""
        optimizers = [keys for keys, node in self._nodes.items() if keys and is_optimizer(node)]
        modules = modules_of(self._tree)
        keys = find(name, optimizers, self.path)
        if keys is None and len(optimizers) == 1 and len(modules) <= 1:
            keys = optimizers[0]  # A lone model's lone optimizer may have any name.
        if keys is None:
            others = f"; it has {abbreviate(map(dotted, optimizers))}" if optimizers else ""
            raise PydistError(f"{self.path} has no optimizer called {name!r}{others}")

        # An optimizer that was saved beside some modules steps one of those.
        scope = keys[:-1]
        module_keys, _ = module_in(self._tree, order.module, self.path)
        neighbours = [other for other in modules if _is_within(other, scope)]
        if neighbours and not _is_within(module_keys, scope):
            raise PydistError(
                f"{name!r} steps {order.module!r}, but {dotted(keys)} in {self.path} was saved "
                f"with {abbreviate(map(dotted, neighbours))}; give both by their paths"
            )
        self._take(keys, name)
        return dict(self._nodes[keys])

    def _param_names(
        self, groups: Sequence[StateTree], states: StateTree, order: ParamOrder
    ) -> dict[str, str]:
        """Each saved parameter's name, by its key in the optimizer's state, as text.

        DCP's `get_state_dict` keys them by name. A plain `state_dict()` only numbers them, in the
        order of their groups.
        """
        keys_by_group = [group["params"] for group in groups]
        keys = list(chain.from_iterable(keys_by_group))
        if all(isinstance(key, str) for key in keys):
            return {key: key for key in keys}

        names_by_group = order.groups
        if all("param_names" in group for group in groups):
            names_by_group = [group["param_names"] for group in groups]
        if list(map(len, keys_by_group)) == list(map(len, names_by_group)):
            names = dict(zip(map(str, keys), chain.from_iterable(names_by_group), strict=True))
            if self._moments_fit(states, names, order.module):
                return names
        raise PydistError(
            "it only numbers its optimizer's parameters, and they are not this one's. Load it "
            "with the same parameters in the same groups; FSDP1's flat ones cannot be read"
        )

    def _moments_fit(self, states: StateTree, names: Mapping[str, str], module: str) -> bool:
        """Whether each saved moment has the shape of the weight that `names` gives it to."""
        headers = self.module(module, has_adapters=False).headers or {}
        for key, state in states.items():
            for tensor in tensors_in(state).values():
                header = headers.get(names[key])
                weight_shape = header[0] if header else ()
                if tensor.shape not in ((), weight_shape):
                    return False
        return True

    def generators(self) -> SavedValue | None:
        """Each rank's global generators, which only verl saves."""
        if self._reader.is_flattened or _VERL_GENERATORS.isdisjoint(self._tree):
            return None

        def read(rank: int) -> dict[str, Any]:
            tree = self._reader.tree(rank % self.size)
            names = sorted(_VERL_GENERATORS & tree.keys())
            return {name.removeprefix("rng."): self._read_plain(tree[name], name) for name in names}

        return SavedValue(read, differs_by_rank=self.size > 1)

    def value(
        self, name: str, kind: EntryKind, live: object, sharded: Mapping[str, Tensor]
    ) -> SavedValue:
        if sharded:
            raise PydistError(f"{name} has DTensors, which pydist reads only from its own saves")
        keys = self._path_of(name)
        is_flattened = self._reader.is_flattened
        if keys is None and is_flattened and _is_dropped_by_dcp(live):
            return SavedValue(lambda rank: live)  # As of a gradient scaler that is turned off.
        if keys is None:
            raise PydistError(
                f"{self.path} has no {name!r}; it has {abbreviate(self.entries(), 12)}"
            )
        self._take(keys, name)

        def read(rank: int) -> Any:
            node = self._reader.tree(rank % self.size)
            for key in keys:
                node = node[key]
            value = self._read_plain(node, name)
            if is_flattened:
                value = _unflatten(value, live)
                if kind == "object":
                    self._require_keys(name, value, live)
            return value

        # Of a value that its ranks have under one name, DCP keeps only one.
        differs_by_rank = name in _VERL_GENERATORS and self.size > 1 and not is_flattened
        return SavedValue(read, differs_by_rank)

    def _path_of(self, name: str) -> TreePath | None:
        """Where a value or an object is. A scheduler may have been saved by another usual name."""
        # What lies inside a module or a scheduler counts only if no entry has the name.
        entry_paths = [keys for keys, _ in _entries_in(self._tree)]
        for paths in (entry_paths, self._nodes):
            keys = find(name, paths, self.path)
            if keys is not None:
                return keys

        scope, _, last_name = name.rpartition(".")
        if last_name not in _SCHEDULER_NAMES:
            return None
        matches = []
        for other_name in _SCHEDULER_NAMES:
            matches += fitting(f"{scope}.{other_name}".removeprefix("."), self._nodes)
        return matches[0] if len(matches) == 1 else None

    def _require_keys(self, name: str, saved: Any, live: object) -> None:
        """Refuse now what an object's `load_state_dict` would miss amid the writes."""
        if not (isinstance(saved, dict) and isinstance(live, dict)):
            return
        missing = [key for key in live if key not in saved and key not in _TRANSIENT_FLAGS]
        if missing:
            raise PydistError(
                f"the {name} in {self.path} lacks {abbreviate(missing)}, so it was saved from "
                "another kind of object; give the kind that was saved, or leave it out"
            )

    def entries(self) -> dict[str, EntryKind]:
        """The entries not yet taken, each by its own name, or by its path if that is ambiguous.

        Only what is surely plain counts as a value, and anything else as an object.
        """
        nodes = dict(_entries_in(self._tree))
        kinds: dict[str, EntryKind] = {}
        for keys, node in nodes.items():
            name = str(keys[-1])
            if self._is_taken(keys, node):
                continue
            if re.search(r"optimizer\.|/", name):  # Megatron's moments, and its shards of objects.
                continue
            if name in _VERL_GENERATORS and not self._reader.is_flattened:
                continue
            if len(keys) > 1 and fitting(name, nodes) != [keys]:
                name = dotted(keys)
            kinds[name] = "value" if isinstance(_resolved(node), int | float | str) else "object"
        return kinds

    def _is_taken(self, keys: TreePath, node: Any) -> bool:
        """Whether an entry has been asked for: itself, as a part of another, or part by part."""
        if any(_is_within(keys, taken) for taken in self._taken_by if taken):
            return True

        # If the tree's root was taken as the model, only the model's own items went with it.
        is_module_item = isinstance(node, ChunkedTensor) or str(keys[-1]).endswith(EXTRA_STATE)
        if is_module_item and len(keys) == 1 and () in self._taken_by:
            return True

        has_taken_part = any(_is_within(taken, keys) for taken in self._taken_by)
        if not isinstance(node, dict) or not has_taken_part:
            return False
        return all(self._is_taken((*keys, key), child) for key, child in node.items())


def _megatron_groups_of(
    groups: Sequence[StateTree], name: str, ndim: int, options: Mapping[str, Any]
) -> Sequence[StateTree]:
    """The saved groups that a parameter may have been in, given the run's `options`.

    Megatron's files do not list a group's parameters. This follows only the options that move a
    parameter out of its usual group. `formats.param_groups` applies the usual rule.
    """
    is_norm = ndim == 1 and "norm" in name and name.endswith("weight")
    decay_rule = options.get("no_weight_decay_cond_type")
    rule_decays_qk_norms = decay_rule in ("apply_wd_to_qk_layernorm", "qwen3_next")
    decays_qk_norms = options.get("apply_wd_to_qk_layernorm") or rule_decays_qk_norms

    wanted: dict[str, object] = {}
    if options.get("rmsnorm_weight_decay_mult") is not None:
        usual_multiplier = 0.0 if ndim == 1 else 1.0
        wanted["wd_mult"] = options["rmsnorm_weight_decay_mult"] if is_norm else usual_multiplier
    elif decays_qk_norms and re.search(r"\.[qk]_norm\.", name):
        wanted["wd_mult"] = 1.0
    if options.get("decoupled_lr") is not None:
        is_embedding_or_head = re.search(r"(embed_tokens|wte|lm_head)\.weight$", name)
        wanted["max_lr"] = options["decoupled_lr"] if is_embedding_or_head else options.get("lr")

    matching = []
    for group in groups:
        if all(group.get(key) == value for key, value in wanted.items()):
            matching.append(group)
    return matching or groups


def _megatron_step(parts: Sequence[StateTree], groups: Sequence[StateTree]) -> int | None:
    """The step count of Megatron's optimizer, which its groups or its chained `parts` keep."""
    steps = [group.get("step") for group in groups]
    steps += [part.get("state", {}).get("common_step") for part in parts]
    distinct = {int(step) for step in steps if step is not None}
    if len(distinct) > 1:
        raise PydistError(f"its groups are at different steps: {abbreviate(sorted(distinct))}")
    return distinct.pop() if distinct else None


class MegatronState(ForeignState):
    """The state in one of Megatron's `torch_dist` checkpoints.

    Its moments lie beside the weights, at the top of the tree, and its groups under "optimizer".
    """

    def __init__(self, reader: MegatronReader) -> None:
        super().__init__(reader)
        self._megatron_reader = reader

    def module(self, name: str, *, has_adapters: bool) -> CheckpointReader:
        return self._megatron_reader.entry(name)

    def extras(self, name: str) -> SavedValue:
        return SavedValue(lambda rank: {})

    def optimizer(self, name: str, order: ParamOrder) -> SavedOptimizer:
        moments = self._moments()
        self._take(("optimizer",), name)
        with parsing(self.path):
            common = self._read_plain({"optimizer": self._tree["optimizer"]}, name)
            nodes = [node for _, node in nodes_of(common) if isinstance(node, dict)]
            parts = [node for node in nodes if is_optimizer(node)]
            groups = [group for part in parts for group in part["param_groups"]]
            step = _megatron_step(parts, groups)

        settings = [group_settings(group) for group in groups]
        scalars = _step_scalars(step)
        params = {}
        for reader in moments.values():
            for param_name, (shape, _) in (reader.headers or {}).items():
                options = self._megatron_reader.options.values
                candidates = _megatron_groups_of(settings, param_name, len(shape), options)
                params[param_name] = SavedParam(candidates, scalars)
        scaler = next((node["grad_scaler"] for node in nodes if "grad_scaler" in node), None)
        return SavedOptimizer((), {MODEL: moments}, {MODEL: params}, scaler)

    def _moments(self) -> dict[str, CheckpointReader]:
        """The reader of each moment, by its key."""
        moments: dict[str, dict[str, ChunkedTensor]] = {}
        for name, node in self._tree.items():
            match = MOMENT.fullmatch(str(name))
            if match is None:
                continue
            key = MASTERS if match[1] in ("param", "fp32_param") else match[1]
            param_name = match[2]
            moments.setdefault(key, {}).update(unstacked({param_name: node}))
        if not moments:
            raise PydistError(
                f"{self.path} has no optimizer state by parameter. Megatron's distributed "
                "optimizer writes that with --dist-ckpt-optim-fully-reshardable"
            )
        return {key: self._megatron_reader.moment(tensors) for key, tensors in moments.items()}


state_in.register(ChunkedReader, ForeignState)
state_in.register(MegatronReader, MegatronState)
