"""The training state in a DCP, verl or Megatron checkpoint.

These files hold one nested mapping, in which `checkpoints/trees.py` finds an entry by the end of
its path. No saved entry is given to two names, and no optimizer to another module than its own.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from pydist.checkpoint.formats.pickles import Inert
from pydist.checkpoint.formats.training_state import MASTERS, MODEL, Kind
from pydist.checkpoint.readers.archives import parsing
from pydist.checkpoint.readers.chunks import Chunked
from pydist.checkpoint.readers.contents import CheckpointReader
from pydist.checkpoint.readers.foreign import ChunkedReader
from pydist.checkpoint.readers.torch_dist import MOMENT, TorchDist, unstacked
from pydist.checkpoint.readers.trees import (
    EXTRA_STATE,
    Keys,
    Later,
    Tree,
    dotted,
    find,
    fitting,
    is_optimizer,
    module_in,
    modules_of,
    nodes_of,
    tensors_in,
)
from pydist.checkpoint.state.entries.optimizers import hyperparameters
from pydist.checkpoint.state.saved import Order, Record, Saved, SavedOptimizer, Value
from pydist.core.errors import PydistError, some

_SCHEDULERS = ("scheduler", "lr_scheduler", "opt_param_scheduler")
_GENERATORS = frozenset(["rng.cpu", "rng.cuda", "rng.numpy", "rng.random"])
_PASSING_FLAGS = ("_is_initial", "_get_lr_called_within_step")
"""torch's schedulers set these only within a step, and older versions do not save them."""


def _read(node: Any) -> Any:
    return node.read() if isinstance(node, Later) else node


def _at_step(step: float | None) -> dict[str, Tensor]:
    return {} if step is None else {"step": torch.tensor(float(step), device="cpu")}


def _is_hollow(value: object) -> bool:
    """Whether DCP saves nothing of a value, as of the `[{}, {}]` in a `LambdaLR` of partials."""
    if isinstance(value, Mapping):
        return all(map(_is_hollow, value.values()))
    return isinstance(value, list) and bool(value) and all(map(_is_hollow, value))


def _unflattened(saved: Any, now: Any) -> Any:
    """A value that DCP has saved, in the form of `now`, which it is to replace.

    DCP makes text of a mapping's keys, and leaves out every mapping that is empty.
    """
    if isinstance(now, list) and isinstance(saved, list | dict):
        # A list with gaps was read as a mapping from its indices.
        items = dict(enumerate(saved)) if isinstance(saved, list) else dict(saved)
        if not all(isinstance(index, int) for index in items):
            return saved
        live = dict(enumerate(now))
        for index, item in live.items():
            if index not in items and _is_hollow(item):
                items[index] = item
        length = max(items, default=-1) + 1
        return [_unflattened(items.get(index, {}), live.get(index)) for index in range(length)]

    if not (isinstance(saved, dict) and isinstance(now, dict)):
        return saved
    own_keys = {str(key): key for key in now}
    is_numbered = any(isinstance(key, int) for key in now)
    if not now and saved and all(str(name).isdecimal() for name in saved):
        raise PydistError(
            f"DCP has saved the keys {some(saved)} as text, and the mapping that is to take them "
            "is empty, so nothing says whether they were numbers; put one key in it first"
        )
    found = now.copy()  # It keeps the type, such as a Counter's.
    found.clear()
    for key, item in now.items():
        if _is_hollow(item):
            found[key] = item
    for name, item in saved.items():
        is_number = is_numbered and re.fullmatch(r"-?\d+", str(name))
        key = own_keys.get(name, int(name) if is_number else name)
        found[key] = _unflattened(item, now.get(key))
    return found


def _is_wrapper(node: object) -> bool:
    """Whether a node only groups entries, which shows in a module or an optimizer under it."""
    if not isinstance(node, dict) or is_optimizer(node):
        return False
    children = [child for key, child in node.items() if not str(key).endswith(EXTRA_STATE)]
    return any(is_optimizer(child) or tensors_in(child) or _is_wrapper(child) for child in children)


