"""The training state in one of Megatron's checkpoints."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydist.checkpoint.formats.param_groups import SavedParam
from pydist.checkpoint.formats.training_state import MASTERS, MODEL
from pydist.checkpoint.readers.archives import parsing
from pydist.checkpoint.readers.base import CheckpointReader
from pydist.checkpoint.readers.megatron import MOMENT, MegatronReader, unstacked
from pydist.checkpoint.readers.megatron_buckets import moments_in_buckets, ranks_settings
from pydist.checkpoint.readers.trees import (
    StateTree,
    is_optimizer,
    nodes_of,
)
from pydist.checkpoint.state.entries.optimizers import group_settings
from pydist.checkpoint.state.foreign import ForeignState, step_scalars
from pydist.checkpoint.state.saved import (
    ParamOrder,
    SavedOptimizer,
    SavedValue,
    state_in,
)
from pydist.core.errors import PydistError, abbreviate
from pydist.shell.packing import packed_bytes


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

        scalars = step_scalars(step)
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


state_in.register(MegatronReader, MegatronState)
