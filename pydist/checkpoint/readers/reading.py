"""Finds the model that a checkpoint holds. A model of a built-in family needs no torch."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydist.checkpoint.formats.checkpoint import has_table, stored_model, usual_ties
from pydist.checkpoint.formats.file_names import CONFIG
from pydist.checkpoint.readers.base import CheckpointReader
from pydist.checkpoint.readers.dispatch import open_checkpoint
from pydist.checkpoint.storage.base import PathLike
from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError
from pydist.core.models.block_fp8 import scheme_in
from pydist.core.models.config import stated_dtype
from pydist.core.models.family import Family
from pydist.core.models.function import allowed_names
from pydist.core.models.quantized import plain_tensors
from pydist.core.models.spec import ModelSpec


def model_of_config(config: Mapping[str, Any], like: object = None) -> ModelSpec:
    """The model that a config describes, by a built-in table or else by transformers.

    transformers builds it with the class of the module `like`, if that is given.
    """
    if has_table(config) or not config.get("model_type"):
        return ModelSpec.from_hf_config(config)
    from pydist.weights.describing import model_for

    # transformers builds a model in the dtype at the top of its config, whatever the parts say.
    if not (config.get("dtype") or config.get("torch_dtype")):
        dtype = stated_dtype(config)
        if dtype:
            config = {**config, "dtype": dtype}
    try:
        return model_for(config, like)
    except PydistError as error:
        raise PydistError(f"pydist has no table for {config['model_type']!r}: {error}") from error


def _ties(config: Mapping[str, object], names: Collection[str]) -> Mapping[str, str]:
    """The tied tensors of a model that has no table: by its class, or else by the usual names."""
    if config.get("architectures") or "tie_word_embeddings" not in config:
        with suppress(PydistError):
            return model_of_config(config).tied
    return usual_ties(config, names)


def read_model(
    path: PathLike,
    *,
    family: Family | None = None,
    revision: int | str | None = None,
    entry: str | None = None,
    allow_different: str | Iterable[str] = (),
) -> ModelSpec:
    """The model in a folder or on the hub, from its config.json and its files' headers.

    A block FP8 folder gives the plain model, which loads dequantised or, `quantized`, as it is.

    Args:
        path: As for `load_checkpoint`. No weights are downloaded.
        family: The architecture's table. With none, built in or given, the headers alone count.
        revision: A published version, or a hub name's branch, tag or commit.
        entry: Which module, where a DCP folder has several, such as "critic.model".
        allow_different: Settings in which Megatron's saved options are meant to differ from the
            config beside them.

    Raises:
        PydistError: A file is missing or broken, or lacks what the config calls for.

    Example:
        >>> module = torch.nn.Linear(3, 2, bias=False)
        >>> pydist.save_checkpoint("linear", pydist.layout_of(module), module)
        >>> pydist.read_model("linear").shapes
        {'weight': (2, 3)}
    """
    allowed = allowed_names(allow_different)
    opened = open_checkpoint(
        path, None, revision=revision, entry=entry, allow_different=allowed, only_headers=True
    )
    return model_in(opened.reader, path, family, is_lone=opened.is_lone)


def model_in(
    reader: CheckpointReader,
    path: PathLike,
    family: Family | None = None,
    *,
    is_lone: bool = False,
) -> ModelSpec:
    """The model that an open checkpoint holds. `path` names the checkpoint in messages.

    Tensors that the config does not call for are no part of the model. It is for whoever reads the
    tensors to refuse those. `is_lone` says that one file was named by its own path. The config
    beside it may then be another file's, and is ignored if it does not fit.
    """
    config = reader.config
    if reader.headers is None:
        if config is None:
            raise PydistError(f"{path} has neither {CONFIG} nor a safetensors file")
        return ModelSpec.from_hf_config(config, family=family)

    headers = reader.required_headers(path)
    if config and scheme_in(config):
        dtype = stated_dtype(config) or "bfloat16"
        headers = plain_tensors(headers, dtype_name(dtype))
    ties: Mapping[str, str] = {}
    if config and not family and not has_table(config):
        ties = _ties(config, headers)
    try:
        return stored_model(config, headers, family, ties)
    except PydistError as error:
        if family or not is_lone:
            raise PydistError(f"{path}: {error}") from None
        return stored_model(None, headers, None, {})
