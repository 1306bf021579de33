"""Reads the training state in another library's checkpoint as a `SavedState`.

These files hold one nested mapping, the *tree*, and do not say what kind of thing each node was.
`readers.trees` finds an entry by the end of its path. No saved entry is given to two names, and no
optimizer to another module than its own.
"""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from pydist.checkpoint.formats.param_groups import SavedParam
from pydist.checkpoint.formats.pickles import Record, unknown_record_error
from pydist.checkpoint.formats.training_state import EntryKind
from pydist.checkpoint.readers.adapting import adapted, without_entries
from pydist.checkpoint.readers.archives import parsing
from pydist.checkpoint.readers.base import CheckpointReader
from pydist.checkpoint.readers.chunked_reader import ChunkedReader
from pydist.checkpoint.readers.chunks import ChunkedTensor
from pydist.checkpoint.readers.flat_optimizers import unflattened_optimizer
from pydist.checkpoint.readers.lora import has_lora, lora_settings
from pydist.checkpoint.readers.nearby import advice_for_part
from pydist.checkpoint.readers.translating import Translation, translation_for, untranslated
from pydist.checkpoint.readers.trees import (
    EXTRA_STATE,
    GENERATORS,
    ChunkedTensors,
    StateTree,
    TreePath,
    Unreadable,
    children_of,
    dotted,
    find,
    fitting,
    is_flat_optimizer,
    is_optimizer,
    module_in,
    modules_of,
    node_at,
    nodes_of,
    resolved,
    tensors_in,
)
from pydist.checkpoint.state.entries.optimizers import group_settings
from pydist.checkpoint.state.entries.stepped import step_tensor
from pydist.checkpoint.state.foreign_entries import entries_in, is_scalar, is_within, with_stand_ins
from pydist.checkpoint.state.saved import (
    Loader,
    ParamOrder,
    SavedOptimizer,
    SavedState,
    SavedValue,
    state_in,
    tried_streams,
)
from pydist.checkpoint.state.unflattening import empty_like, is_dropped_by_dcp, unflatten
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.naming import entries_named, recognise
from pydist.core.models.names import SkipPatterns
from pydist.core.models.spec import ModelSpec
from pydist.shell.packing import packed_bytes

_SCHEDULER_NAMES = ("scheduler", "lr_scheduler", "opt_param_scheduler", "lr_schedulers.0")
_TRANSIENT_FLAGS = ("_is_initial", "_get_lr_called_within_step")
"""torch's schedulers set these only within a step, and older versions do not save them."""


def step_scalars(step: float | None) -> dict[str, Tensor]:
    """The scalars of a parameter whose step count the files keep somewhere else."""
    return {} if step is None else {"step": step_tensor(step)}


def _are_equal(first: Any, second: Any, name: str) -> bool:
    """Compare two plain values, which may have tensors, or dates, which cannot be packed."""
    try:
        return packed_bytes(first, name) == packed_bytes(second, name)
    except PydistError:
        return repr(first) == repr(second)


