"""Loads a rank's share of a checkpoint. The files are mapped, so only its own bytes are read."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from pydist.checkpoint.agreement import require_one_version
from pydist.checkpoint.formats.file_names import ADAPTER_CONFIG
from pydist.checkpoint.readers.base import CheckpointReader
from pydist.checkpoint.readers.dispatch import ATTEMPTS, OpenedCheckpoint, open_checkpoint
from pydist.checkpoint.readers.merged import MergedReader
from pydist.checkpoint.readers.pretrained import as_transformers_loads, module_behind
from pydist.checkpoint.storage.base import PathLike
from pydist.checkpoint.storage.stamps import changed_files
from pydist.checkpoint.strays import refuse_strays
from pydist.core.errors import PydistError
from pydist.core.layouts.kinds.unsharded import read_as, rows_read
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import scheme_in
from pydist.core.models.function import allowed_names, settings_of
from pydist.core.models.names import SkipPatterns
from pydist.integrations.transformers.same_function import check_same_function, config_text
from pydist.reshard.executor.unsharded import (
    PreparedFill,
    WholeSource,
    headers_of,
    prepare_fill,
    source_of,
)
from pydist.weights.binding.binding import Weights
from pydist.weights.binding.modules import pretrained_in
from pydist.weights.binding.stages import as_module
from pydist.weights.discovery import own_rank

FETCHED_AHEAD_BYTES = 64 << 20
"""So much of a bucket's files may be held, in order to find damage before the first write."""


def load_checkpoint(
    path: PathLike,
    layout: Layout,
    *,
    rank: int | None = None,
    into: Weights | Sequence[nn.Module] | None = None,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] = (),
    progress: bool | None = None,
    revision: int | str | None = None,
    entry: str | None = None,
    allow_different: str | Iterable[str] = (),
) -> Mapping[str, Tensor]:
    """A rank's tensors from a checkpoint, reading only its bytes. Not collective.

    A transformers model gets what `from_pretrained` would give it. No rank waits for another, but a
    rank is refused if the checkpoint has changed since another rank of the layout loaded it.

    Args:
        path: A Hugging Face folder or another trainer's; one safetensors file; a `Publisher`'s
            place; the URL of any of those in a bucket; or a hub name.
        layout: Says how to cut, fuse and cast the stored tensors.
        rank: By default the layout's only rank, or else this process's where that is certain.
        into: A module, a list of pipeline stages or a mapping to write in place. By default, new
            flat buffers on the CPU.
        only: Shell-style patterns of the tensors to load.
        skip: Patterns of stored tensors that the model has no place for, and is meant to lack.
            Prediction layers, and a head beside a base model, need none.
        progress: Whether to show a bar. By default rank 0's terminal gets one after a few seconds.
        revision: A published version, by default the newest; or a hub name's branch, tag or commit.
        entry: Which module, where a DCP folder has several, such as "critic.model".
        allow_different: Settings, such as "rope_theta", in which the model is meant to differ from
            the checkpoint.

    Raises:
        PydistError: A file is broken; a tensor is missing, misshapen or has no place; or the model
            computes another function than the checkpoint's. Nothing is written.

    Example:
        >>> layout = pydist.layout_of(weights := {"w": torch.arange(4.0)})
        >>> pydist.save_checkpoint("step-1", layout, weights)
        >>> halves = pydist.TorchLayout(model=layout.model, dp=2, fsdp=True)
        >>> pydist.load_checkpoint("step-1", halves, rank=1)["w"]
        tensor([2., 3.])
    """
    into = as_module(into)
    patterns = None
    if isinstance(only, str):
        patterns = [only]
    elif only is not None:
        patterns = list(only)
    skipped = SkipPatterns(skip).patterns
    allowed = allowed_names(allow_different)
    if patterns is not None or skipped:
        # The caller has said which tensors to leave out, and those may be whole layers.
        allowed += ("num_hidden_layers",)

    attempts_left = ATTEMPTS
    while True:
        opened = open_checkpoint(
            path,
            layout.model,
            revision=revision,
            entry=entry,
            allow_different=allowed,
            progress=progress,
        )
        reader = opened.reader
        _refuse_adapter(opened, path, skipped)
        try:
            fill = prepare_load(
                reader, path, layout, rank, into, patterns, skip=skipped, progress=progress
            )
            break
        except PydistError:
            # If a save has landed meanwhile, its checkpoint is the one to load.
            attempts_left -= 1
            if not attempts_left or not changed_files(reader.stamps):
                raise

    check_loaded_function(reader, layout, into, allowed, is_lone=opened.is_lone)
    loaded_rank = own_rank(layout) if rank is None else rank
    require_one_version(opened, path, revision, layout, loaded_rank)
    return fill()


