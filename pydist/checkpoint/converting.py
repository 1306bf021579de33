"""Rewrites any checkpoint as a Hugging Face folder, streaming from its mapped files."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from pydist._warnings import collecting_warnings, warn
from pydist.checkpoint.agreement import CheckpointVersion
from pydist.checkpoint.carrying import OTHER_COPIES, carried_files, refuse_other_readers
from pydist.checkpoint.formats.checkpoint import has_table, saved_model
from pydist.checkpoint.formats.file_names import CONFIG, SMALL_FILES
from pydist.checkpoint.formats.fp8_readers import (
    like_other_layers,
    require_readers,
    safely_quantizable,
)
from pydist.checkpoint.formats.urls import without_secrets
from pydist.checkpoint.readers.base import CheckpointReader
from pydist.checkpoint.readers.chunked_reader import ChunkedReader
from pydist.checkpoint.readers.dispatch import OpenedCheckpoint, open_checkpoint
from pydist.checkpoint.readers.huggingface import read_json, small_files_in, without_file_name
from pydist.checkpoint.readers.reading import model_in, model_of_config
from pydist.checkpoint.storage.base import PathLike
from pydist.checkpoint.storage.lookup import locate
from pydist.checkpoint.strays import meaningful
from pydist.checkpoint.writers.aux_files import AuxFiles
from pydist.checkpoint.writers.casting import wide_tensors
from pydist.checkpoint.writers.folder import folder_to_save, write_folder
from pydist.checkpoint.writers.shards import WriteJob
from pydist.core.dtypes import CASTABLE, dtype_name, usual_dtype
from pydist.core.errors import PydistError, some
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.kinds.unsharded import Reading, read_as, worth_naming
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import CONFIG_KEY, SCALE, BlockFp8, scheme_in
from pydist.core.models.config import with_dtype
from pydist.core.models.function import allowed_names
from pydist.core.models.quantized import plain_model, quantized_model, selection
from pydist.core.models.skipping import Skip
from pydist.core.models.spec import ModelSpec, catalog_of, listed_model
from pydist.integrations.transformers.same_function import check_same_function
from pydist.shell.channel import Collective, collective


def _refuse_overwriting(sources: Iterable[Path], dst: Path) -> None:
    """Links and mounts can make one file a part of both folders."""
    targets = [each for each in dst.glob("*") if each.is_file()]
    for source in sorted(filter(Path.exists, set(sources))):
        for target in filter(source.samefile, targets):
            raise PydistError(
                f"{source} and {target} are the same file; convert into another folder"
            )


class _Source(NamedTuple):
    known: ModelSpec
    """The model that the source's config describes."""
    extras: Collection[str]
    """The stored tensors that this model lacks, which are carried as they are."""
    reading: Reading
    """Of the model's tensors and the extras."""


def _known_model(opened: OpenedCheckpoint, src: PathLike, *, is_configs_own: bool) -> ModelSpec:
    """The source's model. `is_configs_own` says that the tensors were saved by `save_pretrained`.

    A trainer's files have the names of its live modules, wrappers and all, and a config that came
    from elsewhere may not be theirs. Without a table, only transformers can tell.
    """
    config = opened.contents.config
    if config and config.get("model_type") and not has_table(config) and not is_configs_own:
        try:
            return model_of_config(config)
        except PydistError:
            pass  # transformers is absent, or the model has code of its own.
    return model_in(opened.contents, src, is_lone=opened.is_lone)


