"""Rewrites any checkpoint as a Hugging Face folder, streaming from its mapped files."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from pydist.core.dtypes import CASTABLE, dtype_name, usual_dtype
from pydist.core.errors import PydistError, some
from pydist.core.formats.checkpoint import has_table, saved_model
from pydist.core.formats.fp8_readers import like_other_layers, readable, require_readers
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.kinds.unsharded import (
    Reading,
    read_as,
    worth_naming,
)
from pydist.core.models.block_fp8 import CONFIG_KEY, SCALE, BlockFp8, scheme_in
from pydist.core.models.config import with_dtype
from pydist.core.models.quantized import plain_model, quantized_model, selection
from pydist.core.models.spec import ModelSpec, catalog_of, listed_model
from pydist.shell.checkpoints.casting import wide_tensors
from pydist.shell.checkpoints.companions import Companions
from pydist.shell.checkpoints.contents import Contents
from pydist.shell.checkpoints.folder import (
    CONFIG,
    SMALL_FILES,
    PathLike,
    read_json,
    small_files_in,
    without_file_name,
)
from pydist.shell.checkpoints.hub import locate
from pydist.shell.checkpoints.readers import contents_of, published
from pydist.shell.checkpoints.reading import model_in
from pydist.shell.checkpoints.review import old_weights_in
from pydist.shell.checkpoints.writing import Job, folder_to_save, write_folder
from pydist.shell.group.channel import collective
from pydist.tensors.warning import collecting_warnings, warn

_OTHER_COPIES = (
    *("pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "consolidated*", "*.gguf"),
    *("original/*", "onnx/*", "openvino/*", "coreml/*", "metal/*", "checkpoint-*/*"),
    "training-state-*/*",
)
"""The same weights in other formats, or of other steps. Some readers would prefer them."""


def _files_in(folder: Path, but: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        above = {each.resolve() for each in (Path(parent), *Path(parent).parents, but)}
        folders[:] = [x for x in folders if x[0] != "." and Path(parent, x).resolve() not in above]
        paths = (Path(parent, name) for name in sorted(names) if name[0] != ".")
        yield from (str(path.relative_to(folder)) for path in paths if path.is_file())


def _carried(path: Path, files: Set[Path], dst: Path) -> dict[str, Path]:
    """Every file but the weights and their config. A lone file's neighbours may be other models."""
    folder = path if path.is_dir() else path.parent
    rewritten = {*files, folder / CONFIG}
    names = [x for x in _files_in(folder, dst) if folder / x not in rewritten]
    names = [x for x in names if "/" in x or not x.endswith(".safetensors.index.json")]
    unwanted = [*_OTHER_COPIES, "model.safetensors", "model-*.safetensors"]
    unwanted += () if path.is_dir() else ("*.safetensors", "*.bin", "*.pt", "*/*")
    if left := [name for name in names if any(fnmatchcase(name, x) for x in unwanted)]:
        warn(f"{some(left)} will not be carried over, as other weights than those converted")
    return {name: folder / name for name in names if name not in left}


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
    """What its config describes."""
    extras: Collection[str]
    reading: Reading
    """Of those and the extras."""


def _source(contents: Contents, src: PathLike, *, is_lone: bool, widens_scales: bool) -> _Source:
    config, headers = contents.config, contents.required_headers(src)
    with collecting_warnings():  # Of the extras, which are carried.
        plain = TorchLayout(model=model_in(contents, src, is_lone=is_lone))
    found = read_as(plain, headers, None, prefer_live=False, scheme=scheme_in(config or {}))
    for fault in found.faults:
        raise PydistError(fault)
    found = found._replace(widens_scales=widens_scales)
    extras = worth_naming(headers.keys() - found.names.values())
    if not extras and found.names.keys() - catalog_of(found.model).ids:  # Experts are stacked.
        return _Source(plain.model, extras, found)
    names = found.names | dict(zip(extras, extras, strict=True))
    model = listed_model({name: headers[key] for name, key in names.items()})
    model = model.model_copy(update={"config_json": json.dumps(config) if config else None})
    return _Source(plain.model, extras, found._replace(model=model, names=names))


def _quantized(model: ModelSpec, source: _Source, scheme: BlockFp8) -> ModelSpec:
    require_readers(json.loads(source.known.config_json or "{}").get("model_type"))
    chosen = selection(source.known, scheme)
    chosen += like_other_layers(source.extras, chosen, scheme)
    names, remark = readable(model, chosen, scheme)
    if remark:
        warn(remark)
    ties = {alias: x for alias, x in source.known.tied.items() if alias not in model.shapes}
    tensors = {name: (shape, model.dtype_of(name)) for name, shape in model.shapes.items()}
    return quantized_model(listed_model(tensors, ties), names, scheme)


