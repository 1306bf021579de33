"""Loads a rank's share of a checkpoint. The files are mapped, so only its own bytes are read."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial

from torch import Tensor

from pydist.core.errors import PydistError, some
from pydist.core.layouts.kinds.unsharded import read_as, rows_read, worth_naming
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import scheme_in
from pydist.shell.checkpoints.contents import Contents
from pydist.shell.checkpoints.folder import PathLike
from pydist.shell.checkpoints.hub import locate
from pydist.shell.checkpoints.pretrained import as_transformers_loads, module_behind
from pydist.shell.checkpoints.readers import contents_of, published
from pydist.shell.sync.own_rank import own_rank
from pydist.tensors.running.unsharded import Source, headers_of, prepare_fill, source_of
from pydist.tensors.warning import warn
from pydist.tensors.weights.binding import Weights


def load_checkpoint(
    path: PathLike,
    layout: Layout,
    *,
    rank: int | None = None,
    into: Weights | None = None,
    only: str | Iterable[str] | None = None,
    progress: bool = False,
    revision: int | str | None = None,
) -> Mapping[str, Tensor]:
    """A rank's tensors from a checkpoint, reading only its bytes. Not collective.

    A transformers model gets what `from_pretrained` would give it. Stored tensors that the model
    has no place for are named in a warning.

    Args:
        path: A Hugging Face, DCP, Megatron or verl folder; one safetensors file; a hub name; or a
            `Publisher`'s place.
        layout: Says how to cut, fuse and cast the stored tensors.
        rank: By default the layout's only rank, or else this process's where that is certain.
        into: A module or mapping to write in place. By default, new flat buffers on the CPU.
        only: Shell-style patterns of the tensors to load.
        progress: Show a bar.
        revision: A published version, by default the newest; or a hub name's branch, tag or commit.

    Raises:
        PydistError: A file is broken, or a tensor is missing or misshapen. Nothing is written.

    Example:
        >>> layout = pydist.layout_of(weights := {"w": torch.arange(4.0)})
        >>> pydist.save_checkpoint("step-1", layout, weights)
        >>> halves = pydist.TorchLayout(model=layout.model, dp=2, fsdp=True)
        >>> pydist.load_checkpoint("step-1", halves, rank=1)["w"]
        tensor([2., 3.])
    """
    contents = published(path, revision)
    contents = contents or contents_of(locate(path, revision=revision), layout.model)
    patterns = None if only is None else [only] if isinstance(only, str) else list(only)
    return prepare_load(contents, path, layout, rank, into, patterns, progress=progress)()


def prepare_load(
    contents: Contents,
    path: PathLike,
    layout: Layout,
    rank: int | None,
    into: Weights | None,
    only: Sequence[str] | None,
    *,
    progress: bool = False,
) -> Callable[[], Mapping[str, Tensor]]:
    """All of a load that can be refused. The result writes the tensors."""
    stored = contents.required_headers(path)
    try:
        rank, patterns = own_rank(layout) if rank is None else rank, only
        source: Source = contents.source
        scheme = scheme_in(contents.config or {})
        reading = read_as(layout, stored, patterns, prefer_live=False, scheme=scheme)
        used: Collection[str] = reading.names.values()
        if not reading.faults:
            contents.hold(rows_read(reading, layout, rank, patterns))
        elif (module := module_behind(layout, into)) is not None:
            layout, full, used = as_transformers_loads(
                module, contents.whole(), layout, rank, into, patterns
            )
            reading, patterns = read_as(layout, headers_of(full), None, prefer_live=False), None
            source = partial(source_of, full)
        if only is None and not reading.faults and (unused := worth_naming(stored.keys() - used)):
            warn(f"{path} holds {some(unused)}, which the model has no place for")
        return prepare_fill(source, reading, layout, rank, into, only=patterns, progress=progress)
    except PydistError as error:
        raise PydistError(f"loading {path}: {error}") from None
