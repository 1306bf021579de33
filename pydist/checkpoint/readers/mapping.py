"""Stored tensors as read-only views of their files, so that only the bytes in use are read.

In a bucket a view has addresses and no contents until its bytes are fetched (storage/maps.py).
`MappedFiles` knows from an address which file is meant. So a caller that has worked out which bytes
of its tensors it will read can fetch just those, whatever the format.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pydist.checkpoint.formats.stored import StoredTensor
from pydist.checkpoint.readers.archives import ArchivedTensor
from pydist.checkpoint.storage.base import in_parallel
from pydist.checkpoint.storage.maps import FileMap, Request, spans_of
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.dtypes import itemsize
from pydist.core.geometry.strided_copy import window_copies
from pydist.core.geometry.views import Ints, indices_by_key

if TYPE_CHECKING:
    from torch import Tensor

    from pydist.checkpoint.readers.chunks import ChunkedTensor


def mapped_file(path: StoredPath) -> FileMap:
    """A whole file as a read-only map."""
    return path.map()


def view_of_stored(file_bytes: NDArray[np.uint8], tensor: StoredTensor) -> "Tensor":
    """A stored tensor as a view of its mapped file."""
    import torch

    _, offset_bytes, shape, dtype_name = tensor
    dtype = getattr(torch, dtype_name)
    numel = math.prod(shape)
    if not numel:  # `frombuffer` refuses to make an empty tensor.
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(file_bytes, dtype=dtype, count=numel, offset=offset_bytes).view(shape)


def addresses_of(tensors: "Iterable[Tensor]") -> Ints:
    """The span of addresses from the first byte to the last of each tensor that has any."""
    ranges = []
    for tensor in tensors:
        if tensor.numel():
            dims = zip(tensor.shape, tensor.stride(), strict=True)
            numel = 1 + sum((size - 1) * stride for size, stride in dims)
            ranges.append(range(tensor.data_ptr(), tensor.data_ptr() + numel * tensor.itemsize))
    return spans_of(ranges)


class MappedFiles:
    """Read-only maps of a checkpoint's files, each made when it is first needed.

    Writing to a view kills the process, so no view ever reaches a user.
    """

    def __init__(self) -> None:
        self._maps: dict[StoredPath, FileMap] = {}

    def __getitem__(self, path: StoredPath) -> FileMap:
        if path not in self._maps:
            self._maps[path] = mapped_file(path)
        return self._maps[path]

    # Views, which have no contents in a bucket until they are fetched.

    def view(self, stored: ArchivedTensor) -> "Tensor":
        """A view of a tensor in a file of any format."""
        import torch

        dtype = getattr(torch, stored.dtype)
        data = self[stored.file].data
        flat = torch.frombuffer(data, dtype=dtype, count=stored.span, offset=stored.offset_bytes)
        return flat.as_strided(stored.shape, stored.strides)

    def views(self, stored: Mapping[str, StoredTensor]) -> "dict[str, Tensor]":
        """Views of tensors in safetensors files."""
        return {name: view_of_stored(self[item.file].data, item) for name, item in stored.items()}

    def _bytes_view(self, stored: ArchivedTensor) -> "Tensor":
        """A tensor may lie at any byte of its file, and torch's kernels take only aligned ones."""
        nbytes = stored.span * itemsize(stored.dtype)
        return self.view(ArchivedTensor(stored.file, stored.offset_bytes, (nbytes,), (1,), "uint8"))

    # Fetching, by address. Addresses that belong to no file in a bucket are passed over.

    def _by_file(self, addresses: Ints) -> Iterator[tuple[FileMap, Ints]]:
        """Each remote file that has any of the spans, with those as offsets in that file."""
        files = [file for file in self._maps.values() if file.is_remote]
        if not files:
            return
        files.sort(key=lambda file: file.data.ctypes.data)
        begins = np.array([file.data.ctypes.data for file in files], np.int64)
        numbers = np.searchsorted(begins, addresses[:, 0], "right") - 1
        for number, rows in indices_by_key(numbers):
            if number >= 0:
                spans = addresses[rows] - begins[number]
                yield files[number], spans[spans[:, 0] < len(files[number].data)]

    def requests_for(self, addresses: Ints) -> list[Request]:
        """Begin to fetch spans of addresses. The caller makes the requests."""
        requests = []
        for file, spans in self._by_file(addresses):
            requests += file.requests_for(spans)
        return requests

    def fetch(self, addresses: Ints) -> None:
        """Fetch spans of addresses, and wait for them."""
        in_parallel(self.requests_for(addresses))

    def release(self, addresses: Ints) -> None:
        """Undo one fetch of these very spans."""
        for file, spans in self._by_file(addresses):
            file.release(spans)

    @contextmanager
    def holding(self, views: "Iterable[Tensor]") -> Iterator[None]:
        """Give views their contents for as long as the block runs."""
        is_remote = any(file.is_remote for file in self._maps.values())
        addresses = addresses_of(views if is_remote else ())
        try:
            self.fetch(addresses)
            yield
        finally:
            self.release(addresses)

    def forget(self) -> None:
        """Let the pages that have been read from a disk go. The maps stay valid."""
        import torch

        from pydist.copy.storage import forget

        for file in self._maps.values():
            if not file.is_remote:
                forget(torch.from_numpy(file.data))

    # Values, for a reader that looks at them itself.

    def tensor(self, stored: ArchivedTensor) -> "Tensor":
        """A view that has its contents for as long as these maps live."""
        view = self.view(stored)
        self.fetch(addresses_of([view]))
        return view

    def data(self, stored: ArchivedTensor) -> "Tensor":
        """The bytes that a tensor spans, which stay for as long as these maps live."""
        view = self._bytes_view(stored)
        self.fetch(addresses_of([view]))
        return view

    def have_same_bytes(self, first: ArchivedTensor, second: ArchivedTensor) -> bool:
        """Compare two tensors that lie alike."""
        from pydist.reshard.executor.unsharded import have_same_bytes

        return have_same_bytes(self._bytes_view(first), self._bytes_view(second), self)

    def whole(self, stored: "ChunkedTensor", name: str) -> "Tensor":
        """Put a tensor together from its chunks, in new memory."""
        import torch

        views = stored.views(name)
        whole = torch.zeros(stored.shape, dtype=getattr(torch, stored.dtype), device="cpu")
        for window, view in views.items():
            data = self._bytes_view(view)
            with self.holding([data]):
                aligned = data.clone().view(whole.dtype)
            chunk = aligned.as_strided(view.shape, view.strides).contiguous()
            for whole_offset, chunk_offset, dims in window_copies(stored.shape, window):
                sizes = [size for size, _, _ in dims]
                whole_strides = [stride for _, stride, _ in dims]
                chunk_strides = [stride for _, _, stride in dims]
                source = chunk.as_strided(sizes, chunk_strides, chunk_offset)
                whole.as_strided(sizes, whole_strides, whole_offset).copy_(source)
        return whole


def map_tensors(stored: Mapping[str, StoredTensor]) -> "dict[str, Tensor]":
    """Views of stored tensors that have their contents. From a bucket, all are fetched at once."""
    maps = MappedFiles()
    tensors = maps.views(stored)
    maps.fetch(addresses_of(tensors.values()))
    return tensors
