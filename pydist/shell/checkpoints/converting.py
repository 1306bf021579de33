"""Rewrites a checkpoint in another dtype or in block FP8, streaming from its mapped files."""

import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from pydist.core.dtypes import CASTABLE, dtype_name
from pydist.core.errors import PydistError
from pydist.core.formats.checkpoint import headers_in, saved_model
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.kinds.unsharded import read_as, whole_layout
from pydist.core.models.block_fp8 import BlockFp8, scheme_in
from pydist.core.models.config import with_dtype
from pydist.core.models.quantized import quantized_model, selection
from pydist.shell.checkpoints.companions import Companions
from pydist.shell.checkpoints.folder import CONFIG, PathLike, file_names, read_folder, reading
from pydist.shell.checkpoints.hub import locate
from pydist.shell.checkpoints.mapping import mapped
from pydist.shell.checkpoints.reading import read_model
from pydist.shell.checkpoints.writing import MAX_FILE_BYTES, Job, write_folder
from pydist.shell.group.channel import collective
from pydist.tensors.copying.storage import forget
from pydist.tensors.running.unsharded import headers_of

_CARRIED = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "LICENSE*", "NOTICE*")
"""A tokenizer's and a processor's files, the generation settings, and a model's own code."""


def _carried(folder: Path) -> tuple[tuple[str, str], ...]:
    files = []
    for name in file_names(folder):
        is_wanted = any(fnmatchcase(name, pattern) for pattern in _CARRIED)
        if is_wanted and name != CONFIG and ".index." not in name and (folder / name).is_file():
            with reading(folder / name):
                files.append((name, (folder / name).read_bytes().decode("latin-1")))
    return tuple(files)


def _refuse_overwriting(sources: Iterable[str], dst: Path) -> None:
    """Links and mounts can make one file a part of both folders."""
    targets = [each for each in dst.glob("*") if each.is_file()]
    for source in sorted(set(sources)):
        for target in filter(Path(source).samefile, targets):
            raise PydistError(
                f"{source} and {target} are the same file; convert into another folder"
            )


def convert(src: PathLike, dst: PathLike, dtype: str | None, scheme: BlockFp8 | None) -> int:
    """Collective. Each rank reads and writes its own files. Returns the number of tensors.

    With neither `dtype` nor `scheme`, every tensor stays as it is.
    """
    with collective(None, "pydist convert") as channel:
        with channel.together() as ballot:
            if (dtype := dtype and dtype_name(dtype)) not in (None, *CASTABLE):
                raise PydistError(f"--dtype must be one of {', '.join(CASTABLE)}; or use --fp8")
            path = locate(src, also=_CARRIED)
            folder = path if path.is_dir() else path.parent
            if folder.resolve() == Path(dst).expanduser().resolve():
                raise PydistError(f"{dst} is the source's own folder; convert into another")
            config, stored = read_folder(path)
            if stored is None:
                raise PydistError(f"{src} has no safetensors file")
            _refuse_overwriting((each.file for each in stored.values()), Path(dst).expanduser())
            plain = TorchLayout(model=read_model(path))
            found = read_as(
                plain, headers_in(stored), None, prefer_live=False, scheme=scheme_in(config or {})
            )
            for fault in found.faults:
                raise PydistError(fault)
            full = mapped(stored)
            tensors = {name: full[key] for name, key in found.names.items()}
            source = whole_layout(found.model, headers_of(tensors), range(channel.size))
            model = saved_model(plain if dtype or scheme else source, dtype, ())
            if scheme:
                model = quantized_model(model, selection(plain.model, scheme), scheme)
            config = with_dtype(config, dtype) if config and dtype else config
            files = _carried(folder) if channel.rank == 0 else ()
            companions = Companions(json.dumps(config) if config else None, files)
            ballot.vote("what to convert", (str(src), str(dst), dtype, scheme))
        ballot.require_same("what to convert")
        job = Job(dst, model, companions, MAX_FILE_BYTES, progress="convert")

        def done_with(names: list[str]) -> None:
            for name in tensors.keys() & names:
                forget(tensors[name])

        write_folder(channel, job, source, tensors, done_with)
    return len(model.shapes)
