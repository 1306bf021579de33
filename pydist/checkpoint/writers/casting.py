"""Which tensors a cast to a narrower dtype must leave as they are."""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch

from pydist.checkpoint.formats.checkpoint import has_table, without_quantization
from pydist.core.errors import PydistError
from pydist.core.models.config import with_dtype
from pydist.core.models.spec import ModelSpec, catalog_of
from pydist.integrations.transformers.compat import TRANSFORMERS
from pydist.integrations.transformers.config import module_for
from pydist.weights.describing import model_for


def wide_tensors(config: Mapping[str, Any] | None, names: Collection[str], dtype: str) -> list[str]:
    """The `names` that transformers keeps in float32 in a model of `dtype`, as it may a bias."""
    if not config or not config.get("model_type") or getattr(torch, dtype).itemsize > 2:
        return []
    cast_config = with_dtype(without_quantization(config), dtype)

    wide: set[str] = set()
    if has_table(cast_config):
        patterns = ModelSpec.from_hf_config(cast_config).dtypes
        if not patterns:
            return []  # Nor does transformers keep any, and it takes seconds to import.
        for pattern in patterns:
            wide.update(name for name in names if fnmatchcase(name, pattern))
    wide |= _wide_in_transformers(cast_config, names, dtype)
    return [name for name in names if name in wide]


def _wide_in_transformers(config: dict[str, Any], names: Collection[str], dtype: str) -> set[str]:
    """The tensors that the model's class builds in float32, or keeps so when it is loaded."""
    try:
        module = module_for(config)
    except PydistError:  # transformers may be absent, or not know the architecture.
        return set()
    get_dtype_plan = TRANSFORMERS.read(module, "_get_dtype_plan")
    kept_patterns = get_dtype_plan(getattr(torch, dtype))
    dtypes = {getattr(entry, "dtype", None) for entry in module.state_dict().values()}
    if not kept_patterns and torch.float32 not in dtypes:
        return set()  # Most models end here, and are spared the trace of their stored names.

    try:
        model = model_for(config)
    except PydistError:
        return set()
    catalog = catalog_of(model)
    wide = {name for name in model.shapes if model.dtype_of(name) == "float32"}
    for name in (*catalog.live, *names):
        if any(re.search(pattern.replace("*", ".*"), name) for pattern in kept_patterns):
            # A live tensor may be stored as several.
            wide.update(catalog.live.get(name, [name]))
    return wide
