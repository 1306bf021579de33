"""The model of any config that transformers knows, with its layers and its tensor-parallel plan."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pydist.core.layouts.kinds.live_model import stored_model_of, with_live_form
from pydist.core.models.block_fp8 import CONFIG_KEY
from pydist.core.models.spec import ModelSpec
from pydist.integrations.transformers.config import module_for
from pydist.weights.describing import describe


def _split_dim(plan: Mapping[str, str], name: str, ndim: int) -> int | None:
    key = re.sub(r"\.\d+(?=\.|$)", ".*", name)
    style, is_bias = plan.get(key) or plan.get(key.rpartition(".")[0], ""), name.endswith("bias")
    if "embedding" in style and ndim == 2:
        return int("colwise" in style)
    if "colwise" in style and ndim:
        return ndim - 1 if is_bias else max(ndim - 2, 0)
    return ndim - 1 if "rowwise" in style and ndim and not is_bias else None


def _layers(names: list[str]) -> dict[str, int]:
    """The numbers in the longest list of blocks."""
    lists: dict[str, dict[str, int]] = {}
    for name in names:
        if found := re.match(r"(.*?)\.(\d+)\.", name):
            lists.setdefault(found[1], {})[name] = int(found[2])
    return max(lists.values(), key=lambda numbers: max(numbers.values()), default={})


def model_for(values: Mapping[str, Any], like: Any = None) -> ModelSpec:
    """`like` is as for `module_for`."""
    module = module_for({key: x for key, x in values.items() if key != CONFIG_KEY}, like)
    entries = {entry.name: entry for entry in describe(module).entries}
    plan = getattr(module, "tp_plan", None) or {}
    dims = {name: _split_dim(plan, name, len(entry.shape)) for name, entry in entries.items()}
    model = with_live_form(
        stored_model_of(entries),
        entries,
        always=True,
        split_dims={name: dim for name, dim in dims.items() if dim is not None},
        layers=_layers(list(entries)),
    )
    return model.model_copy(update={"config_json": json.dumps(values)})