class ForeignState(SavedState):
    """The state in the checkpoint of any library but Megatron."""

    def __init__(self, reader: ChunkedReader) -> None:
        self.path = reader.path
        self.size = reader.size
        self._reader = reader
        self._models: Mapping[str, ModelSpec] = {}
        self._skip = SkipPatterns(())
        self._is_same_size = False
        self._use_tree_of(0)
        # By path, the name of the live entry that each saved entry has been given to.
        self._taken_by: dict[TreePath, str] = {}
        # The items at the top of the tree that have gone to a module that was saved there.
        self._taken_at_top: set[str] = set()
        # By name, the groups' settings of each optimizer in which a group has no parameters.
        self._all_groups: dict[str, list[dict[str, Any]]] = {}

    def _use_tree_of(self, rank: int) -> None:
        self._tree = self._reader.tree(rank)
        self._nodes: dict[TreePath, Any] = {(): self._tree, **dict(nodes_of(self._tree))}

    def begin(self, loader: Loader) -> None:
        rank, size, self._models, self._skip = loader
        self._is_same_size = size == self.size
        if self._is_same_size and self._reader.is_by_rank:
            self._use_tree_of(rank)  # Replicas may have had buffers of their own.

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
        node = resolved(node)
        if isinstance(node, ChunkedTensor):
            return self._reader.maps.whole(node, name)
        if isinstance(node, Record):
            raise unknown_record_error(node, f"{name} in {self.path}")
        if isinstance(node, dict):
            items = {key: self._read_plain(child, f"{name}.{key}") for key, child in node.items()}
            mapping = empty_like(node)
            dict.update(mapping, items)  # A Counter's own `update` would add.
            return mapping
        if isinstance(node, deque):
            return deque((self._read_plain(item, name) for item in node), node.maxlen)
        if isinstance(node, list | tuple | set | frozenset):
            return type(node)(self._read_plain(item, name) for item in node)
        return node

    def _saved_module(self, name: str) -> tuple[TreePath, ChunkedTensors]:
        """Where a module is, and its tensors by their saved names."""
        keys, tensors = module_in(self._tree, name, self.path)
        if not keys and name in self._models:
            tensors = without_entries(tensors, self._tree, self._models[name])
        return keys, tensors

    def _translation(self, module: str) -> Translation:
        """What brings the names of a saved module's tensors to those of the live one."""
        if module not in self._models:
            return untranslated
        return translation_for(self._models[module], self._saved_module(module)[1])

    def module(self, name: str, *, has_adapters: bool) -> CheckpointReader:
        keys, tensors = self._saved_module(name)
        self._take(keys, name)
        if not keys:
            self._taken_at_top.update(tensors)
        reader = self._reader.having(tensors)
        return adapted(reader, self._models[name]) if name in self._models else reader

    def details(self, name: str) -> SavedValue | None:
        """An optimizer's groups if one is empty, or the settings that scale a module's LoRA."""
        if name in self._all_groups:
            return SavedValue(lambda rank: {"groups": self._all_groups[name]})
        if name not in self._models or not has_lora(self._models[name].shapes):
            return None
        return SavedValue(lambda rank: {"adapters": {"default": lora_settings(self.path) or {}}})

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
        is_flat = is_flat_optimizer(node)
        if is_flat:
            node = unflattened_optimizer(node, self._read_plain, self.path)
        groups = self._read_plain(node["param_groups"], name)
        saved_state = resolved(node.get("state", {}))
        moments: dict[str, StateTree] = {}
        params = {}
        with parsing(self.path):
            states = {str(key): state for key, state in saved_state.items()}
            names = self._param_names(groups, states, order)
            if not all(group["params"] for group in groups):
                self._all_groups[name] = list(map(group_settings, groups, range(len(groups))))
            for position, group in enumerate(groups):
                # Flattening loses the order of the groups, and joins those with equal settings.
                settings = group_settings(group, None if is_flat else position)
                # FusedAdam counts in the group what the other Adams count for each parameter.
                group_step = group.get("step") if "bias_correction" in group else None
                for param_key in map(str, group["params"]):
                    param_name = names[param_key]
                    scalars: dict[str, Any] = step_scalars(group_step)
                    for key, value in states.get(param_key, {}).items():
                        if not isinstance(key, str):
                            raise PydistError(
                                f"the state of {param_name} has a key that is no text"
                            )
                        if isinstance(value, ChunkedTensor) and value.shape and key != "step":
                            moments.setdefault(key, {})[param_name] = value
                        else:
                            scalars[key] = self._read_plain(value, param_name)
                    params[param_name] = SavedParam([settings], scalars)
        translate = self._translation(order.module)
        readers = {key: self._reader.having(translate(tensors)) for key, tensors in moments.items()}
        if translate is not untranslated:
            params = self._translated_params(params, translate, order.module)
        return SavedOptimizer((), {order.module: readers}, {order.module: params})

    def _translated_params(
        self, params: Mapping[str, SavedParam], translate: Translation, module: str
    ) -> dict[str, SavedParam]:
        """The parameters by the names that their weights get. One may become several."""
        _, weights = self._saved_module(module)
        translated = {}
        for name, param in params.items():
            new_names = translate({name: weights[name]}) if name in weights else [name]
            translated.update(dict.fromkeys(new_names, param))
        return translated

    def _take_optimizer(self, name: str, order: ParamOrder) -> StateTree:
        """Find the node of an optimizer, and check that it belongs to the live one's module."""
        optimizers = [keys for keys, node in self._nodes.items() if keys and is_optimizer(node)]
        modules = modules_of(self._tree)
        if isinstance(self._tree.get("optimizer"), Unreadable):
            resolved(self._tree["optimizer"])
        keys = find(name, optimizers, self.path)
        if keys is None and len(optimizers) == 1 and (len(modules) <= 1 or () in modules):
            keys = optimizers[0]  # A lone model's lone optimizer may have any name.
        if keys is None:
            others = f"; it has {abbreviate(map(dotted, optimizers))}" if optimizers else ""
            others += advice_for_part(self.path)
            raise PydistError(f"{self.path} has no optimizer called {name!r}{others}")

        # An optimizer that was saved beside some modules steps one of those.
        scope = keys[:-1]
        module_keys, _ = module_in(self._tree, order.module, self.path)
        neighbours = [other for other in modules if is_within(other, scope)]
        if neighbours and not is_within(module_keys, scope):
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
        groups = [group for group in groups if group["params"]]
        keys_by_group = [group["params"] for group in groups]
        keys = list(chain.from_iterable(keys_by_group))
        if all(isinstance(key, str) for key in keys):
            return {key: key for key in keys}

        names_by_group = order.groups
        if all("param_names" in group for group in groups):
            names_by_group = [group["param_names"] for group in groups]
        elif self._translation(order.module) is not untranslated:
            raise PydistError(
                "it only numbers its optimizer's parameters, which are those of another module "
                "than this one; load it into the module that was saved"
            )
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
        shapes = {name: tensor.shape for name, tensor in self._saved_module(module)[1].items()}
        if module in self._models:
            # The weights may be saved in another form, as `save_pretrained` splits experts.
            model = self._models[module]
            live_names = recognise(model, list(names.values()))
            for spelling, entry in entries_named(model, live_names).items():
                shapes.setdefault(live_names[spelling], entry.shape)
        for key, state in states.items():
            for tensor in tensors_in(state).values():
                weight_shape = shapes.get(names[key], ())
                if tensor.shape not in ((), weight_shape):
                    return False
        return True

    def generators(self) -> SavedValue | None:
        """Each rank's global generators, which verl, accelerate and the Trainer save."""
        if self._reader.is_flattened or GENERATORS.isdisjoint(self._tree):
            return None

        def read(rank: int) -> dict[str, Any]:
            tree = self._reader.tree(rank % self.size)
            names = sorted(GENERATORS & tree.keys())
            return {name.removeprefix("rng."): self._read_plain(tree[name], name) for name in names}

        return tried_streams(SavedValue(read, differs_by_rank=self.size > 1), self.path)

    def value(
        self, name: str, kind: EntryKind, live: object, sharded: Mapping[str, Tensor]
    ) -> SavedValue:
        keys = self._path_of(name)
        is_flattened = self._reader.is_flattened
        if keys is None and is_flattened and is_dropped_by_dcp(live):
            return SavedValue(lambda rank: live)  # As of a gradient scaler that is turned off.
        if keys is None:
            raise PydistError(
                f"{self.path} has no {name!r}; it has {abbreviate(self.entries(), 12)}"
            )
        self._take(keys, name)

        # DTensors are not read whole. The live ones stand in for them, and are filled later.
        shards: dict[str, ChunkedTensor] = {}
        node = with_stand_ins(self._nodes[keys], name, sharded, shards)

        def read(rank: int) -> Any:
            own = node if shards else self._node_of_rank(keys, rank % self.size)
            value = self._read_plain(own, name)
            if is_flattened:
                value = unflatten(value, live)
                if kind == "object":
                    self._require_keys(name, value, live)
            return value

        tensors = self._reader.having(shards) if shards else None
        return SavedValue(read, not shards and self._differs_by_rank(keys, name), tensors)

    def _node_of_rank(self, keys: TreePath, rank: int) -> Any:
        tree = self._reader.tree(rank)
        with parsing(self.path):
            return node_at(tree, keys)

    def _differs_by_rank(self, keys: TreePath, name: str) -> bool:
        """Whether the ranks saved different values. With as many ranks now, it does not matter."""
        if not self._reader.is_flattened:
            return name in GENERATORS and self.size > 1
        if not self._reader.is_by_rank or self._is_same_size:
            return False  # Of a value that its ranks have under one name, DCP keeps only one.
        values = (
            self._read_plain(self._node_of_rank(keys, rank), name) for rank in range(self.size)
        )
        first = next(values)
        return not all(_are_equal(first, value, name) for value in values)

    def _path_of(self, name: str) -> TreePath | None:
        """Where a value or an object is. A scheduler may have been saved by another usual name."""
        # What lies inside a module or a scheduler counts only if no entry has the name.
        entry_paths = [keys for keys, _ in entries_in(self._tree)]
        for paths in (entry_paths, self._nodes):
            keys = find(name, paths, self.path)
            if keys is not None:
                return keys

        scope, _, last_name = name.rpartition(".")
        if last_name not in _SCHEDULER_NAMES:
            return None
        if fitting("lr_schedulers.1", self._nodes):
            return None  # Lightning has saved several, so the user must say which is meant.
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
                "another kind of object, or by other ranks; give the kind that was saved, or pass "
                f'skip="{name}" to go on without it'
            )

    def entries(self) -> dict[str, EntryKind]:
        """The entries not yet taken, each by its own name, or by its path if that is ambiguous.

        Only what is surely plain counts as a value, and anything else as an object.
        """
        nodes = dict(entries_in(self._tree))
        kinds: dict[str, EntryKind] = {}
        for keys, node in nodes.items():
            name = str(keys[-1])
            is_in_skipped = any(self._skip.matches(str(key)) for key in keys[:-1])
            if is_in_skipped or self._is_taken(keys, node):
                continue
            if re.search(r"optimizer\.|/", name):  # Megatron's moments, and its shards of objects.
                continue
            if name in GENERATORS and not self._reader.is_flattened:
                continue
            if len(keys) > 1 and (name.isdecimal() or fitting(name, nodes) != [keys]):
                name = dotted(keys)
            kinds[name] = "value" if is_scalar(node) else "object"
        return kinds

    def _is_taken(self, keys: TreePath, node: Any) -> bool:
        """Whether an entry has been asked for: itself, as a part of another, or part by part."""
        if any(is_within(keys, taken) for taken in self._taken_by if taken):
            return True

        # If the tree's root was taken as the model, only the model's own items went with it.
        is_extra_state = () in self._taken_by and str(keys[-1]).endswith(EXTRA_STATE)
        if len(keys) == 1 and (keys[0] in self._taken_at_top or is_extra_state):
            return True

        has_taken_part = any(is_within(taken, keys) for taken in self._taken_by)
        if not has_taken_part:
            return False
        return all(self._is_taken((*keys, key), child) for key, child in children_of(node).items())


state_in.register(ChunkedReader, ForeignState)
