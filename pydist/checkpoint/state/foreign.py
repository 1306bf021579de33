"""Reads the training state in another library's checkpoint as a `SavedState`.

These files hold one nested mapping, the *tree*, and do not say what kind of thing each node was.
`readers.trees` finds an entry by the end of its path. No saved entry is given to two names, and no
optimizer to another module than its own.
"""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from pydist.checkpoint.formats.param_groups import SavedParam
from pydist.checkpoint.formats.pickles import Record, unknown_record_error
from pydist.checkpoint.formats.training_state import MASTERS, MODEL, EntryKind
from pydist.checkpoint.readers.adapting import adapted, without_entries
from pydist.checkpoint.readers.archives import UnreadableValueError, parsing
from pydist.checkpoint.readers.base import CheckpointReader
from pydist.checkpoint.readers.chunked_reader import ChunkedReader
from pydist.checkpoint.readers.chunks import ChunkedTensor
from pydist.checkpoint.readers.flat_optimizers import unflattened_optimizer
from pydist.checkpoint.readers.lora import has_lora, lora_settings
from pydist.checkpoint.readers.megatron import MOMENT, MegatronReader, unstacked
from pydist.checkpoint.readers.megatron_buckets import moments_in_buckets, ranks_settings
from pydist.checkpoint.readers.nearby import advice_for_part
from pydist.checkpoint.readers.translating import Translation, translation_for, untranslated
from pydist.checkpoint.readers.trees import (
    EXTRA_STATE,
    GENERATORS,
    ChunkedTensors,
    LazyValue,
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
from pydist.checkpoint.state.saved import (
    Loader,
    ParamOrder,
    SavedOptimizer,
    SavedState,
    SavedValue,
    state_in,
    tried_streams,
)
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.naming import entries_named, recognise
from pydist.core.models.names import SkipPatterns
from pydist.core.models.spec import ModelSpec
from pydist.shell.packing import packed_bytes

_SCHEDULER_NAMES = ("scheduler", "lr_scheduler", "opt_param_scheduler", "lr_schedulers.0")
_LARGEST_SCALAR_BYTES = 1 << 20
"""A larger entry that nobody asks for is taken for an object, and is not read at all."""
_TRANSIENT_FLAGS = ("_is_initial", "_get_lr_called_within_step")
"""torch's schedulers set these only within a step, and older versions do not save them."""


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
    if is_optimizer(node):
        return False
    children = [
        item for key, item in children_of(node).items() if not str(key).endswith(EXTRA_STATE)
    ]
    return any(is_optimizer(child) or tensors_in(child) or _is_wrapper(child) for child in children)


def _entries_in(tree: object, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    """A tree's outermost nodes that are not wrappers, each with its path."""
    for key, node in children_of(tree).items():
        if _is_wrapper(node):
            yield from _entries_in(node, (*path, key))
        else:
            yield (*path, key), node


def _is_within(keys: TreePath, scope: TreePath) -> bool:
    return keys[: len(scope)] == scope


def _with_stand_ins(
    node: Any, path: str, live: Mapping[str, Tensor], replaced: dict[str, ChunkedTensor]
) -> Any:
    """A node with the `live` tensors in the places of the saved ones, which go into `replaced`."""
    if isinstance(node, ChunkedTensor) and path in live:
        replaced[path] = node
        return live[path]
    if live and isinstance(node, dict):
        return {key: _with_stand_ins(node[key], f"{path}.{key}", live, replaced) for key in node}
    if live and isinstance(node, list):
        items = enumerate(node)
        return [_with_stand_ins(item, f"{path}.{index}", live, replaced) for index, item in items]
    return node


def _are_equal(first: Any, second: Any, name: str) -> bool:
    """Compare two plain values, which may have tensors, or dates, which cannot be packed."""
    try:
        return packed_bytes(first, name) == packed_bytes(second, name)
    except PydistError:
        return repr(first) == repr(second)


def _is_scalar(node: object) -> bool:
    """Whether an entry is surely a plain value: a number, a text or a tensor with no dims."""
    if isinstance(node, ChunkedTensor):
        return not node.shape
    if isinstance(node, Unreadable):
        return False
    if isinstance(node, LazyValue):
        if node.nbytes > _LARGEST_SCALAR_BYTES:
            return False
        try:
            node = node.read()
        except UnreadableValueError:
            return False
        except PydistError:
            return True  # It is damaged. Unless it is skipped, it is read again, and that raises.
    return isinstance(node, int | float | str)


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
            mapping = _empty_like(node)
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
                    scalars: dict[str, Any] = _step_scalars(group_step)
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
        if keys is None and is_flattened and _is_dropped_by_dcp(live):
            return SavedValue(lambda rank: live)  # As of a gradient scaler that is turned off.
        if keys is None:
            raise PydistError(
                f"{self.path} has no {name!r}; it has {abbreviate(self.entries(), 12)}"
            )
        self._take(keys, name)

        # DTensors are not read whole. The live ones stand in for them, and are filled later.
        shards: dict[str, ChunkedTensor] = {}
        node = _with_stand_ins(self._nodes[keys], name, sharded, shards)

        def read(rank: int) -> Any:
            own = node if shards else self._node_of_rank(keys, rank % self.size)
            value = self._read_plain(own, name)
            if is_flattened:
                value = _unflatten(value, live)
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
        entry_paths = [keys for keys, _ in _entries_in(self._tree)]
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
        nodes = dict(_entries_in(self._tree))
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
            kinds[name] = "value" if _is_scalar(node) else "object"
        return kinds

    def _is_taken(self, keys: TreePath, node: Any) -> bool:
        """Whether an entry has been asked for: itself, as a part of another, or part by part."""
        if any(_is_within(keys, taken) for taken in self._taken_by if taken):
            return True

        # If the tree's root was taken as the model, only the model's own items went with it.
        is_extra_state = () in self._taken_by and str(keys[-1]).endswith(EXTRA_STATE)
        if len(keys) == 1 and (keys[0] in self._taken_at_top or is_extra_state):
            return True

        has_taken_part = any(_is_within(taken, keys) for taken in self._taken_by)
        if not has_taken_part:
            return False
        return all(self._is_taken((*keys, key), child) for key, child in children_of(node).items())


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
            saved = {"optimizer": self._tree.get("optimizer"), **ranks_settings(self._tree)}
            common = self._read_plain(saved, name)
            nodes = [node for _, node in nodes_of(common) if isinstance(node, dict)]
            parts = [node for node in nodes if is_optimizer(node)]
            groups = [group for part in parts for group in part["param_groups"]]
            if not groups:
                raise PydistError("its optimizer has no groups")
            step = _megatron_step(parts, groups)
            # Each model-parallel rank may have saved its own copy of a group.
            all_settings = map(group_settings, groups)
            settings = list({packed_bytes(each, name): each for each in all_settings}.values())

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
        reader = self._megatron_reader
        with parsing(self.path):
            moments = moments_in_buckets(reader)
            for name, node in self._tree.items():
                match = MOMENT.fullmatch(str(name))
                if match:
                    key, param_name = match.groups()
                    moments.setdefault(key, {}).update(unstacked({param_name: node}))
        if not moments:
            raise PydistError(
                f"{self.path} has no optimizer state in a form that pydist reads. Megatron writes "
                "one by default, and with --dist-ckpt-optim-fully-reshardable"
            )
        return {
            MASTERS if key in ("param", "fp32_param") else key: reader.moment(tensors)
            for key, tensors in moments.items()
        }


state_in.register(ChunkedReader, ForeignState)
state_in.register(MegatronReader, MegatronState)
