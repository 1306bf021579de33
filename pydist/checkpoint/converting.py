"""Rewrites any checkpoint as a Hugging Face folder, streaming from its mapped files.

Every rank opens the source, and so holds all of it without reading any. A conversion is then an
ordinary save from that layout, in which each rank reads only the bytes of the files that it writes.
"""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

from torch import Tensor

from pydist._warnings import collecting_warnings, warn
from pydist.checkpoint.agreement import CheckpointVersion
from pydist.checkpoint.carrying import OTHER_COPIES, carried_files, refuse_other_readers
from pydist.checkpoint.formats.checkpoint import has_table, saved_model, without_quantization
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
from pydist.checkpoint.storage.lookup import find_path, stored_path
from pydist.checkpoint.storage.paths import StoredPath
from pydist.checkpoint.strays import meaningful_strays
from pydist.checkpoint.writers.aux_files import AuxFiles
from pydist.checkpoint.writers.casting import wide_tensors
from pydist.checkpoint.writers.folder import write_folder
from pydist.checkpoint.writers.shards import WriteJob
from pydist.core.dtypes import CASTABLE, dtype_name, usual_dtype
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.kinds.unsharded import Headers, Reading, read_as, worth_naming
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import QUANTIZATION_KEY, SCALE_SUFFIX, BlockFp8, scheme_in
from pydist.core.models.config import with_dtype
from pydist.core.models.function import allowed_names
from pydist.core.models.names import SkipPatterns
from pydist.core.models.quantized import plain_model, quantized_model, weights_to_quantize
from pydist.core.models.spec import ModelSpec, catalog_of, listed_model
from pydist.integrations.transformers.same_function import check_same_function
from pydist.shell.collective import Collective, collective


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
    """Convert a checkpoint, and return the number of tensors written. Collective.

    With neither `dtype` nor `scheme`, every tensor stays as it is.

    Args:
        src: Anything that `load_checkpoint` takes.
        dst: The folder or the bucket's URL to write.
        dtype: Cast floating tensors to this.
        scheme: Quantise to block FP8 in this way.
        revision: A published version, or a hub name's branch, tag or commit.
        model_name: A folder, a config file or a hub name that has the config and the tokenizer.
        entry: Which module, where a DCP folder has several.
        leave_out: Patterns of the stored tensors that are meant to be lost.
        allow_different: Settings in which the source is meant to differ from its config.
        overwrite: Replace a training state, or a model that has tensors which this one lacks.
    """
    target = stored_path(dst)
    allowed = allowed_names(allow_different)
    with collective(None, "pydist convert") as channel:
        with channel.all_or_raise() as ballot:
            if dtype:
                dtype = dtype_name(dtype)
            if dtype not in (None, *CASTABLE):
                raise PydistError(f"--dtype must be one of {', '.join(CASTABLE)}; or use --fp8")
            given = _GivenModel.read(model_name)
            options = revision, model_name, entry, leave_out, allowed, overwrite
            ballot.vote("what to convert", (without_secrets(src), str(dst), dtype, scheme, options))
        ballot.require_same("what to convert")
        opened = _open_on_all_ranks(channel, src, given, revision, entry, allowed)

        with channel.all_or_raise(), collecting_warnings() as remarks:
            _refuse_own_folder(opened, target)
            opened, source = _examine_source(
                opened, src, given, allowed, leave_out, changes_dtype=bool(dtype or scheme)
            )
            reader = opened.reader
            config = _config_to_keep(opened, src, source, given)
            layout, tensors = reader.source(source.reading, range(channel.size))
            reader.require_unchanged()
            model = _model_to_write(layout, source, config, dtype, scheme)

            own_files = reader.aux_files()
            carried = {}
            if own_files is None and channel.rank == 0:
                carried = carried_files(opened, target)
        # All ranks have found the same to warn of, so one says it. A warning may be an error.
        with channel.all_or_raise():
            if channel.rank == 0:
                for remark in remarks:
                    warn(remark)

        # The source's own small files win over those of --model.
        files = {name: data for name, data in given.files.items() if name not in carried}
        files |= own_files or {}
        if config and dtype:
            config = with_dtype(config, dtype)
        aux_files = AuxFiles.of(config or None, files)

        each_wave = partial(_holding_wave, channel, reader, source.reading, tensors, model)
        job = WriteJob(
            model, progress=True, label="convert", each_wave=each_wave, pager=reader.pager
        )
        write_folder(channel, dst, job, layout, tensors, aux_files, carried, overwrite=overwrite)
    return len(model.shapes)


# Opening the source.


