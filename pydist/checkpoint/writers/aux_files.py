"""What is saved beside the tensors: config.json, and a transformers model's other files."""

import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field

from pydist.checkpoint.formats.checkpoint import without_quantization
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.block_fp8 import CODE_DTYPE, QUANTIZATION_KEY
from pydist.core.models.config import plain_config, stated_dtype, with_dtype
from pydist.core.models.decoder import Decoder
from pydist.core.models.quantized import quantized_names
from pydist.core.models.spec import ModelSpec
from pydist.integrations.transformers.compat import SAVE_CUSTOM_CODE, TRANSFORMERS
from pydist.integrations.transformers.config import config_to_save
from pydist.weights.binding.binding import Weights
from pydist.weights.binding.modules import pretrained_in, skeleton_of

FileName = Annotated[str, Field(pattern=r"^[^./][^/]*$")]
"""A name that is neither hidden nor a path. Names that come from another rank are checked so."""


class AuxFiles(NamedTuple):
    """The small files of a save, in a form that one rank can send to the others as JSON."""

    config_json: str | None = None
    files: tuple[tuple[FileName, str], ...] = ()
    """The other files' names and contents. The contents have one character for each byte."""
    unsaved: tuple[str, ...] = ()
    """The live tensors that `save_pretrained` leaves out."""

    @classmethod
    def of(
        cls,
        config: Mapping[str, Any] | None,
        files: Mapping[str, bytes],
        unsaved: Iterable[str] = (),
    ) -> Self:
        """Pack a config, and the other files' bytes by name."""
        config_json = None if config is None else json.dumps(config)
        texts = tuple((name, data.decode("latin-1")) for name, data in files.items())
        return cls(config_json, texts, tuple(sorted(unsaved)))

    def as_bytes(self) -> dict[str, bytes]:
        """The files other than the config, by name."""
        return {name: text.encode("latin-1") for name, text in self.files}


def aux_files_of(layout: Layout, weights: Weights | None, dtype: str | None) -> AuxFiles:
    """The small files for a save that casts to `dtype`, if that is given.

    A transformers model has its own. Any other model gets only a config: that of the layout's
    model, or else the `config` attribute of `weights`.
    """
    wrapped = getattr(weights, "module", None)
    attached_config = getattr(weights, "config", getattr(wrapped, "config", None))
    module = pretrained_in(weights)
    if module is not None:
        config, files = _files_of_pretrained(module)
        unsaved = TRANSFORMERS.read(module, "_keys_to_ignore_on_save") or ()
        return AuxFiles.of(_stating_dtype(config, dtype), files, unsaved)

    config = json.loads(layout.model.config_json or "{}")
    if config.keys() - {QUANTIZATION_KEY}:
        dtype = dtype or _corrected_dtype(config, layout)
        return AuxFiles.of(_stating_dtype(config, dtype), {})

    if attached_config is not None and hasattr(attached_config, "to_dict"):
        config = plain_config(attached_config)
        dtype = dtype or index_of(layout).default_dtype
        return AuxFiles.of(_stating_dtype(config, dtype), {})
    return AuxFiles()


def _stating_dtype(config: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    return with_dtype(config, dtype) if dtype else config


def _corrected_dtype(config: dict[str, Any], layout: Layout) -> str | None:
    """The layout's dtype, if the config should state it and does not. Otherwise None."""
    layouts_dtype = index_of(layout).default_dtype
    is_decoder = isinstance(layout.model.structure, Decoder)
    should_state = is_decoder or layout.dtype or stated_dtype(config)
    if should_state and stated_dtype(config) != layouts_dtype:
        return layouts_dtype
    return None


def _files_of_pretrained(module: Any) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The config and the other files that a transformers model's `save_pretrained` would write."""
    custom_object_save = TRANSFORMERS.get(SAVE_CUSTOM_CODE)
    config = config_to_save(module)
    # A model or a config that has code of its own copies that code, and names it in the config.
    with tempfile.TemporaryDirectory() as folder:
        if TRANSFORMERS.read(module, "_auto_class"):
            custom_object_save(skeleton_of(module), folder, config)
        if TRANSFORMERS.read(config, "_auto_class"):
            custom_object_save(config, folder, config)
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}

    generation = getattr(module, "generation_config", None) if module.can_generate() else None
    if generation:
        settings = json.loads(generation.to_json_string(use_diff=True))
        settings.pop("compile_config", None)
        files["generation_config.json"] = (json.dumps(settings, indent=2) + "\n").encode()
    return plain_config(json.loads(config.to_json_string())), files


def with_quantization_of(config: dict[str, Any] | None, model: ModelSpec) -> dict[str, Any] | None:
    """The config, changed to say how the saved `model` is quantised, or that it is not."""
    if quantized_names(model):
        quantization = json.loads(model.config_json or "{}")[QUANTIZATION_KEY]
        return (config or {}) | {QUANTIZATION_KEY: quantization}
    if config is None or CODE_DTYPE in model.dtypes.values():
        # FP8 codes that are copied as they are still need the config's account of them.
        return config
    return without_quantization(config)
