"""pydist's reader of pickles, against Python's own."""

import datetime
import pickle
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pydist.checkpoint.formats.pickles import Makers, Record, plain_value

SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(1 << 63), 1 << 63),
    st.floats(allow_nan=False),
    st.text(max_size=4),
    st.binary(max_size=4),
    st.dates(),
    st.timedeltas(),
    st.datetimes(timezones=st.sampled_from([None, datetime.UTC])),
    st.just(Path("/a/b")),
)
VALUES = st.recursive(
    SCALARS | st.integers().map(lambda number: number << 100) | st.complex_numbers(allow_nan=False),
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.lists(inner).map(deque),
        st.lists(inner).map(lambda items: [items, items]),
        st.sets(SCALARS),
        st.frozensets(SCALARS),
        st.dictionaries(SCALARS, inner),
        st.dictionaries(st.text(max_size=2), inner).map(OrderedDict),
        st.lists(st.integers(0, 5)).map(Counter),
    ),
    max_leaves=8,
)


def read(value, protocol):
    return plain_value(pickle.dumps(value, protocol), Makers(tensor=None, path=Path))


@given(VALUES, st.integers(2, 5))
def test_plain_values_come_back_equal(value, protocol):
    assert read(value, protocol) == value


@pytest.mark.parametrize("protocol", [2, 4])
def test_numpys_values_come_back_unless_they_may_hold_objects(protocol):
    for value in (np.arange(6, dtype=">i2").reshape(2, 3).T, np.float32(3), np.array(["ab"])):
        np.testing.assert_array_equal(read(value, protocol), value, strict=value.dtype.isnative)
    assert isinstance(read(np.array([None]), protocol), Record)