def _entries(tree: Tree, path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """A tree's entries, by their paths."""
    for key, node in tree.items():
        if _is_wrapper(node):
            yield from _entries(node, (*path, key))
        else:
            yield (*path, key), node


def _is_within(keys: Keys, scope: Keys) -> bool:
    return keys[: len(scope)] == scope


class ForeignState(Saved):
    def __init__(self, contents: ChunkedReader) -> None:
        self._contents, self.path, self.size = contents, contents.path, contents.size
        self._tree = contents.tree(0)
        self._nodes = {(): self._tree, **dict(nodes_of(self._tree))}
        self._takers: dict[Keys, str] = {}
        """By path, the name that each saved entry has been given to."""

    def _take(self, keys: Keys, name: str) -> None:
        taker = self._takers.setdefault(keys, name)
        if taker != name:
            raise PydistError(
                f"{taker!r} and {name!r} would both get {dotted(keys)!r} of {self.path}; call each "
                "entry of the state by the path that it was saved under, or leave it out"
            )

    def _plain(self, node: Any, name: str) -> Any:
        if isinstance(node := _read(node), Chunked):
            return self._contents.maps.whole(node, name)
        if isinstance(node, Inert | type):
            raise PydistError(f"{name} in {self.path} has an object that is no plain value")
        if isinstance(node, dict):
            (found := node.copy()).clear()
            dict.update(found, {key: self._plain(x, f"{name}.{key}") for key, x in node.items()})
            return found
        if isinstance(node, list | tuple):
            return type(node)(self._plain(item, name) for item in node)
        return node

    def module(self, name: str, *, has_adapters: bool) -> CheckpointReader:
        keys, tensors = module_in(self._tree, name, self.path)
        self._take(keys, name)
        return self._contents.having(tensors)

    def extras(self, name: str) -> Value:
        keys, _ = module_in(self._tree, name, self.path)
        extras = {
            key: self._plain(node, key)
            for key, node in self._nodes[keys].items()
            if str(key).endswith(EXTRA_STATE)
        }
        return Value(lambda rank: extras)

    def _names(self, groups: Sequence[Tree], state: Tree, order: Order) -> dict[str, str]:
        """A plain `state_dict()` only numbers the parameters, in the order of their groups."""
        saved, live = [group["params"] for group in groups], order.groups
        if all(isinstance(key, str) for key in chain(*saved)):
            return {key: key for key in chain(*saved)}
        if all("param_names" in group for group in groups):
            live = [group["param_names"] for group in groups]
        if list(map(len, saved)) == list(map(len, live)):
            names = dict(zip(map(str, chain(*saved)), chain(*live), strict=True))
            headers = self.module(order.module, has_adapters=False).headers or {}
            shapes = ((key, x.shape) for key in state for x in tensors_in(state[key]).values())
            if all(x in ((), headers.get(names[key], [()])[0]) for key, x in shapes):
                return names
        raise PydistError(
            "it only numbers its optimizer's parameters, and they are not this one's. Load it "
            "with the same parameters in the same groups; FSDP1's flat ones cannot be read"
        )

    def _optimizer(self, name: str, order: Order) -> Tree:
        optimizers = [keys for keys, node in self._nodes.items() if keys and is_optimizer(node)]
        modules = modules_of(self._tree)
        keys = find(name, optimizers, self.path)
        if keys is None and len(optimizers) == 1 and len(modules) <= 1:
            keys = optimizers[0]  # A lone model's lone optimizer may have any name.
        if keys is None:
            others = f"; it has {some(map(dotted, optimizers))}" if optimizers else ""
            raise PydistError(f"{self.path} has no optimizer called {name!r}{others}")

        # An optimizer that was saved beside some modules steps one of those.
        module, _ = module_in(self._tree, order.module, self.path)
        neighbours = [other for other in modules if _is_within(other, keys[:-1])]
        if neighbours and not _is_within(module, keys[:-1]):
            raise PydistError(
                f"{name!r} steps {order.module!r}, but {dotted(keys)} in {self.path} was saved "
                f"with {some(map(dotted, neighbours))}; give both by their paths"
            )
        self._take(keys, name)
        return dict(self._nodes[keys])

    def optimizer(self, name: str, order: Order) -> SavedOptimizer:
        node = self._optimizer(name, order)
        groups = self._plain(node["param_groups"], name)
        saved_state = _read(node.get("state", {}))
        moments: dict[str, Tree] = {}
        records = {}
        with parsing(self.path):
            state = {str(key): its for key, its in saved_state.items()}
            names = self._names(groups, state, order)
            for position, group in enumerate(groups):
                settings = [hyperparameters(group, position)]
                # FusedAdam counts in the group what the other Adams count for each parameter.
                shared_step = group.get("step") if "bias_correction" in group else None
                for key in map(str, group["params"]):
                    parameter = names[key]
                    scalars: dict[str, Any] = _at_step(shared_step)
                    for kind, value in state.get(key, {}).items():
                        if isinstance(value, Chunked) and value.shape and kind != "step":
                            moments.setdefault(kind, {})[parameter] = value
                        else:
                            scalars[kind] = self._plain(value, parameter)
                    records[parameter] = Record(settings, scalars)
        contents = {key: self._contents.having(tensors) for key, tensors in moments.items()}
        return SavedOptimizer((), {order.module: contents}, {order.module: records})

    def generators(self) -> Value | None:
        """verl saves each rank's global generators."""
        if self._contents.is_flattened or not _GENERATORS & self._tree.keys():
            return None

        def read(rank: int) -> dict[str, Any]:
            tree = self._contents.tree(rank % self.size)
            saved = sorted(_GENERATORS & tree.keys())
            return {name.removeprefix("rng."): self._plain(tree[name], name) for name in saved}

        return Value(read, differs=self.size > 1)

    def _path_of(self, name: str) -> Keys | None:
        """Where a value or an object is. A scheduler may have been saved by another usual name."""
        # What lies inside a module or a scheduler counts only if no entry has the name.
        entries = [keys for keys, _ in _entries(self._tree)]
        for paths in (entries, self._nodes):
            if (keys := find(name, paths, self.path)) is not None:
                return keys

        scope, _, last = name.rpartition(".")
        spellings = [f"{scope}.{other}".removeprefix(".") for other in _SCHEDULERS]
        others = [keys for spelling in spellings for keys in fitting(spelling, self._nodes)]
        return others[0] if last in _SCHEDULERS and len(others) == 1 else None

    def _require_keys(self, name: str, found: Any, now: object) -> None:
        """Refuse now what an object's `load_state_dict` would miss amid the writes."""
        if not (isinstance(found, dict) and isinstance(now, dict)):
            return
        if absent := [key for key in now if key not in found and key not in _PASSING_FLAGS]:
            raise PydistError(
                f"the {name} in {self.path} lacks {some(absent)}, so it was saved from another "
                "kind of object; give the kind that was saved, or leave it out"
            )

    def value(self, name: str, kind: Kind, now: object, sharded: Mapping[str, Tensor]) -> Value:
        if sharded:
            raise PydistError(f"{name} has DTensors, which pydist reads only from its own saves")
        keys = self._path_of(name)
        is_flattened = self._contents.is_flattened
        if keys is None and is_flattened and _is_hollow(now):
            return Value(lambda rank: now)  # As of a gradient scaler that is turned off.
        if keys is None:
            raise PydistError(f"{self.path} has no {name!r}; it has {some(self.entries(), 12)}")
        self._take(keys, name)

        def read(rank: int) -> Any:
            node = self._contents.tree(rank % self.size)
            for key in keys:
                node = node[key]
            found = self._plain(node, name)
            if is_flattened:
                found = _unflattened(found, now)
                if kind == "object":
                    self._require_keys(name, found, now)
            return found

        # Of a value that its ranks have under one name, DCP keeps only one.
        return Value(read, differs=name in _GENERATORS and self.size > 1 and not is_flattened)

    def _is_taken(self, keys: Keys, node: Any) -> bool:
        """Whether an entry has been asked for: itself, as a part of another, or part by part."""
        if any(_is_within(keys, taken) for taken in self._takers if taken):
            return True
        is_a_modules = isinstance(node, Chunked) or str(keys[-1]).endswith(EXTRA_STATE)
        if is_a_modules and len(keys) == 1 and () in self._takers:  # The model is at the top.
            return True
        if not isinstance(node, dict) or not any(_is_within(x, keys) for x in self._takers):
            return False
        return all(self._is_taken((*keys, key), child) for key, child in node.items())

    def entries(self) -> dict[str, Kind]:
        """Each by its own name, or by its path where that is ambiguous.

        Only what is surely plain counts as a value.
        """
        entries = dict(_entries(self._tree))
        left = {keys: node for keys, node in entries.items() if not self._is_taken(keys, node)}
        found: dict[str, Kind] = {}
        for keys, node in left.items():
            name = str(keys[-1])
            if re.search(r"optimizer\.|/", name):  # Megatron's moments, and its shards of objects.
                continue
            if name in _GENERATORS and not self._contents.is_flattened:
                continue
            if len(keys) > 1 and fitting(name, entries) != [keys]:
                name = dotted(keys)
            found[name] = "value" if isinstance(_read(node), int | float | str) else "object"
        return found


def _own_groups(
    groups: Sequence[Tree], name: str, ndim: int, options: Mapping[str, Any]
) -> Sequence[Tree]:
    """The groups that a parameter may have been in, as far as the run's options have moved it.

    The files do not list a group's parameters. Megatron's usual rule is left to the restorer.
    """
    is_norm = ndim == 1 and "norm" in name and name.endswith("weight")
    decays_qk_norms = options.get("apply_wd_to_qk_layernorm") or options.get(
        "no_weight_decay_cond_type"
    ) in ("apply_wd_to_qk_layernorm", "qwen3_next")

    wanted: dict[str, object] = {}
    if options.get("rmsnorm_weight_decay_mult") is not None:
        usual = 0.0 if ndim == 1 else 1.0
        wanted["wd_mult"] = options["rmsnorm_weight_decay_mult"] if is_norm else usual
    elif decays_qk_norms and re.search(r"\.[qk]_norm\.", name):
        wanted["wd_mult"] = 1.0
    if options.get("decoupled_lr") is not None:
        is_end = re.search(r"(embed_tokens|wte|lm_head)\.weight$", name)
        wanted["max_lr"] = options["decoupled_lr"] if is_end else options.get("lr")

    own = [group for group in groups if all(group.get(key) == wanted[key] for key in wanted)]
    return own or groups


class MegatronState(ForeignState):
    def __init__(self, contents: TorchDist) -> None:
        super().__init__(contents)
        self._files = contents

    def module(self, name: str, *, has_adapters: bool) -> CheckpointReader:
        return self._files.entry(name)

    def extras(self, name: str) -> Value:
        return Value(lambda rank: {})

    def _moments(self) -> dict[str, CheckpointReader]:
        moments: dict[str, dict[str, Chunked]] = {}
        for key, node in self._tree.items():
            if match := MOMENT.fullmatch(str(key)):
                moment = MASTERS if match[1] in ("param", "fp32_param") else match[1]
                moments.setdefault(moment, {}).update(unstacked({match[2]: node}))
        if not moments:
            raise PydistError(
                f"{self.path} has no optimizer state by parameter. Megatron's distributed "
                "optimizer writes that with --dist-ckpt-optim-fully-reshardable"
            )
        return {key: self._files.moment(tensors) for key, tensors in moments.items()}

    def optimizer(self, name: str, order: Order) -> SavedOptimizer:
        moments = self._moments()
        self._take(("optimizer",), name)
        with parsing(self.path):
            common = self._plain({"optimizer": self._tree["optimizer"]}, name)
            nodes = [node for _, node in nodes_of(common) if isinstance(node, dict)]
            parts = list(filter(is_optimizer, nodes))
            groups = [group for part in parts for group in part["param_groups"]]
            steps = [group.get("step") for group in groups]
            steps += [part.get("state", {}).get("common_step") for part in parts]
            counts = {int(step) for step in steps if step is not None}
            if len(counts) > 1:
                raise PydistError(f"its groups are at different steps: {some(sorted(counts))}")

        settings = [hyperparameters(group) for group in groups]
        scalars = _at_step(max(counts, default=None))
        records = {}
        for moment in moments.values():
            for tensor, (shape, _) in (moment.headers or {}).items():
                own = _own_groups(settings, tensor, len(shape), self._files.options.values)
                records[tensor] = Record(own, scalars)
        scaler = next((node["grad_scaler"] for node in nodes if "grad_scaler" in node), None)
        return SavedOptimizer((), {MODEL: moments}, {MODEL: records}, scaler)


def state_in(contents: ChunkedReader) -> Saved:
    return MegatronState(contents) if isinstance(contents, TorchDist) else ForeignState(contents)
