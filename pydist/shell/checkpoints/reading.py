"""The model that a checkpoint holds. A model of a built-in family needs no torch."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError, some
from pydist.core.formats.checkpoint import has_table, stored_model, usual_ties
from pydist.core.models.block_fp8 import scheme_in
from pydist.core.models.family import Family
from pydist.core.models.quantized import plain_tensors
from pydist.core.models.spec import ModelSpec
from pydist.shell.checkpoints.folder import CONFIG, PathLike
from pydist.shell.checkpoints.hub import local_path, read_headers
from pydist.shell.checkpoints.readers import contents_of, of_safetensors
from pydist.tensors.warning import warn


def model_of_config(config: Mapping[str, Any], like: object = None) -> ModelSpec:
    """By a built-in table, or else by transformers, with the class of `like` if that is given."""
    if has_table(config) or not config.get("model_type"):
        return ModelSpec.from_hf_config(config)
    from pydist.tensors.weights.any_model import model_for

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
    path: PathLike, *, family: Family | None = None, revision: str | None = None
) -> ModelSpec:
    """The model in a folder or on the hub, from its config.json and its files' headers.

    A block FP8 folder gives the plain model, which loads dequantised or, `quantized`, as it is.

    Args:
        path: A folder, one safetensors file, or a hub name, of which no weights are downloaded.
        family: The architecture's table. With none, built in or given, the headers alone count.
        revision: For a hub name: a branch, a tag or a commit.

    Raises:
        PydistError: A file is missing or broken, or lacks what the config calls for.

    Example:
        >>> module = torch.nn.Linear(3, 2, bias=False)
        >>> pydist.save_checkpoint("linear", pydist.layout_of(module), module)
        >>> pydist.read_model("linear").shapes
        {'weight': (2, 3)}
    """
    local = local_path(path, revision)
    contents = contents_of(local) if local else of_safetensors(*read_headers(str(path), revision))
    config, headers = contents.config, contents.headers
    if headers is None:
        if config is None:
            raise PydistError(f"{path} has neither {CONFIG} nor a safetensors file")
        return ModelSpec.from_hf_config(config, family=family)
    if config and scheme_in(config):
        dtype = config.get("dtype") or config.get("torch_dtype") or "bfloat16"
        headers = plain_tensors(headers, dtype_name(dtype))
    ties = _ties(config, headers) if config and not (family or has_table(config)) else {}
    try:
        model, strays = stored_model(config, headers, family, ties)
    except PydistError as error:
        # The config beside a file that was named by its own path may be another file's.
        if family or not local or local.is_dir() or local.name == CONFIG:
            raise PydistError(f"{path}: {error}") from None
        model, strays = stored_model(None, headers, None, {})
    if strays:
        warn(f"{path} holds {some(strays)}, which its config does not call for")
    return model