def _source(
    opened: OpenedCheckpoint,
    src: PathLike,
    leave_out: Sequence[str],
    *,
    is_configs_own: bool,
    widens_scales: bool,
) -> _Source:
    contents = opened.contents
    config, headers = contents.config, contents.required_headers(src)
    known = _known_model(opened, src, is_configs_own=is_configs_own)
    scheme = scheme_in(config or {})
    reading = read_as(TorchLayout(model=known), headers, None, prefer_live=False, scheme=scheme)
    for fault in reading.faults:
        raise PydistError(fault)
    reading = reading._replace(widens_scales=widens_scales)

    left_out = Skip(leave_out)

    def kept(names: Iterable[str]) -> list[str]:
        return [name for name in names if not left_out.matches(name)]

    if lost := kept(contents.unread()):
        raise PydistError(
            f"{src} holds {some(lost)}, for which pydist knows no Hugging Face name; if they are "
            "meant to be lost, name them with --leave-out, as in --leave-out 'mtp.*'"
        )
    extras = kept(worth_naming(headers.keys() - reading.names.values()))
    in_layers = [name for name in meaningful(extras, config, ()) if re.search(r"\.\d+\.", name)]
    if in_layers and not is_configs_own:
        raise PydistError(
            f"{src} holds {some(in_layers)}, which the config lacks, so the folder would open as "
            "another model; give the config that was trained, or name them with --leave-out"
        )

    # Stacked experts and other live forms are written as `save_pretrained` would write them.
    live_names = reading.names.keys() - catalog_of(reading.model).ids
    is_live = bool(live_names or catalog_of(reading.model).live)
    if is_live and not extras:
        return _Source(known, extras, reading)
    names = reading.names | {name: name for name in extras}
    model = listed_model({name: headers[key] for name, key in names.items()})
    model = model.model_copy(update={"config_json": json.dumps(config) if config else None})
    return _Source(known, extras, reading._replace(model=model, names=names))


def _quantized(model: ModelSpec, source: _Source, scheme: BlockFp8) -> ModelSpec:
    require_readers(json.loads(source.known.config_json or "{}").get("model_type"))
    chosen = selection(source.known, scheme)
    chosen += like_other_layers(source.extras, chosen, scheme)
    names, remark = safely_quantizable(model, chosen, scheme)
    if remark:
        warn(remark)
    ties = {alias: x for alias, x in source.known.tied.items() if alias not in model.shapes}
    tensors = {name: (shape, model.dtype_of(name)) for name, shape in model.shapes.items()}
    return quantized_model(listed_model(tensors, ties), names, scheme)


class _Given(NamedTuple):
    """What `--model` names."""

    config: dict[str, object] | None
    """Without its quantisation, which is not the source's."""
    files: dict[str, bytes]
    """The tokenizer and the other small files."""

    @classmethod
    def read(cls, name: str | None) -> "_Given":
        if name is None:
            return cls(None, {})
        path = locate(name, weights=False, also=SMALL_FILES)
        config = without_file_name(read_json(path / CONFIG if path.is_dir() else path)) or {}
        config.pop(CONFIG_KEY, None)
        return cls(config, small_files_in(path) if path.is_dir() else {})


def _open(
    channel: Collective,
    src: PathLike,
    given: _Given,
    revision: str | None,
    entry: str | None,
    allowed: Collection[str],
) -> OpenedCheckpoint:
    """Collective. Rank 0 opens the source first, and the others take the version that it found."""

    def open_at(revision: str | None) -> OpenedCheckpoint:
        config = given.config
        model = ModelSpec.from_hf_config(config) if config and has_table(config) else None
        return open_checkpoint(
            src,
            model,
            revision=revision,
            entry=entry,
            allow_different=allowed,
            also=["*"],
            but=OTHER_COPIES,
        )

    with channel.all_or_raise() as ballot:
        if channel.rank == 0:
            opened = open_at(revision)
            ballot.vote("version", CheckpointVersion.of(opened))
    (first,) = ballot.values("version", CheckpointVersion)
    with channel.all_or_raise():
        if channel.rank != 0:
            opened = open_at(first.revision)
            if not CheckpointVersion.of(opened).is_same(first):
                raise PydistError(
                    f"this rank's {src} is not the one that rank 0 has read; if another process "
                    "saves there, try again, or convert a folder that it has left"
                )
    return opened


def _with_given_config(
    opened: OpenedCheckpoint, given: _Given, allowed: Collection[str]
) -> OpenedCheckpoint:
    """The source with `--model`'s config, if it has none or the two are meant to differ."""
    contents = opened.contents
    if not given.config:
        return opened
    if contents.config is not None:
        sides = "--model", "the source's own config"
        check_same_function(given.config, contents.config, sides=sides, allow_different=allowed)
        if not allowed:
            return opened

    config = with_dtype(given.config, usual_dtype((contents.headers or {}).values()))
    if contents.config and CONFIG_KEY in contents.config:
        config[CONFIG_KEY] = contents.config[CONFIG_KEY]
    return opened._replace(contents=replace(contents, config=config))