class _GivenModel(NamedTuple):
    """The model that `--model` names. It is empty if that option is not given."""

    config: dict[str, object] | None
    """Its config, without any quantisation, which would not be the source's."""
    files: dict[str, bytes]
    """Its tokenizer and its other small files."""
    name: str | None = None

    @classmethod
    def read(cls, name: str | None) -> Self:
        if name is None:
            return cls(None, {})
        path = find_path(name, weights=False, also=SMALL_FILES)
        config_path = path / CONFIG if path.is_dir() else path
        config = without_file_name(read_json(config_path)) or {}
        files = small_files_in(path) if path.is_dir() else {}
        return cls(without_quantization(config), files, name)

    def model(self) -> ModelSpec | None:
        """Its tensors, if a table or transformers knows them."""
        if self.config and has_table(self.config):
            return ModelSpec.from_hf_config(self.config)
        if self.config and self.config.get("model_type"):
            with suppress(PydistError):
                return model_of_config(self.config)
        return None


def _open_on_all_ranks(
    channel: Collective,
    src: PathLike,
    given: _GivenModel,
    revision: str | None,
    entry: str | None,
    allowed: Collection[str],
) -> OpenedCheckpoint:
    """Open the source on rank 0, and then that same version on the other ranks. Collective."""

    def open_at(revision: str | None) -> OpenedCheckpoint:
        return open_checkpoint(
            src,
            given.model(),
            revision=revision,
            entry=entry,
            allow_different=allowed,
            also=["*"],
            but=OTHER_COPIES,
            base=given.name,
        )

    with channel.all_or_raise() as ballot:
        if channel.rank == 0:
            opened = open_at(revision)
            ballot.vote("version", CheckpointVersion.of(opened))
    (version,) = ballot.values("version", CheckpointVersion)
    with channel.all_or_raise():
        if channel.rank != 0:
            opened = open_at(version.revision)
            if not CheckpointVersion.of(opened).is_same(version):
                raise PydistError(
                    f"this rank's {src} is not the one that rank 0 has read; if another process "
                    "saves there, try again, or convert a folder that it has left"
                )
    return opened


def _refuse_own_folder(opened: OpenedCheckpoint, target: StoredPath) -> None:
    """Refuse to write over the source, whose files are read until the very end."""
    folder = opened.folder
    if folder is None:
        return
    if folder.resolved() == target.resolved():
        raise PydistError(f"{target} is the source's own folder; convert into another")

    # Links and mounts can make one file a part of both folders.
    if folder.storage.is_remote or target.storage.is_remote or not target.is_dir():
        return
    target_files = [target / name for name in target.names(hidden=True)]
    target_files = [path for path in target_files if path.is_file()]
    source_files = [path for path in {folder / CONFIG, *opened.reader.files} if path.exists()]
    for source_file in sorted(source_files):
        for target_file in target_files:
            if os.path.samefile(source_file, target_file):
                raise PydistError(
                    f"{source_file} and {target_file} are the same file; "
                    "convert into another folder"
                )


# Working out what the source holds.


class _SourceModel(NamedTuple):
    """The tensors that a conversion reads."""

    known: ModelSpec
    """The model that the source's config describes."""
    extras: Collection[str]
    """The stored tensors that this model lacks, which are converted under their own names."""
    reading: Reading
    """Where the model's tensors and the extras are stored."""


def _examine_source(
    opened: OpenedCheckpoint,
    src: PathLike,
    given: _GivenModel,
    allowed: Collection[str],
    leave_out: Sequence[str],
    *,
    changes_dtype: bool,
) -> tuple[OpenedCheckpoint, _SourceModel]:
    """Settle the source's config, and find which of its tensors are to be converted."""
    own_config = opened.reader.config
    opened = _with_given_config(opened, given, allowed)
    refuse_other_readers(opened, src, changes_dtype=changes_dtype)

    # Only `save_pretrained`'s files are sure to fit the config beside them. A trainer's files have
    # the names of its live modules, wrappers and all, and --model's config may not be theirs.
    reader = opened.reader
    trusts_config = reader.config is own_config and not isinstance(reader, ChunkedReader)
    headers = reader.required_headers(src)
    known = _known_model(opened, src, trusts_config=trusts_config)

    scheme = scheme_in(reader.config or {})
    reading = read_as(TorchLayout(model=known), headers, None, prefer_live=False, scheme=scheme)
    if reading.faults:
        raise PydistError(reading.faults[0])
    reading = reading._replace(widens_scales=changes_dtype)

    unused = headers.keys() - reading.names.values()
    extras = _extras_to_keep(
        reader, src, unused, SkipPatterns(leave_out), trusts_config=trusts_config
    )
    return opened, _SourceModel(known, extras, _reading_with(extras, reading, reader, headers))


def _with_given_config(
    opened: OpenedCheckpoint, given: _GivenModel, allowed: Collection[str]
) -> OpenedCheckpoint:
    """The source with `--model`'s config, if it has none or the two are meant to differ."""
    reader = opened.reader
    if not given.config:
        return opened
    if reader.config is not None:
        sides = "--model", "the source's own config"
        check_same_function(given.config, reader.config, sides=sides, allow_different=allowed)
        if not allowed:
            return opened

    # The dtype and the quantisation are facts about the files, so they stay the source's.
    config = with_dtype(given.config, usual_dtype((reader.headers or {}).values()))
    if reader.config and QUANTIZATION_KEY in reader.config:
        config[QUANTIZATION_KEY] = reader.config[QUANTIZATION_KEY]
    return opened._replace(reader=replace(reader, config=config))