def _open(
    src: PathLike, target: Path, revision: str | None, config: dict[str, object] | None
) -> tuple[Contents, Path | None]:
    """With the path, unless it is a published version."""
    if contents := published(src, revision):
        return contents, None
    path = locate(src, revision=revision, also=["*"], but=_OTHER_COPIES)
    folder = path if path.is_dir() else path.parent
    if folder.resolve() == target.resolve():
        raise PydistError(f"{target} is the source's own folder; convert into another")
    contents = contents_of(
        path, ModelSpec.from_hf_config(config) if config and has_table(config) else None
    )
    _refuse_overwriting([folder / CONFIG, *contents.files], target)
    return contents, path


def _model_files(name: str | None) -> tuple[dict[str, object] | None, dict[str, bytes]]:
    """A model's config and its other small files. The config's quantisation is not the source's."""
    if name is None:
        return None, {}
    path = locate(name, weights=False, also=SMALL_FILES)
    config = without_file_name(read_json(path / CONFIG if path.is_dir() else path)) or {}
    config.pop(CONFIG_KEY, None)
    return config, small_files_in(path) if path.is_dir() else {}


@contextmanager
def _holding(
    contents: Contents,
    reading: Reading,
    tensors: Mapping[str, Tensor],
    model: ModelSpec,
    names: list[str],
) -> Iterator[None]:
    """For one wave. What is stored in another form than it is written in stays throughout."""
    weights = {name.removesuffix(SCALE) for name in names}
    spelled = {x: x.removesuffix(SCALE) for x in reading.names}
    wanted = (x for x, its in spelled.items() if its in weights or its not in model.shapes)
    contents.hold({reading.names[name]: None for name in wanted})
    yield
    contents.done_with({name: tensors[name] for name in names if name in tensors})


def convert(
    src: PathLike,
    dst: PathLike,
    dtype: str | None,
    scheme: BlockFp8 | None,
    revision: str | None = None,
    model_name: str | None = None,
) -> int:
    """Collective. Each rank reads and writes its own files. Returns the number of tensors.

    With neither `dtype` nor `scheme`, every tensor stays as it is.
    """
    target = folder_to_save(dst)
    with collective(None, "pydist convert") as channel:
        with channel.together() as ballot, collecting_warnings() as remarks:
            if (dtype := dtype and dtype_name(dtype)) not in (None, *CASTABLE):
                raise PydistError(f"--dtype must be one of {', '.join(CASTABLE)}; or use --fp8")
            given, its_files = _model_files(model_name)
            contents, path = _open(src, target, revision, given)
            if given and contents.config is None:
                usual = usual_dtype((contents.headers or {}).values())
                contents = replace(contents, config=with_dtype(given, usual))
            is_lone = bool(path and not path.is_dir() and path.name != CONFIG)
            source = _source(contents, src, is_lone=is_lone, widens_scales=bool(dtype or scheme))
            config, files = contents.config, contents.companions()
            layout, tensors = contents.source(source.reading, range(channel.size))
            plain = (
                TorchLayout(model=plain_model(layout.model, source.known.dtype))
                if dtype or scheme
                else layout
            )
            wide = wide_tensors(config, plain.model.shapes, dtype) if dtype else ()
            model = saved_model(plain, dtype, (), wide)
            model = _quantized(model, source, scheme) if scheme else model
            config = with_dtype(config, dtype) if config and dtype else config
            carried = (
                _carried(path, contents.files, target)
                if path and files is None and channel.rank == 0
                else {}
            )
            for remark in old_weights_in(target):
                warn(remark)
            version = contents.revision() or revision
            ballot.vote("what to convert", (str(src), version, str(dst), dtype, scheme))
        ballot.require_same("what to convert")
        with channel.together():
            for remark in remarks if channel.rank == 0 else ():
                warn(remark)
        small = {name: x for name, x in its_files.items() if name not in carried}
        small |= files or {}
        texts = tuple((name, data.decode("latin-1")) for name, data in small.items())
        companions = Companions(json.dumps(config) if config else None, texts)
        each_wave = partial(_holding, contents, source.reading, tensors, model)
        job = Job(model, progress="convert", each_wave=each_wave)
        write_folder(channel, dst, job, layout, tensors, companions, carried)
    return len(model.shapes)
