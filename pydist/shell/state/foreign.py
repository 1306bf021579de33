"""The training state in a DCP, verl or Megatron checkpoint."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from pydist.core.errors import PydistError, some
from pydist.core.formats.pickles import Inert
from pydist.core.formats.training_state import MASTERS, MODEL, Kind
from pydist.shell.checkpoints.archives import parsing
from pydist.shell.checkpoints.chunks import Chunked
from pydist.shell.checkpoints.contents import Contents
from pydist.shell.checkpoints.foreign import (
    Foreign,
    Later,
    Tree,
    is_optimizer,
    module_in,
    nodes_of,
    tensors_in,
)
from pydist.shell.checkpoints.torch_dist import MOMENT, TorchDist, unstacked
from pydist.shell.state.saved import Order, Record, Saved, SavedOptimizer, Value
from pydist.tensors.training.optimizers import hyperparameters

_SCHEDULERS = ("scheduler", "lr_scheduler", "opt_param_scheduler")


def _read(node: Any) -> Any:
    return node.read() if isinstance(node, Later) else node


def _at_step(step: float | None) -> dict[str, Tensor]:
    return {} if step is None else {"step": torch.tensor(float(step), device="cpu")}


def _like(saved: Any, now: Any) -> Any:
    """DCP makes text of a mapping's keys, and leaves out what is empty."""
    if not (isinstance(saved, dict) and isinstance(now, dict)):
        return saved
    keys, is_numbered = {str(key): key for key in now}, any(isinstance(key, int) for key in now)
    (found := now.copy()).clear()
    dict.update(found, {key: x for key, x in now.items() if isinstance(x, dict) and not x})
    for name, value in saved.items():
        key = keys.get(name, int(name) if is_numbered and str(name).isdecimal() else name)
        found[key] = _like(value, now.get(key))
    return found


def _entries(tree: Tree) -> Iterator[tuple[str, Any]]:
    """A mapping that holds a module or an optimizer only wraps its entries."""
    for name, node in tree.items():
        children = node.values() if isinstance(node, dict) and not is_optimizer(node) else ()
        if any(is_optimizer(child) or tensors_in(child) for child in children):
            yield from _entries(node)
        else:
            yield str(name), node


class ForeignState(Saved):
    def __init__(self, contents: Foreign) -> None:
        self._contents, self.path, self.size = contents, contents.path, contents.size
        self._tree = contents.tree(0)
        self._used = set[str]()
        """The names that have been found, under any spelling."""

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

    def module(self, name: str, *, has_adapters: bool) -> Contents:
        if name == MODEL and self._contents.tensors:
            return self._contents
        return self._contents.having(module_in(self._tree, name, self.path))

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
        """The model's may have any name, if it is the only one."""
        found = {str(keys[-1]): node for keys, node in nodes_of(self._tree) if is_optimizer(node)}
        if name not in found and len(found) == 1 and order.module == MODEL:
            (name,) = found
        if name not in found:
            raise PydistError(f"{self.path} has no optimizer called {name!r}")
        self._used.add(name)
        return dict(found[name])

    def optimizer(self, name: str, order: Order) -> SavedOptimizer:
        node, moments, records = self._optimizer(name, order), dict[str, Tree](), {}
        groups, numbered = self._plain(node["param_groups"], name), _read(node.get("state", {}))
        with parsing(self.path):
            state = {str(key): its for key, its in numbered.items()}
            names = self._names(groups, state, order)
            for group in groups:
                settings = [hyperparameters(group)]
                for key in map(str, group["params"]):
                    scalars: dict[str, Any] = _at_step(group.get("step"))
                    for kind, value in state.get(key, {}).items():
                        if isinstance(value, Chunked) and value.shape and kind != "step":
                            moments.setdefault(kind, {})[names[key]] = value
                        else:
                            scalars[kind] = self._plain(value, names[key])
                    records[names[key]] = Record(settings, scalars)
        contents = {key: self._contents.having(tensors) for key, tensors in moments.items()}
        return SavedOptimizer((), {order.module: contents}, {order.module: records})

    def _find(self, name: str, rank: int) -> Any:
        nodes = list(nodes_of(self._contents.tree(rank) if rank else self._tree))
        for spelling in (name, *_SCHEDULERS * (name in _SCHEDULERS)):
            for node in (node for keys, node in nodes if keys[-1] == spelling):
                self._used.add(spelling)
                return self._plain(node, name)
        raise PydistError(f"{self.path} has no {name!r}; it has {some(self.entries(), 12)}")

    def value(self, name: str, kind: Kind, now: object, sharded: Mapping[str, Tensor]) -> Value:
        if sharded:
            raise PydistError(f"{name} has DTensors, which pydist reads only from its own saves")
        differs = name.startswith("rng.") and self.size > 1
        return Value(lambda rank: _like(self._find(name, rank % self.size), now), differs)

    def entries(self) -> dict[str, Kind]:
        """Only what is surely plain counts as a value."""
        found, model = dict[str, Kind](), self._contents.tensors
        for name, node in _entries(self._tree):
            is_model = name in model or (model and tensors_in(node) == model)
            if not (name in self._used or is_model or re.search(r"optimizer\.|/", name)):
                found[name] = "value" if isinstance(_read(node), int | float | str) else "object"
        return found


class MegatronState(ForeignState):
    def optimizer(self, name: str, order: Order) -> SavedOptimizer:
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
        with parsing(self.path):
            common = self._plain({"optimizer": self._tree["optimizer"]}, name)
            self._used.update(["optimizer", *dict(_entries(common))])
            nodes = [node for _, node in nodes_of(common) if isinstance(node, dict)]
            parts = list(filter(is_optimizer, nodes))
            groups = [group for part in parts for group in part["param_groups"]]
            steps = [group.get("step") for group in groups]
            steps += [part.get("state", {}).get("common_step") for part in parts]
            if len(counts := {int(step) for step in steps if step is not None}) > 1:
                raise PydistError(f"its groups are at different steps: {some(sorted(counts))}")
        record = Record([*map(hyperparameters, groups)], _at_step(max(counts, default=None)))
        contents = {key: self._contents.having(tensors) for key, tensors in moments.items()}
        records = {x: record for its in contents.values() for x in its.headers or ()}
        scaler = next((node["grad_scaler"] for node in nodes if "grad_scaler" in node), None)
        return SavedOptimizer((), {MODEL: contents}, {MODEL: records}, scaler)


def state_in(contents: Foreign) -> Saved:
    return (MegatronState if isinstance(contents, TorchDist) else ForeignState)(contents)