def _refuse_adapter(opened: OpenedCheckpoint, path: PathLike, skip: Sequence[str]) -> None:
    """Refuse a folder that has a model and an adapter, to which `from_pretrained` applies both."""
    if opened.path is None or opened.is_lone or not (opened.path / ADAPTER_CONFIG).is_file():
        return
    if isinstance(opened.reader, MergedReader):
        return  # The config is that of the LoRA which has been merged.
    is_the_adapter = all(file.name.startswith("adapter_") for file in opened.reader.files)
    if not is_the_adapter and not SkipPatterns(skip).matches(ADAPTER_CONFIG):
        raise PydistError(
            f"{path} has a peft adapter beside its model, which from_pretrained would apply and "
            "pydist would not; save the model after merge_and_unload(), or pass "
            f"skip={ADAPTER_CONFIG!r} to load it without the adapter"
        )


def check_loaded_function(
    reader: CheckpointReader,
    layout: Layout,
    into: Weights | None,
    allow_different: Collection[str],
    *,
    is_lone: bool = False,
) -> None:
    """Refuse a model whose config makes another function of these weights than the checkpoint's."""
    module = pretrained_in(into)
    model_config_json = layout.model.config_json if module is None else config_text(module.config)
    if not model_config_json or not reader.config:
        return
    model_config = json.loads(model_config_json)
    saved_config: Mapping[str, Any] = reader.config

    model_type = model_config.get("model_type")
    if model_type != saved_config.get("model_type"):
        # The model may be one tower of the checkpoint's, whose config is then nested in that one.
        parts = [part for part in saved_config.values() if isinstance(part, Mapping)]
        towers = [part for part in parts if part.get("model_type", "") == model_type]
        if len(towers) == 1:
            saved_config = towers[0]
        elif is_lone:
            return  # The config beside the file is another model's.

    # Configs that state the same need no defaults, and so no import of transformers.
    if settings_of(model_config) != settings_of(saved_config):
        # An encoder's class turns this setting off by itself.
        allowed = (*allow_different, "is_encoder_decoder")
        sides = ("the model", "the checkpoint")
        check_same_function(model_config_json, saved_config, sides=sides, allow_different=allowed)


def prepare_load(
    reader: CheckpointReader,
    path: PathLike,
    layout: Layout,
    rank: int | None,
    into: Weights | None,
    only: Sequence[str] | None,
    *,
    skip: Sequence[str] = (),
    progress: bool | None = False,
    spare_bytes: int = FETCHED_AHEAD_BYTES,
) -> PreparedFill:
    """Do all of a load that can be refused. Returns the function that then writes the tensors.

    `path` names the checkpoint in messages. A load from a bucket is fetched now, if it takes no
    more than `spare_bytes`. The other arguments are as for `load_checkpoint`.
    """
    stored = reader.required_headers(path)
    model = layout.model
    try:
        rank = own_rank(layout) if rank is None else rank
        scheme = scheme_in(reader.config or {})
        reading = read_as(layout, stored, only, prefer_live=False, scheme=scheme)
        source: WholeSource = reader.source_to_load
        used: Collection[str] = reading.names.values()
        patterns = only

        if not reading.faults:
            reader.hold(rows_read(layout, reading, rank, only))
        else:
            # The files have other names or forms, which transformers' loader may know.
            module = module_behind(layout, into)
            if module is not None:
                layout, tensors, used = as_transformers_loads(
                    module, reader.whole(), layout, rank, into, only
                )
                reading = read_as(layout, headers_of(tensors), None, prefer_live=False)
                source = partial(source_of, tensors, pager=reader.pager)
                patterns = None  # The new layout has only the tensors that `only` selects.

        if only is None and not reading.faults:
            refuse_strays(stored, used, reader.config, model, into, skip)
        # This raises any faults that remain.
        copy = prepare_fill(
            source,
            reading,
            layout,
            rank,
            into,
            only=patterns,
            progress=progress,
            pager=reader.pager,
            spare_bytes=spare_bytes,
        )
        reader.require_unchanged()
    except PydistError as error:
        raise PydistError(f"loading {path}: {error}") from None

    def fill() -> Mapping[str, Tensor]:
        try:
            loaded = copy()
        except PydistError as error:  # Only a bucket's files can fail while they are copied.
            error.destination = "partial"
            raise
        reader.require_not_rewritten()
        return loaded

    return copy._replace(write=fill)
