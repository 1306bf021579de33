"""What is saved beside the tensors: config.json, and a transformers model's other files."""

import json
import tempfile
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.block_fp8 import CODE, CONFIG_KEY
from pydist.core.models.config import plain_config, stated_dtype, with_dtype
from pydist.core.models.decoder import Decoder
from pydist.core.models.quantized import quantized_names
from pydist.core.models.spec import ModelSpec
from pydist.integrations.transformers.config import config_to_save
from pydist.weights.binding.binding import Weights
from pydist.weights.binding.modules import pretrained_in, skeleton_of

FileName = Annotated[str, Field(pattern=r"^[^./][^/]*$")]


class AuxFiles(NamedTuple):
    config_json: str | None = None
    files: tuple[tuple[FileName, str], ...] = ()
    """Names, and contents with a character for each byte."""
    unsaved: tuple[str, ...] = ()
    """Live tensors that `save_pretrained` leaves out."""


def _of_pretrained(module: Any) -> tuple[dict[str, Any], dict[str, bytes]]:
    from transformers.dynamic_module_utils import custom_object_save

    config = config_to_save(module)
    with tempfile.TemporaryDirectory() as folder:
        for owner in (module, config):
            if getattr(owner, "_auto_class", None):
                custom_object_save(
                    skeleton_of(module) if owner is module else owner, folder, config
                )
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    if module.can_generate() and (settings := getattr(module, "generation_config", None)):
        values = json.loads(settings.to_json_string(use_diff=True))
        values.pop("compile_config", None)
        files["generation_config.json"] = (json.dumps(values, indent=2) + "\n").encode()
    return plain_config(json.loads(config.to_json_string())), files


def companions_of(layout: Layout, weights: Weights | None, dtype: str | None) -> AuxFiles:
    """A transformers model's own. Otherwise the config of the layout's model, or of `weights`."""
    files, unsaved, model = dict[str, bytes](), (), layout.model
    own = getattr(weights, "config", getattr(getattr(weights, "module", None), "config", None))
    if (module := pretrained_in(weights)) is not None:
        (config, files), unsaved = _of_pretrained(module), module._keys_to_ignore_on_save or ()
    elif json.loads(model.config_json or "{}").keys() - {CONFIG_KEY}:
        config, usual = json.loads(model.config_json or "{}"), index_of(layout).default_dtype
        is_stated = isinstance(model.structure, Decoder) or layout.dtype or stated_dtype(config)
        dtype = dtype or (usual if is_stated and stated_dtype(config) != usual else None)
    elif own is not None and hasattr(own, "to_dict"):
        config, dtype = plain_config(own), dtype or index_of(layout).default_dtype
    else:
        return AuxFiles()
    config = with_dtype(config, dtype) if dtype else config
    texts = tuple((name, data.decode("latin-1")) for name, data in files.items())
    return AuxFiles(json.dumps(config), texts, tuple(sorted(unsaved)))


def restated(config: dict[str, Any] | None, model: ModelSpec) -> dict[str, Any] | None:
    """A config that says how the saved `model` is quantised, or that it is not."""
    if quantized_names(model):
        return (config or {}) | {CONFIG_KEY: json.loads(model.config_json or "{}")[CONFIG_KEY]}
    if config is None or CODE in model.dtypes.values():
        return config
    return {key: value for key, value in config.items() if key != CONFIG_KEY}
