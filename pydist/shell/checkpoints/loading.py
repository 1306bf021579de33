"""Loads a rank's share of a checkpoint. The files are mapped, so only its own bytes are read."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial

from torch import Tensor

from pydist.core.errors import PydistError, some
from pydist.core.layouts.kinds.unsharded import read_as, worth_naming
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import scheme_in
from pydist.shell.checkpoints.folder import PathLike
from pydist.shell.checkpoints.hub import locate
from pydist.shell.checkpoints.pretrained import as_transformers_loads, module_behind
from pydist.shell.checkpoints.readers import contents_of
from pydist.shell.sync.own_rank import own_rank
from pydist.tensors.running.unsharded import Source, fill, headers_of, source_of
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
    revision: str | None = None,
) -> Mapping[str, Tensor]:
    """A rank's tensors from a safetensors checkpoint, reading only its bytes. Not collective.

    A transformers model gets what `from_pretrained` would give it. Stored tensors that the model
    has no place for are named in a warning.

    Args:
        path: A folder, one safetensors file or a hub name.
        layout: Says how to cut, fuse and cast the stored tensors.
        rank: By default the layout's only rank, or else this process's where that is certain.
        into: A module or mapping to write in place. By default, new flat buffers on the CPU.
        only: Shell-style patterns of the tensors to load.
        progress: Show a bar.
        revision: For a hub name: a branch, a tag or a commit.

    Raises:
        PydistError: A file is broken, or a tensor is missing or misshapen. Nothing is written.

    Example:
        >>> layout = pydist.layout_of(weights := {"w": torch.arange(4.0)})
        >>> pydist.save_checkpoint("step-1", layout, weights)
        >>> halves = pydist.TorchLayout(model=layout.model, dp=2, fsdp=True)
        >>> pydist.load_checkpoint("step-1", halves, rank=1)["w"]
        tensor([2., 3.])
    """
    contents = contents_of(locate(path, revision=revision))
    if (stored := contents.headers) is None:
        raise PydistError(f"{path} has no safetensors file")
    patterns = None if only is None else [only] if isinstance(only, str) else list(only)
    try:
        rank = own_rank(layout) if rank is None else rank
        source: Source = contents.source
        scheme = scheme_in(contents.config or {})
        reading = read_as(layout, stored, patterns, prefer_live=False, scheme=scheme)
        used: Collection[str] = reading.names.values()
        if reading.faults and (module := module_behind(layout, into)) is not None:
            layout, full, used = as_transformers_loads(
                module, contents.whole(), layout, rank, into, patterns
            )
            reading, patterns = read_as(layout, headers_of(full), None, prefer_live=False), None
            source = partial(source_of, full)
        if only is None and not reading.faults and (unused := worth_naming(stored.keys() - used)):
            message = f"{path} holds {some(unused)}, which the model has no place for"
            warn(message)
        return fill(source, reading, layout, rank, into, only=patterns, progress=progress)
    except PydistError as error:
        raise PydistError(f"loading {path}: {error}") from None
