"""What a state may hold, what is refused, and that its folder changes all at once."""

import errno
import functools
import gc
import itertools
import os
import random
import shutil
import signal
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import pydist
from pydist import PydistError, RankError, load_state, save_state
from pydist.checkpoint.state import saving
from pydist.checkpoint.writers import states
from tests import ranks
from tests.checkpoint.state.small_runs import assert_is, loaded, small, trained
from tests.checkpoint.state.trainers import DENSE, Fsdp
from tests.models import REFERENCE, assert_same

VALUES = {
    "numbers": [None, True, 2**80, -0.0, float("inf"), "é\n", b"\x00\xff" * 99],
    "nested": {1: (2, [3]), ("a", None): {4, 5}, "ordered": OrderedDict(b=1, a=frozenset([2]))},
    "others": [
        Counter("aab"),
        deque([1], 5),
        Path("a/b"),
        torch.bfloat16,
        torch.Size([2]),
        ["dict"],
    ],
    "tensors": [torch.ones(()), torch.arange(99).bfloat16()[::2], torch.ones(0, 2).bool()],
    "arrays": [np.float32(1.5), np.arange(99, dtype=">u2").reshape(9, 11).T, np.array(["ab"])],
}


def test_plain_values_come_back_with_their_types(tmp_path):
    for _ in range(2):
        save_state(tmp_path, VALUES)
    assert repr(load_state(tmp_path, {})) == repr(dict(sorted(VALUES.items())))
    assert len(os.listdir(tmp_path)) == 2


def test_defaults_and_empty_strings_come_back(tmp_path):
    values = {"empty": [np.str_(""), np.bytes_(b"")], "seen": defaultdict(list, a=[1])}
    save_state(tmp_path, values)
    assert repr(load_state(tmp_path, {})) == repr(values)


def test_generators_go_on(tmp_path):

    def made(seed):
        kinds = (random.Random, np.random.default_rng, np.random.RandomState)
        return {kind.__name__: kind(seed) for kind in kinds}

    save_state(tmp_path, first := made(0))
    load_state(tmp_path, second := made(1))
    assert [x.random() for x in second.values()] == [x.random() for x in first.values()]


class Counting(nn.BatchNorm1d):
    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def test_buffers_extra_state_and_lone_parameters(tmp_path):
    def made(seen):
        (model := Counting(3)).seen, scale = seen, nn.Parameter(torch.tensor(float(seen)))
        optimizer = torch.optim.Adam([*model.parameters(), scale])
        for _ in range(seen):
            (model(torch.randn(4, 3)) * scale).square().sum().backward()
            optimizer.step()
        return {"model": model, "scale": scale, "optimizer": optimizer}

    save_state(tmp_path, first := made(2))
    load_state(tmp_path, second := made(0))
    for name in ("model", "optimizer"):
        torch.testing.assert_close(
            second[name].state_dict(), first[name].state_dict(), atol=0, rtol=0
        )
    assert second["scale"].equal(first["scale"])


def test_what_cannot_be_saved_is_refused_by_name(tmp_path):
    save_state(tmp_path, old := trained(1))
    for state, message in [
        (old | {"args": {"hook": print}}, "args.hook is a builtin_function_or_method"),
        (
            old | {"model": small(1)},
            "optimizer steps a parameter of shape .6, 5. that is in no module",
        ),
        (
            old | {"critics": {"a": small(1)}},
            "critics.a is a Sequential; make it an entry of its own",
        ),
        (old | {"model": 3}, "model must be a module"),
        ({"step": 1}, 'holds a model, and this state has no "model"'),
        ([old], "must map names to objects"),
    ]:
        with pytest.raises(PydistError, match=message):
            save_state(tmp_path, state)
        assert_is(loaded(tmp_path), old)


def test_a_value_that_holds_itself_is_refused_and_the_deepest_allowed_comes_back(tmp_path):
    deep, loop = 7, {}
    loop["all"] = [loop, loop]
    for _ in range(64):
        deep = {"in": deep}
    save_state(tmp_path, {"deep": deep})
    for call, value in [(save_state, loop), (load_state, loop), (save_state, [deep])]:
        with pytest.raises(PydistError, match="deep.* holds itself, or is nested over 64 deep"):
            call(tmp_path, {"deep": value})
    assert load_state(tmp_path, {}) == {"deep": deep}


