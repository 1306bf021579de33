"""The training state in a DCP, verl or Megatron checkpoint."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pydist.core.errors import PydistError, some
from pydist.core.formats.pickles import Inert
from pydist.core.formats.training_state import MASTERS, MODEL, Kind
from pydist.shell.checkpoints.archives import parsing
from pydist.shell.checkpoints.chunks import Chunked
from pydist.shell.checkpoints.contents import Contents
from pydist.shell.checkpoints.foreign import Foreign, Later, module_in, nodes_of, tensors_in
from pydist.shell.checkpoints.torch_dist import MOMENT, TorchDist, unstacked
from pydist.shell.state.saved import Record, Saved, SavedOptimizer, Value
from pydist.tensors.training.optimizers import hyperparameters

_SCHEDULERS = ("scheduler", "lr_scheduler", "opt_param_scheduler")


def _like(saved: Any, now: Any) -> Any:
    """DCP makes text of a mapping's keys, and leaves out what is empty."""
    if not (isinstance(saved, dict) and isinstance(now, dict)):
        return saved
    keys = {str(key): key for key in now}
    is_numbered = any(isinstance(key, int) for key in now)
    (found := now.copy()).clear()
    found.update({key: x for key, x in now.items() if isinstance(x, dict) and not x})
    for name, value in saved.items():
        key = keys.get(name, int(name) if is_numbered and str(name).isdecimal() else name)
        found[key] = _like(value, now.get(key))
    return found


