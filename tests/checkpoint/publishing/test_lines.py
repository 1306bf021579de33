"""A resumed run takes a dead run's versions back, and every reader sees one whole line."""

import functools
import itertools
import json
import os
import random
import shutil
import signal

import pytest

import pydist
from pydist import Publisher, PydistError
from pydist.checkpoint.storage.history import VersionHistory
from pydist.checkpoint.storage.local_copy import HostModel
from pydist.checkpoint.storage.lookup import open_storage
from tests import ranks
from tests.checkpoint.publishing.versions import MODEL, WHOLE, publish, read, steps
from tests.compatibility import runs
from tests.delta import stepped
from tests.models import REFERENCE, assert_same

DEAD = steps(6)
RESUMED = [stepped(values, 99) for values in DEAD]
RESUMED = [{name: x.nan_to_num() for name, x in values.items()} for values in RESUMED]


def line_of(place):
    history = VersionHistory(open_storage(place))
    return [history[number].version for number in history.find(None).line(history.numbers)]


def test_a_resumed_run_publishes_its_versions_again(place):
    publish(place, DEAD)
    history = VersionHistory(open_storage(place))
    held = HostModel(history, history[0].anchor.headers)
    held.bring(held.headers, dead_3 := history.find(3))

    with pytest.raises(PydistError, match="has version 5 already.*resume_from=3"):
        publish(place, RESUMED[3:], 3)
    live = dict(RESUMED[3])
    with Publisher(place, live, layout=WHOLE, resume_from=3) as publisher:
        assert publisher.version == 2
        with pytest.raises(PydistError, match="has version 2 already"):
            publisher.publish(2)
        assert_same(read(place), DEAD[5])
        assert publisher.publish(3).is_anchor
        with pytest.raises(PydistError, match="no version 4; its oldest is 0, and its newest 3"):
            read(place, 4)
        live |= RESUMED[4]
        assert not publisher.publish(4).is_anchor

    # The next publisher needs to know nothing of that.
    assert not publish(place, RESUMED[5:], 7)[0].is_anchor
    assert line_of(place) == [0, 1, 2, 3, 4, 7]
    for version, values in {2: DEAD[2], 3: RESUMED[3], 4: RESUMED[4], None: RESUMED[5]}.items():
        assert_same(read(place, version), values)
    assert_same(read(place, dead_3.folder), DEAD[3])

    # A reader that holds the dead run's version 3 takes no patch of the new run's for it.
    history.refresh()
    held.bring(held.headers, history.find(4))
    assert_same({name: held.tensor(name) for name in held.headers}, RESUMED[4])


def test_a_run_that_has_lost_no_version_goes_on_with_patches(tmp_path):
    publish(tmp_path, DEAD[:2], resume_from=0)
    assert not publish(tmp_path, DEAD[2:3], 2, resume_from=2)[0].is_anchor
    assert {json.loads(x.read_text())["format"] for x in tmp_path.glob("manifests/*")} == {1}
    with pytest.raises(PydistError, match="resume_from must be"):
        Publisher(tmp_path, DEAD[0], resume_from=-1)


@pytest.mark.parametrize("keep", [None, 3])
def test_any_series_of_resumes_gives_the_last_word_on_each_version(tmp_path, keep):
    choose, line = random.Random(keep), {}
    values = itertools.cycle(DEAD + RESUMED)
    for _ in range(8):
        step = choose.randint(max(max(line, default=0) - 4, 0), max(line, default=0) + 1)
        first, new = (
            step + choose.randint(0, 1),
            [next(values) for _ in range(choose.randint(1, 4))],
        )
        publish(tmp_path, new, first, resume_from=step, anchor_every=3, keep=keep, grace=0)
        line = {x: line[x] for x in line if x < step} | dict(enumerate(new, first))

        listed = line_of(tmp_path)
        assert listed == list(line)[-len(listed) if keep else 0 :]
        assert len(listed) >= min(len(new), keep or 9)
        for version in listed:
            assert_same(read(tmp_path, version), line[version])
        line = {version: line[version] for version in listed}
    assert keep is None or len(os.listdir(tmp_path)) < 14


