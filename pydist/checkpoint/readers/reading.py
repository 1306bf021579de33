"""The model that a checkpoint holds. A model of a built-in family needs no torch."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydist.checkpoint.formats.checkpoint import has_table, stored_model, usual_ties
from pydist.checkpoint.readers.contents import CheckpointReader
from pydist.checkpoint.readers.dispatch import of_safetensors, open_checkpoint
from pydist.checkpoint.readers.folder import CONFIG, PathLike
from pydist.checkpoint.readers.hub import local_path, read_headers
from pydist.checkpoint.storage.history import is_url
from pydist.checkpoint.storage.pending import wait_before_reading
from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError
from pydist.core.models.block_fp8 import scheme_in
from pydist.core.models.config import stated_dtype
from pydist.core.models.family import Family
from pydist.core.models.function import allowed_names
from pydist.core.models.quantized import plain_tensors
from pydist.core.models.spec import ModelSpec


def model_of_config(config: Mapping[str, Any], like: object = None) -> ModelSpec:
    """By a built-in table, or else by transformers, with the class of `like` if that is given."""
    if has_table(config) or not config.get("model_type"):
        return ModelSpec.from_hf_config(config)
    from pydist.weights.any_model import model_for

    # transformers builds a model in the dtype at the top of its config, whatever the parts say.
    if not (config.get("dtype") or config.get("torch_dtype")) and (dtype := stated_dtype(config)):
        config = {**config, "dtype": dtype}
    try:
        return model_for(config, like)
    except PydistError as error:
        raise PydistError(f"pydist has no table for {config['model_type']!r}: {error}") from error


def _ties(config: Mapping[str, object], names: Collection[str]) -> Mapping[str, str]:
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
    wait_before_reading(path)
    if is_url(path) or os.path.exists(Path(path).expanduser()):
        allowed = allowed_names(allow_different)
        opened = open_checkpoint(
            path, None, revision=revision, entry=entry, allow_different=allowed, only_headers=True
        )
        return model_in(opened.contents, path, family, is_lone=opened.is_lone)

    local_path(path, revision)  # It refuses what is no hub name either.
    contents = of_safetensors(*read_headers(str(path), revision))
    return model_in(contents if entry is None else contents.entry(entry), path, family)


def model_in(
    contents: CheckpointReader,
    path: PathLike,
    family: Family | None = None,
    *,
    is_lone: bool = False,
) -> ModelSpec:
    """The config beside a lone file, which was named by its own path, may be another file's.

    Tensors that the config does not call for are no part of the model. It is for whoever reads the
    tensors to refuse those.
    """
    config = contents.config
    if contents.headers is None:
        if config is None:
            raise PydistError(f"{path} has neither {CONFIG} nor a safetensors file")
        return ModelSpec.from_hf_config(config, family=family)
    headers = contents.required_headers(path)
    if config and scheme_in(config):
        dtype = stated_dtype(config) or "bfloat16"
        headers = plain_tensors(headers, dtype_name(dtype))
    ties = _ties(config, headers) if config and not (family or has_table(config)) else {}
    try:
        model, _ = stored_model(config, headers, family, ties)
    except PydistError as error:
        if family or not is_lone:
            raise PydistError(f"{path}: {error}") from None
        model, _ = stored_model(None, headers, None, {})
    return model
