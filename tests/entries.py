"""The four entries by which a model comes in, behind one interface.

Each takes a model, and gives a function that makes one step: an update, a publish or a save.
"""

import itertools

import pytest

import pydist


def engines(folder, weights, **options):
    """With no engine, an update is its checks alone."""
    return pydist.connect_engines([], weights, **options).update


def publisher(folder, weights, **options):
    made, versions = pydist.Publisher(folder, weights, **options), itertools.count()
    return lambda: made.publish(next(versions))


def checkpoint(folder, weights, layout=None, model=None, **options):
    layout = layout or pydist.layout_of(weights, model=model)
    return lambda: pydist.save_checkpoint(folder, layout, weights, **options)


def state(folder, weights, **options):
    return lambda: pydist.save_state(folder, {"model": weights}, **options)


ENTRIES = (engines, publisher, checkpoint, state)


def files_in(folder):
    pydist.barrier()
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    pydist.barrier()
    return files


def assert_refused(folder, message, weights, entries=ENTRIES, **options):
    """By every entry, on every rank, and with no file written."""
    for entry in entries:
        with pytest.raises((pydist.PydistError, pydist.RankError), match=message):
            entry(folder / entry.__name__, weights, **options)()
    assert files_in(folder) == {}


def assert_refused_once_spoilt(folder, message, weights, spoil, **options):
    """A good step is taken by every entry, and stays as it is when the next is refused."""
    steps = [entry(folder / entry.__name__, weights, **options) for entry in ENTRIES]
    for step in steps:
        step()
    before = files_in(folder)
    spoil()
    for step in steps:
        with pytest.raises((pydist.PydistError, pydist.RankError), match=message):
            step()
    assert files_in(folder) == before


def assert_taken(folder, weights, wanted, entries=ENTRIES, **options):
    """Twice by every entry, and what each wrote has the whole tensors `wanted`."""
    for entry in entries:
        step = entry(place := folder / entry.__name__, weights, **options)
        step()
        step()
        if entry is not engines:
            layout = pydist.TorchLayout(model=pydist.read_model(place))
            stored = pydist.load_checkpoint(place, layout)
            assert {name for name in wanted if not stored[name].equal(wanted[name])} == set()