def _known_model(opened: OpenedCheckpoint, src: PathLike, *, trusts_config: bool) -> ModelSpec:
    """The source's model. With no table, only transformers can check an untrusted config."""
    reader = opened.reader
    config = reader.config
    if config and config.get("model_type") and not has_table(config) and not trusts_config:
        with suppress(PydistError):  # transformers is absent, or the model has code of its own.
            return model_of_config(config)
    return model_in(reader, src, is_lone=opened.is_lone)


def _extras_to_keep(
    reader: CheckpointReader,
    src: PathLike,
    unused: Collection[str],
    left_out: SkipPatterns,
    *,
    trusts_config: bool,
) -> list[str]:
    """The `unused` tensors that are converted too. Nothing is lost unless it is `left_out`."""
    lost = [name for name in reader.unread() if not left_out.matches(name)]
    if lost:
        raise PydistError(
            f"{src} holds {abbreviate(lost)}, for which pydist knows no Hugging Face name; if "
            "they are meant to be lost, name them with --leave-out, as in --leave-out 'mtp.*'"
        )
    extras = [name for name in worth_naming(unused) if not left_out.matches(name)]
    strays = meaningful_strays(extras, reader.config, ())
    in_layers = [name for name in strays if re.search(r"\.\d+\.", name)]
    if in_layers and not trusts_config:
        raise PydistError(
            f"{src} holds {abbreviate(in_layers)}, which the config lacks, so the folder would "
            "open as another model; give the config that was trained, or name them with "
            "--leave-out"
        )
    return extras


def _reading_with(
    extras: Collection[str], reading: Reading, reader: CheckpointReader, headers: Headers
) -> Reading:
    """A reading of the model's tensors and of the `extras`, as a plain list of tensors."""
    # Stacked experts and other live forms are written as `save_pretrained` would write them. That
    # takes the model's structure, which a plain list lacks.
    catalog = catalog_of(reading.model)
    live_names = reading.names.keys() - catalog.ids
    if (live_names or catalog.live) and not extras:
        return reading

    names = reading.names | {name: name for name in extras}
    model = listed_model({name: headers[stored_name] for name, stored_name in names.items()})
    config_json = json.dumps(reader.config) if reader.config else None
    model = model.model_copy(update={"config_json": config_json})
    return reading._replace(model=model, names=names)


def _config_to_keep(
    opened: OpenedCheckpoint, src: PathLike, source: _SourceModel, given: _GivenModel
) -> dict[str, object] | None:
    """The source's config, unless it lies beside a lone file and describes another model."""
    if not opened.is_lone or source.known.config_json is not None:
        return opened.reader.config
    if given.config:
        raise PydistError(f"{src} does not hold the model that --model describes")
    return None


# Writing.


def _model_to_write(
    layout: Layout,
    source: _SourceModel,
    config: Mapping[str, object] | None,
    dtype: str | None,
    scheme: BlockFp8 | None,
) -> ModelSpec:
    """The tensors that the new files hold. Any cast or quantisation starts from plain values."""
    if dtype or scheme:
        layout = TorchLayout(model=plain_model(layout.model, source.known.dtype))
    wide = wide_tensors(config, layout.model.shapes, dtype) if dtype else ()
    model = saved_model(layout, dtype, (), wide)
    return _quantized(model, source, scheme) if scheme else model


def _quantized(model: ModelSpec, source: _SourceModel, scheme: BlockFp8) -> ModelSpec:
    """The model with block FP8 for those of the scheme's weights that engines can read so."""
    require_readers(json.loads(source.known.config_json or "{}").get("model_type"))
    chosen = weights_to_quantize(source.known, scheme)
    chosen += like_other_layers(source.extras, chosen, scheme)
    names, remark = safely_quantizable(model, chosen, scheme)
    if remark:
        warn(remark)
    ties = {alias: name for alias, name in source.known.tied.items() if alias not in model.shapes}
    headers = {name: (shape, model.dtype_of(name)) for name, shape in model.shapes.items()}
    return quantized_model(listed_model(headers, ties), names, scheme)


@contextmanager
def _holding_wave(
    channel: Collective,
    reader: CheckpointReader,
    reading: Reading,
    tensors: Mapping[str, Tensor],
    model: ModelSpec,
    names: list[str],
) -> Iterator[None]:
    """Have the reader hold the tensors that one wave writes, and release them afterwards.

    A tensor that is stored in another form than it is written in has no one wave, and is held in
    all of them.
    """
    weights = {name.removesuffix(SCALE_SUFFIX) for name in names}
    wanted = []
    for name, stored_name in reading.names.items():
        weight = name.removesuffix(SCALE_SUFFIX)
        if weight in weights or weight not in model.shapes:
            wanted.append(stored_name)
    reader.hold(dict.fromkeys(wanted))
    yield
    reader.done_with({name: tensors[name] for name in names if name in tensors})
    with channel.all_or_raise():
        reader.require_not_rewritten()
