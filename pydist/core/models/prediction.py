"""Which of a model's tensors are in its layers for multi-token prediction.

Such *prediction layers* only make drafts, which the model itself then verifies. Checkpoints name
them in one of two ways: under "mtp", as Qwen's do, or by numbering on from the model's own layers,
as DeepSeek's and GLM's do.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydist.core.models.config import language_part
from pydist.core.models.spec import ModelSpec

_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_UNDER_MTP = re.compile(r"(^|\.)mtp(_\w+)?(\.|$)")
_LAYER_NUMBER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


def prediction_numbers(config: Mapping[str, Any]) -> range:
    """The numbers after those of a config's ordinary layers, one for each prediction layer."""
    language_config = language_part(config)
    first = language_config.get("num_hidden_layers")
    if not isinstance(first, int):
        return range(0)
    counts = [language_config.get(key) for key in _COUNTS]
    count = max((count for count in counts if isinstance(count, int)), default=0)
    return range(first, first + count)


def prediction_numbers_of(model: ModelSpec) -> range:
    """`prediction_numbers`, of a model's own config."""
    return prediction_numbers(json.loads(model.config_json or "{}"))


def prediction_tensors(names: Iterable[str], numbers: range) -> list[str]:
    """The names that are under "mtp", or in a layer that has one of those numbers."""
    found = []
    for name in names:
        layer = _LAYER_NUMBER.search(name)
        if _UNDER_MTP.search(name) or (layer and int(layer[1]) in numbers):
            found.append(name)
    return found