class ForeignState(Saved):
    def __init__(self, contents: Foreign) -> None:
        self._contents, self.path, self.size = contents, contents.path, contents.size
        self._tree = contents.tree(0)
        self._used: set[object] = set()

    def _plain(self, node: Any, name: str) -> Any:
        if isinstance(node, Later):
            return self._plain(node.read(), name)
        if isinstance(node, Chunked):
            return self._contents.maps.whole(node, name)
        if isinstance(node, Inert | type):
            raise PydistError(f"{name} in {self.path} has a {node.kind}, which is no plain value")  # type: ignore[union-attr]
        if isinstance(node, dict):
            (found := node.copy()).clear()
            dict.update(found, {key: self._plain(x, f"{name}.{key}") for key, x in node.items()})
            return found
        return (
            type(node)(self._plain(x, name) for x in node)
            if isinstance(node, list | tuple)
            else node
        )

    def module(self, name: str, *, has_adapters: bool) -> Contents:
        contents = self._contents
        return (
            contents if name == MODEL else contents.having(module_in(self._tree, name, self.path))
        )

    def _names(
        self, groups: list[dict[str, Any]], order: Sequence[Sequence[str]], state: Any
    ) -> dict[str, str]:
        """A plain `state_dict()` only numbers the parameters, in the order of their groups."""
        saved = [group["params"] for group in groups]
        if all(isinstance(key, str) for its in saved for key in its):
            return {key: key for its in saved for key in its}
        if all("param_names" in group for group in groups):
            order = [group["param_names"] for group in groups]
        tensors = self._contents.tensors
        if list(map(len, saved)) == list(map(len, order)):
            names = {
                str(key): x
                for its in zip(saved, order, strict=True)
                for key, x in zip(*its, strict=True)
            }
            shapes = (
                (x.shape, names[str(key)])
                for key, its in state.items()
                for x in tensors_in(its).values()
            )
            if all(
                not shape or (name in tensors and tensors[name].shape == shape)
                for shape, name in shapes
            ):
                return names
        raise PydistError(
            f"{self.path} only numbers its optimizer's parameters, and they are not this one's. "
            "Load it with the same parameters in the same groups; FSDP1's flat ones cannot be read"
        )

    def optimizer(self, name: str, order: Sequence[Sequence[str]]) -> SavedOptimizer:
        found = {
            keys: x
            for keys, x in nodes_of(self._tree)
            if isinstance(x, dict) and "param_groups" in x
        }
        named = [keys for keys in found if keys[-1] == name] or list(found)
        if len(named) != 1:
            raise PydistError(f"{self.path} has no optimizer called {name!r}")
        self._used.add(named[0][0])
        node, moments, records = found[named[0]], dict[str, dict[str, Chunked]](), {}
        groups = self._plain(node["param_groups"], name)
        state = x.read() if isinstance(x := node.get("state", {}), Later) else x
        with parsing(self.path):
            names, state = (
                self._names(groups, order, state),
                {str(key): x for key, x in state.items()},
            )
            for group in groups:
                settings = [hyperparameters(group)]
                for key in map(str, group["params"]):
                    its = {
                        k: x
                        for k, x in tensors_in(state.get(key)).items()
                        if x.shape and k != "step"
                    }
                    for moment, tensor in its.items():
                        moments.setdefault(moment, {})[names[key]] = tensor
                    scalars = {k: x for k, x in state.get(key, {}).items() if k not in its}
                    records[names[key]] = Record(settings, self._plain(scalars, names[key]))
        contents = {key: self._contents.having(tensors) for key, tensors in moments.items()}
        return SavedOptimizer(None, {MODEL: contents}, {MODEL: records})

    def _find(self, name: str, rank: int) -> Any:
        nodes = list(nodes_of(self._contents.tree(rank) if rank else self._tree))
        for spelling in (name, *_SCHEDULERS * (name in _SCHEDULERS)):
            for keys, node in (each for each in nodes if each[0][-1] == spelling):
                self._used.add(keys[0])
                return self._plain(node, name)
        raise PydistError(f"{self.path} has no {name!r}; it has {some(self.values(), 12)}")

    def value(self, name: str, kind: Kind, now: object, sharded: Mapping[str, Tensor]) -> Value:
        if sharded:
            raise PydistError(f"{name} has DTensors, which pydist reads only from its own saves")
        self._find(name, 0)
        differs = name.startswith("rng.") and self.size > 1
        return Value(lambda rank: _like(self._find(name, rank % self.size), now), differs)

    def values(self) -> dict[str, Kind]:
        """Only what is surely plain counts as a value."""
        found: dict[str, Kind] = {}
        for name, node in self._tree.items():
            is_model = name in self._contents.tensors or tensors_in(node) == self._contents.tensors
            if (
                name not in self._used
                and not is_model
                and not re.search(r"optimizer\.|/", str(name))
            ):
                node = node.read() if isinstance(node, Later) else node
                found[str(name)] = "value" if isinstance(node, int | float | str) else "object"
        return found


class MegatronState(ForeignState):
    def optimizer(self, name: str, order: Sequence[Sequence[str]]) -> SavedOptimizer:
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
        self._used.add("optimizer")
        with parsing(self.path):
            common = self._plain({"optimizer": self._tree["optimizer"]}, name)
            nodes = [node for _, node in nodes_of(common) if isinstance(node, dict)]
            parts = [node for node in nodes if "param_groups" in node]
            groups = [group for part in parts for group in part["param_groups"]]
            steps = [group.get("step") for group in groups]
            steps += [part.get("state", {}).get("common_step") for part in parts]
            if len(counts := {int(step) for step in steps if step is not None}) > 1:
                raise PydistError(f"its groups are at different steps: {some(sorted(counts))}")
        scalars = {"step": torch.tensor(float(counts.pop()), device="cpu")} if counts else {}
        record = Record([*map(hyperparameters, groups)], scalars)
        contents = {key: self._contents.having(tensors) for key, tensors in moments.items()}
        records = {x: record for its in contents.values() for x in its.headers or ()}
        scaler = next((node["grad_scaler"] for node in nodes if "grad_scaler" in node), None)
        return SavedOptimizer(None, {MODEL: contents}, {MODEL: records}, scaler)


def state_in(contents: Foreign) -> Saved:
    return (MegatronState if isinstance(contents, TorchDist) else ForeignState)(contents)