def test_the_dead_run_is_refused_if_it_is_alive_after_all(tmp_path):
    with Publisher(tmp_path, DEAD[0], layout=WHOLE) as old:
        old.publish(0)
        old.publish(1)
        late = Publisher(tmp_path, RESUMED[2], layout=WHOLE, resume_from=1)
        publish(tmp_path, RESUMED[1:2], 1, resume_from=1)
        for publisher in (old, late):
            with pytest.raises(PydistError, match="another publisher has published version 1"):
                publisher.publish(2)
    assert_same(read(tmp_path), RESUMED[1])


def test_a_damaged_start_of_a_line_does_not_bring_the_dead_run_back(tmp_path):
    publish(tmp_path, DEAD)
    with Publisher(tmp_path, RESUMED[3], layout=WHOLE, resume_from=3) as publisher:
        publisher.publish(3)
        (tmp_path / "manifests/00000006.json").write_text("{")
        with pytest.raises(PydistError, match="00000006.json is not valid JSON"):
            read(tmp_path, 4)
        assert_same(read(tmp_path, 2), DEAD[2])
        publisher.publish(5)
    assert line_of(tmp_path) == [0, 1, 2, 5]


def die_while_resuming(rank, place, survive):
    calls = itertools.count()

    def counted(real, *arguments, **options):
        if next(calls) == survive:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments, **options)

    for name in ("fsync", "link", "unlink", "rmdir"):
        setattr(os, name, functools.partial(counted, getattr(os, name)))
    publish(place, RESUMED[2:3], 2, resume_from=2, keep=2, grace=0)


def test_a_resume_killed_at_any_point_leaves_one_whole_line(tmp_path):
    publish(tmp_path / "dead", DEAD[:4], anchor_every=1)
    lengths = []
    for survive in itertools.count(0, 2):
        place = shutil.copytree(tmp_path / "dead", tmp_path / str(survive))
        (outcome,) = ranks.run(1, die_while_resuming, place, survive, group=None, may_die=True)
        listed = line_of(place)
        line = DEAD if listed[-1] == 3 else [*DEAD[:2], RESUMED[2]]
        for version in listed:
            assert_same(read(place, version), line[version])
        lengths.append(listed[-1])
        publish(place, RESUMED[2:4], 2, resume_from=2)
        assert_same(read(place, 3), RESUMED[3])
        if outcome != ranks.DIED:
            break
    assert lengths == sorted(lengths, reverse=True)
    assert set(lengths) == {2, 3}


def test_ranks_that_load_one_version_never_mix_two_lines(tmp_path):
    layout = pydist.TorchLayout(model=MODEL, dp=2, fsdp=True)
    publish(tmp_path, DEAD[:3])
    pydist.load_checkpoint(tmp_path, layout, rank=0, revision=2)
    publish(tmp_path, RESUMED[2:3], 2, resume_from=2)
    with pytest.raises(PydistError, match="another rank of the layout has loaded"):
        pydist.load_checkpoint(tmp_path, layout, rank=1, revision=2)
    for rank in layout.ranks:
        pydist.load_checkpoint(tmp_path, layout, rank=rank, revision=2)


@pytest.mark.slow
def test_a_place_that_0_3_0_wrote_is_resumed(tmp_path):
    place = shutil.copytree(REFERENCE / "releases/0.3.0/published", tmp_path / "place")
    before = read(place, 2)
    _, model = next(iter(runs.versions()))
    with Publisher(place, model, dtype="bfloat16", resume_from=5) as publisher:
        publisher.publish(5)
    assert line_of(place) == [1, 2, 5]
    assert_same(read(place, 2), before)
    assert_same(read(place, 5), {name: x.bfloat16() for name, x in model.state_dict().items()})