def test_what_does_not_fit_is_refused_before_any_write(tmp_path):
    state = trained(0)
    groups = [{"params": state["model"][at].parameters(), "lr": at + 1.0} for at in (0, 2)]
    save_state(tmp_path, state | {"optimizer": torch.optim.AdamW(groups)})
    for changes, message in [
        ({}, "has 0.* and 2.* in one group, but they were saved with lr of 1.0 and 3.0"),
        ({"optimizer": torch.optim.SGD}, "optimizer is SGD, and was saved as Adam"),
        ({"optimizer": None, "critic": small(0)}, "has no 'critic'; it has model, optimizer, step"),
        ({"optimizer": 3}, "'optimizer' is a saved optimizer"),
    ]:
        live = (
            trained(2, 5, kind)
            if callable(kind := changes.get("optimizer"))
            else trained(2, 5) | changes
        )
        before = {name: x.clone() for name, x in live["model"].state_dict().items()}
        with pytest.raises(PydistError, match=message):
            load_state(tmp_path, live)
        assert_same(live["model"].state_dict(), before)


def test_what_is_not_loaded_is_named(tmp_path):
    save_state(tmp_path, state := trained(2))
    model = state["model"]
    with pytest.warns(UserWarning, match="also has optimizer, which the state has no place for"):
        load_state(tmp_path, {"model": model})
    pydist.save_checkpoint(tmp_path, pydist.layout_of(model), model, overwrite=True)
    with pytest.raises(PydistError, match="has no training state"):
        loaded(tmp_path)


def test_a_missing_or_cut_file_is_named(tmp_path):
    save_state(tmp_path / "whole", trained(2))
    files = [x for x in (tmp_path / "whole").glob("training-state-*/**/*") if x.is_file()]
    assert len(files) > 6
    for file, is_cut in itertools.product(files, (False, True)):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / "broken", dirs_exist_ok=True)
        path = folder / file.relative_to(tmp_path / "whole")
        path.write_bytes(file.read_bytes()[:-9]) if is_cut else path.unlink()
        live = trained(1, 5)
        with pytest.raises(PydistError, match=file.name):
            load_state(folder, live)
        assert_is(live, trained(1, 5))


def fail_at(monkeypatch, number, fail):
    """At a given call among those that change the disk."""
    calls = itertools.count()

    def counted(real, *arguments, **options):
        if next(calls) == number:
            fail()
        return real(*arguments, **options)

    for name in ("fsync", "pwrite", "mkdir", "replace", "unlink"):
        monkeypatch.setattr(os, name, functools.partial(counted, getattr(os, name)))


@pytest.mark.slow
@pytest.mark.parametrize("has_config", [False, pytest.param(True, marks=pytest.mark.wide)])
def test_a_kill_or_a_full_disk_at_any_point_leaves_one_whole_state(tmp_path, has_config):
    """A copy of the folder at the moment of the failure is what a kill there would leave."""

    def made(steps):
        if not has_config:
            return trained(steps)
        trainer = Fsdp(DENSE | {"num_hidden_layers": 1})
        for step in range(steps):
            trainer.step(step)
        return trainer.state | {"step": steps}

    versions, live, steps = {1: made(1), 2: made(2)}, made(0), []
    save_state(tmp_path / "old", versions[1])
    for number in itertools.count():
        folder, killed = (
            shutil.copytree(tmp_path / "old", tmp_path / str(number)),
            tmp_path / f"{number}k",
        )

        def fail(folder=folder, killed=killed):
            shutil.copytree(folder, killed)
            raise OSError(errno.ENOSPC, "No space left on device")

        with pytest.MonkeyPatch.context() as patch:
            fail_at(patch, number, fail)
            try:
                save_state(folder, versions[2])
            except OSError as error:
                assert error.errno == errno.ENOSPC  # noqa: PT017
        if not killed.exists():
            break
        for each in (folder, killed):
            steps.append(load_state(each, live)["step"])
            assert_is(live, versions[steps[-1]])
        save_state(killed, versions[2])
        assert len(os.listdir(killed)) == len(os.listdir(tmp_path / "old"))
    assert steps[1::2] == sorted(steps[1::2])
    assert min(steps.count(1), steps.count(2)) > 6


