"""Slices, joins and flat buffers of chunked tensors, against torch's own on whole tensors."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from pydist.checkpoint.readers.dcp import load_with_whole_tensors
from pydist.checkpoint.readers.mapping import MappedFiles
from pydist.checkpoint.readers.reshaping import FlatBuffer, joined, selected, sliced
from pydist.checkpoint.storage.lookup import stored_path


def test_they_give_what_torch_gives(tmp_path):
    values = torch.arange(200)
    torch.save(list(values.split([1, 0, 6, 17, 3, 50, 123])), tmp_path / "parts.pt")
    buffer = FlatBuffer(joined(load_with_whole_tensors(stored_path(tmp_path / "parts.pt"))))
    maps = MappedFiles()

    @given(st.lists(st.integers(1, 5), max_size=3), st.integers(0, 70), st.data())
    def check(shape, offset, data):
        tensor = buffer.tensor_at(offset, tuple(shape))
        wanted = values[offset : offset + math.prod(shape)].view(shape)
        while True:
            assert maps.whole(tensor, "it").equal(wanted)
            if not wanted.ndim:
                return
            dim = data.draw(st.integers(0, wanted.ndim - 1))
            start = data.draw(st.integers(0, wanted.shape[dim] - 1))
            indices = range(start, wanted.shape[dim], data.draw(st.integers(1, 3)))
            tensor = joined([sliced(tensor, dim, indices), tensor], dim)
            wanted = torch.cat([wanted.index_select(dim, torch.tensor(indices)), wanted], dim)
            assert maps.whole(tensor, "it").equal(wanted)
            index = data.draw(st.integers(0, wanted.shape[dim] - 1))
            tensor, wanted = selected(tensor, dim, index), wanted.select(dim, index)

    check()
