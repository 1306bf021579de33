"""Which tensors a cast to a narrower dtype must leave as they are."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import torch

from pydist.checkpoint.formats.checkpoint import has_table
from pydist.core.errors import PydistError
from pydist.core.models.block_fp8 import CONFIG_KEY
from pydist.core.models.config import with_dtype
from pydist.core.models.spec import ModelSpec, catalog_of
from pydist.integrations.transformers.config import module_for
from pydist.weights.any_model import model_for


def wide_tensors(config: Mapping[str, Any] | None, names: Collection[str], dtype: str) -> list[str]:
    """Those that transformers keeps in float32 beside that dtype, such as a router's bias."""
    if not config or not config.get("model_type") or getattr(torch, dtype).itemsize > 2:
        return []
    values = with_dtype({key: x for key, x in config.items() if key != CONFIG_KEY}, dtype)
    patterns = ModelSpec.from_hf_config(values).dtypes if has_table(values) else ()
    wide = {name for name in names if any(fnmatchcase(name, each) for each in patterns)}
    with suppress(PydistError):  # It may be absent, or not know the architecture.
        model, kept = model_for(values), module_for(values)._get_dtype_plan(getattr(torch, dtype))
        catalog = catalog_of(model)
        wide.update(name for name in model.shapes if model.dtype_of(name) == "float32")
        for name in (*catalog.live, *names):
            if any(re.search(pattern.replace("*", ".*"), name) for pattern in kept):
                wide.update(catalog.live.get(name, [name]))
    return [name for name in names if name in wide]