def test_a_first_save_that_is_killed_does_not_bar_a_new_run(tmp_path):
    replace = os.replace

    def killed_before_the_index(source, target):
        if Path(target) == tmp_path / "run" / "model.safetensors.index.json":
            shutil.copytree(tmp_path / "run", tmp_path / "killed")
        replace(source, target)

    with mock.patch("os.replace", killed_before_the_index):
        save_state(tmp_path / "run", trained(1))
    assert list((tmp_path / "killed").glob("training-state-*"))
    with mock.patch.dict(states._known_states, clear=True):
        save_state(tmp_path / "killed", trained(2))
    assert_is(loaded(tmp_path / "killed"), trained(2))


def die_midway(rank, folder):
    trainer = Fsdp(DENSE)
    trainer.step(0)
    save_state(folder, trainer.state | {"step": 1})
    trainer.step(1)
    if rank:
        fail_at(pytest.MonkeyPatch(), 8, lambda: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RankError, match="rank 1"):
        save_state(folder, trainer.state | {"step": 2})


def test_a_rank_that_is_killed_leaves_the_state_before(tmp_path):
    assert ranks.run(2, die_midway, tmp_path, may_die=True) == [None, ranks.DIED]
    trainer = Fsdp(DENSE, 1)
    assert load_state(tmp_path, trainer.state) == {"step": 1}
    trainer.assert_is_unbroken(1)


@ranks.on_ranks(2)
def test_training_and_other_calls_go_on_during_a_background_save(rank, tmp_path):
    trainer, may_write, write = Fsdp(DENSE), threading.Event(), saving._write_state
    trainer.step(0)
    with mock.patch.object(saving, "_write_state", lambda *x: may_write.wait() and write(*x)):
        started = save_state(tmp_path, trainer.state | {"losses": (losses := [1])}, background=True)
        losses.append(2)
        trainer.step(1)
        assert (pydist.average([rank]), started.done()) == ([0.5], False)
        may_write.set()
        assert load_state(tmp_path, trainer.state) == {"losses": [1]}
    assert (started.done(), started.wait()) == (True, None)
    trainer.step(1)
    trainer.assert_is_unbroken(2)

    with (
        mock.patch("os.pwrite", side_effect=OSError(errno.ENOSPC, "No space"))
        if rank
        else mock.MagicMock()
    ):
        save_state(tmp_path, trainer.state, background=True, overwrite=True)
        with pytest.raises((OSError, RankError), match="No space"):
            save_state(tmp_path, trainer.state, background=True)
    save_state(tmp_path, trainer.state, background=True, overwrite=True).wait()
    assert load_state(tmp_path, trainer.state) == {}


def end_without_waiting(pipe, folder):
    write = saving._write_state
    saving._write_state = lambda *x: threading.main_thread().join() or write(*x)
    save_state(folder, trained(2), background=True)


def test_a_script_may_end_before_its_background_save(tmp_path):
    process, pipe = ranks.start(end_without_waiting, tmp_path)
    process.join(60)
    pipe.close()
    assert_is(loaded(tmp_path), trained(2))


@ranks.on_ranks(2)
def test_a_background_save_outlives_the_process_group(rank, tmp_path):
    trainer, may_write, write = Fsdp(DENSE), threading.Event(), saving._write_state
    with mock.patch.object(saving, "_write_state", lambda *x: may_write.wait() and write(*x)):
        started = save_state(tmp_path, trainer.state, background=True)
        pydist.barrier()
        torch.distributed.destroy_process_group()
        del trainer
        gc.collect()
        may_write.set()
        started.wait()
    assert pydist.read_model(tmp_path).numel


def test_with_no_rename_a_new_folder_works(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "replace", mock.Mock(side_effect=OSError(errno.ENOSYS, "no")))
    save_state(tmp_path, state := trained(2))
    assert_is(loaded(tmp_path), state)


def test_format_1_opens_whole():
    state = loaded(REFERENCE / "states" / "1")
    wanted = trained(2)
    torch.testing.assert_close(state["model"].state_dict(), wanted["model"].state_dict())
    torch.testing.assert_close(state["optimizer"].state_dict(), wanted["optimizer"].state_dict())
    assert repr({name: state[name] for name in VALUES}) == repr(VALUES)