def _refuse_own_folder(opened: OpenedCheckpoint, target: Path) -> None:
    if opened.path is None:
        return
    folder = opened.path if opened.path.is_dir() else opened.path.parent
    if folder.resolve() == target.resolve():
        raise PydistError(f"{target} is the source's own folder; convert into another")
    _refuse_overwriting([folder / CONFIG, *opened.contents.files], target)


def _model_to_write(
    layout: Layout,
    source: _Source,
    config: Mapping[str, object] | None,
    dtype: str | None,
    scheme: BlockFp8 | None,
) -> ModelSpec:
    if dtype or scheme:
        layout = TorchLayout(model=plain_model(layout.model, source.known.dtype))
    wide = wide_tensors(config, layout.model.shapes, dtype) if dtype else ()
    model = saved_model(layout, dtype, (), wide)
    return _quantized(model, source, scheme) if scheme else model


@contextmanager
def _holding(
    channel: Collective,
    contents: CheckpointReader,
    reading: Reading,
    tensors: Mapping[str, Tensor],
    model: ModelSpec,
    names: list[str],
) -> Iterator[None]:
    """For one wave. What is stored in another form than it is written in stays throughout."""
    weights = {name.removesuffix(SCALE) for name in names}
    wanted = []
    for name, stored_name in reading.names.items():
        weight = name.removesuffix(SCALE)
        if weight in weights or weight not in model.shapes:
            wanted.append(stored_name)
    contents.hold(dict.fromkeys(wanted))
    yield
    contents.done_with({name: tensors[name] for name in names if name in tensors})
    with channel.all_or_raise():
        contents.require_not_rewritten()


def convert(
    src: PathLike,
    dst: PathLike,
    dtype: str | None,
    scheme: BlockFp8 | None,
    revision: str | None = None,
    model_name: str | None = None,
    *,
    entry: str | None = None,
    leave_out: Sequence[str] = (),
    allow_different: Iterable[str] = (),
    overwrite: bool = False,
) -> int:
    """Collective. Each rank reads and writes its own files. Returns the number of tensors.

    With neither `dtype` nor `scheme`, every tensor stays as it is.
    """
    target = folder_to_save(dst)
    allowed = allowed_names(allow_different)
    with collective(None, "pydist convert") as channel:
        with channel.all_or_raise() as ballot:
            dtype = dtype and dtype_name(dtype)
            if dtype not in (None, *CASTABLE):
                raise PydistError(f"--dtype must be one of {', '.join(CASTABLE)}; or use --fp8")
            given = _Given.read(model_name)
            options = revision, model_name, entry, leave_out, allowed, overwrite
            ballot.vote("what to convert", (without_secrets(src), str(dst), dtype, scheme, options))
        ballot.require_same("what to convert")
        opened = _open(channel, src, given, revision, entry, allowed)

        with channel.all_or_raise(), collecting_warnings() as remarks:
            _refuse_own_folder(opened, target)
            own_config = opened.contents.config
            opened = _with_given_config(opened, given, allowed)
            contents, config = opened.contents, opened.contents.config
            changes_dtype = bool(dtype or scheme)
            refuse_other_readers(opened, src, changes_dtype=changes_dtype)

            is_configs_own = config is own_config and not isinstance(contents, ChunkedReader)
            source = _source(
                opened, src, leave_out, is_configs_own=is_configs_own, widens_scales=changes_dtype
            )
            if opened.is_lone and source.known.config_json is None:
                if given.config:
                    raise PydistError(f"{src} does not hold the model that --model describes")
                config = None  # The config beside the file is another model's.
            layout, tensors = contents.source(source.reading, range(channel.size))
            contents.require_unchanged()
            model = _model_to_write(layout, source, config, dtype, scheme)

            own_files, carried = contents.companions(), {}
            if own_files is None and channel.rank == 0:
                carried = carried_files(opened, target)
        with channel.all_or_raise():
            for remark in remarks if channel.rank == 0 else ():
                warn(remark)

        files = {name: data for name, data in given.files.items() if name not in carried}
        files |= own_files or {}
        texts = tuple((name, data.decode("latin-1")) for name, data in files.items())
        config = with_dtype(config, dtype) if config and dtype else config
        companions = AuxFiles(json.dumps(config) if config else None, texts)
        each_wave = partial(_holding, channel, contents, source.reading, tensors, model)
        job = WriteJob(model, progress="convert", each_wave=each_wave)
        write_folder(channel, dst, job, layout, tensors, companions, carried, overwrite=overwrite)
    return len(model.shapes)
