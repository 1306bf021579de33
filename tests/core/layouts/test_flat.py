"""A flat shard's pieces are those elements of the whole live tensor that lie in its range."""

import math
import pickle
import random

import numpy as np
import pytest
import torch

import pydist
from pydist.core.geometry.flat_cuts import FlatCut, pieces_in_ranges, range_in_shard
from pydist.core.geometry.pieces import Pieces
from pydist.core.layouts.kinds.live import LiveEntry, live_layout, stored_model_of, with_live_form
from pydist.weights.describing import describe
from tests.models import assert_same, expected, fitting_config, transformers_model, weights


def flat_layout(entries: tuple[LiveEntry, ...], parts, start):
    """All the entries end to end in one buffer, after a gap of `start`."""
    starts = {}
    for entry in entries:
        if not entry.tied_to:
            starts[entry.name] = start
            start += math.prod(entry.shape)
    shard_numel = -(-start // parts)
    cuts = {x.name: FlatCut(0, parts, shard_numel, starts[x.tied_to or x.name]) for x in entries}
    table = [entry._replace(flat_cut=cuts[entry.name]) for entry in entries]
    by_name = {entry.name: entry for entry in table}
    model = with_live_form(stored_model_of(by_name), by_name)
    return live_layout({rank: (0, (rank,)) for rank in range(parts)}, [table], model), cuts


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "gpt2"])
def test_pieces_are_ranges_of_the_live_tensors(model_type):
    module = transformers_model(fitting_config(model_type, tie_word_embeddings=True))
    whole_layout = pydist.layout_of(module)
    full = weights(whole_layout.model)
    live = expected(full, whole_layout, 0)
    generator = random.Random(0)
    for parts in (1, 3, 23):
        layout, cuts = flat_layout(describe(module).entries, parts, generator.randrange(100))
        assert pickle.loads(pickle.dumps(layout)) == layout
        for rank in range(parts):
            wanted = {}
            for name, cut in cuts.items():
                begin, end = range_in_shard(live[name].shape, cut.start, cut.shard_numel, rank)
                wanted[name] = live[name].flatten()[begin:end]
            assert_same(expected(full, layout, rank), wanted)


def test_a_range_of_a_piece_that_is_transposed_and_has_gaps():
    def elements(pieces):
        found = {}
        for _, _, offset, *geometry in pieces.rows.tolist():
            start, shape, strides = np.array(geometry).reshape(3, -1)
            for index in np.ndindex(*shape):
                found[offset + int(strides @ index)] = tuple(start + index)
        return found

    generator = random.Random(1)
    for _ in range(200):
        view = torch.empty(5, 6, 7)[1:, :: generator.choice([1, 2]), 2 : generator.randint(3, 7)]
        view = view.permute(generator.sample(range(3), 3))
        piece = Pieces(
            np.array([[0, 0, view.storage_offset(), 1, 2, 3, *view.shape, *view.stride()]])
        )
        begin, end = sorted(generator.choices(range(211), k=2))
        wanted = {at - begin: x for at, x in elements(piece).items() if begin <= at < end}
        assert elements(pieces_in_ranges(piece, np.array([begin]), np.array([end]))) == wanted


def test_a_tensor_that_overruns_its_buffer_is_refused():
    layout, _ = flat_layout(describe(torch.nn.Linear(3, 2)).entries, 2, 0)
    text = layout.to_json().replace("[0, 2, 4, 6]", "[0, 2, 4, 7]")
    with pytest.raises(pydist.PydistError, match="no tensor bias that fits its flat buffer"):
        pydist.Layout.from_json(text)
