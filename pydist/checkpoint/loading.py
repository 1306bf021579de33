"""Loads a rank's share of a checkpoint. The files are mapped, so only its own bytes are read."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from pydist.checkpoint.agreement import require_one_version
from pydist.checkpoint.formats.file_names import ADAPTER_CONFIG
from pydist.checkpoint.pretrained import as_transformers_loads, module_behind
from pydist.checkpoint.readers.base import CheckpointReader
from pydist.checkpoint.readers.dispatch import ATTEMPTS, OpenedCheckpoint, open_checkpoint
from pydist.checkpoint.storage.base import PathLike
from pydist.checkpoint.storage.stamps import changed_files
from pydist.checkpoint.strays import refuse_strays
from pydist.core.errors import PydistError
from pydist.core.layouts.kinds.unsharded import read_as, rows_read
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import scheme_in
from pydist.core.models.function import allowed_names, settings_of
from pydist.core.models.skipping import Skip
from pydist.integrations.transformers.same_function import check_same_function, config_text
from pydist.reshard.executor.unsharded import Source, headers_of, prepare_fill, source_of
from pydist.weights.binding.binding import Weights
from pydist.weights.binding.modules import pretrained_in
from pydist.weights.own_rank import own_rank


def load_checkpoint(
    path: PathLike,
    layout: Layout,
    *,
    rank: int | None = None,
    into: Weights | None = None,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] = (),
    progress: bool = False,
    revision: int | str | None = None,
    entry: str | None = None,
    allow_different: str | Iterable[str] = (),
) -> Mapping[str, Tensor]:
    """A rank's tensors from a checkpoint, reading only its bytes. Not collective.

    A transformers model gets what `from_pretrained` would give it. No rank waits for another, but a
    rank is refused if the checkpoint has changed since another rank of the layout loaded it.

    Args:
        path: A Hugging Face, DCP, Megatron or verl folder; one safetensors file; a hub name; or a
            `Publisher`'s place.
        layout: Says how to cut, fuse and cast the stored tensors.
        rank: By default the layout's only rank, or else this process's where that is certain.
        into: A module or mapping to write in place. By default, new flat buffers on the CPU.
        only: Shell-style patterns of the tensors to load.
        skip: Patterns of stored tensors that the model has no place for, and is meant to lack.
            Prediction layers, and a head beside a base model, need none.
        progress: Show a bar.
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
    patterns = None
    if only is not None:
        patterns = [only] if isinstance(only, str) else list(only)
    skipped = Skip(skip).patterns
    allowed = allowed_names(allow_different)
    if patterns is not None or skipped:
        # The caller has said which tensors to leave out, and those may be whole layers.
        allowed += ("num_hidden_layers",)

    attempts_left = ATTEMPTS
    while True:
        opened = open_checkpoint(
            path, layout.model, revision=revision, entry=entry, allow_different=allowed
        )
        contents = opened.contents
        _refuse_adapter(opened, path, skipped)
        try:
            fill = prepare_load(
                contents, path, layout, rank, into, patterns, skip=skipped, progress=progress
            )
            break
        except PydistError:
            # If a save has landed meanwhile, its checkpoint is the one to load.
            attempts_left -= 1
            if not attempts_left or not changed_files(contents.stamps):
                raise

    check_loaded_function(contents, layout, into, allowed, is_lone=opened.is_lone)
    require_one_version(opened, path, revision, layout, own_rank(layout) if rank is None else rank)
    return fill()


def _refuse_adapter(opened: OpenedCheckpoint, path: PathLike, skip: Sequence[str]) -> None:
    """Refuse a folder that has a model and an adapter, to which `from_pretrained` applies both."""
    if opened.path is None or opened.is_lone or not (opened.path / ADAPTER_CONFIG).is_file():
        return
    is_the_adapter = all(file.name.startswith("adapter_") for file in opened.contents.files)
    if not is_the_adapter and not Skip(skip).matches(ADAPTER_CONFIG):
        raise PydistError(
            f"{path} has a peft adapter beside its model, which from_pretrained would apply and "
            "pydist would not; save the model after merge_and_unload(), or pass "
            f"skip={ADAPTER_CONFIG!r} to load it without the adapter"
        )


def check_loaded_function(
    contents: CheckpointReader,
    layout: Layout,
    into: Weights | None,
    allow_different: Collection[str],
    *,
    is_lone: bool = False,
) -> None:
    """Refuse a model whose config makes another function of these weights than the checkpoint's."""
    module = pretrained_in(into)
    text = layout.model.config_json if module is None else config_text(module.config)
    if not text or not contents.config:
        return
    ours = json.loads(text)
    theirs: Mapping[str, Any] = contents.config

    if ours.get("model_type") != theirs.get("model_type"):
        # The model may be one tower of the checkpoint's.
        parts = [part for part in theirs.values() if isinstance(part, Mapping)]
        towers = [part for part in parts if part.get("model_type", "") == ours.get("model_type")]
        if len(towers) == 1:
            theirs = towers[0]
        elif is_lone:
            return  # The config beside the file is another model's.

    # Configs that state the same need no defaults, and so no import of transformers.
    if settings_of(ours) != settings_of(theirs):
        # An encoder's class turns this off by itself.
        allowed = (*allow_different, "is_encoder_decoder")
        check_same_function(
            text, theirs, sides=("the model", "the checkpoint"), allow_different=allowed
        )


def prepare_load(
    contents: CheckpointReader,
    path: PathLike,
    layout: Layout,
    rank: int | None,
    into: Weights | None,
    only: Sequence[str] | None,
    *,
    skip: Sequence[str] = (),
    progress: bool = False,
) -> Callable[[], Mapping[str, Tensor]]:
    """All of a load that can be refused. The result writes the tensors."""
    stored = contents.required_headers(path)
    model, patterns = layout.model, only
    try:
        rank = own_rank(layout) if rank is None else rank
        source: Source = contents.source
        scheme = scheme_in(contents.config or {})
        reading = read_as(layout, stored, patterns, prefer_live=False, scheme=scheme)
        used: Collection[str] = reading.names.values()
        if not reading.faults:
            contents.hold(rows_read(reading, layout, rank, patterns))
        elif (module := module_behind(layout, into)) is not None:
            # The files have other names or forms, which transformers' loader may know.
            layout, full, used = as_transformers_loads(
                module, contents.whole(), layout, rank, into, patterns
            )
            reading = read_as(layout, headers_of(full), None, prefer_live=False)
            source, patterns = partial(source_of, full), None
        if only is None and not reading.faults:
            refuse_strays(stored, used, contents.config, model, into, skip)
        copy = prepare_fill(source, reading, layout, rank, into, only=patterns, progress=progress)
        contents.require_unchanged()
    except PydistError as error:
        raise PydistError(f"loading {path}: {error}") from None

    def fill() -> Mapping[str, Tensor]:
        tensors = copy()
        contents.require_not_rewritten()
        return tensors

    return fill
