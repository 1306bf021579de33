"""`CheckpointManager` lists only whole steps, and prunes only what its run no longer needs."""

import itertools
import math
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp

import pydist
from pydist import CheckpointManager, PydistError, load_state, save_state
from pydist.checkpoint.state import saving, steps
from pydist.checkpoint.storage.lookup import open_storage, stored_path
from pydist.checkpoint.writers import states
from pydist.checkpoint.writers.folder import open_save
from tests import ranks
from tests.checkpoint.state.small_runs import assert_is, learn, loaded, trained
from tests.checkpoint.state.trainers import DENSE, Fsdp


def as_a_new_process():
    return mock.patch.dict(states._known_states, clear=True)


def run_of(place, numbers, **options):
    with CheckpointManager(place, **options) as saves:
        for number in numbers:
            saves.save(number, trained(number))
    return saves


def names_in(place):
    """SeaweedFS lists a folder for a while after its last file has gone."""
    if not str(place).startswith("s3://"):
        return sorted(os.listdir(place))
    return sorted({key.partition("/")[0] for key in open_storage(place).keys_under("")})


def test_a_run_that_is_stopped_goes_on_bit_for_bit(place):
    def train_until(last):
        state = trained(0)
        with as_a_new_process(), CheckpointManager(place, keep=2) as saves:
            first = 0 if saves.latest() is None else saves.load(state)["step"]
            for step in range(first, last):
                learn(state["model"], state["optimizer"], [step])
                saves.save(step + 1, state | {"step": step + 1})
        return saves, state

    assert CheckpointManager(place).steps() == []
    assert train_until(1)[0].steps() == [1]
    train_until(3)
    saves, state = train_until(4)
    assert_is(state, trained(4))
    assert (saves.steps(), saves.latest()) == ([3, 4], 4)
    assert names_in(place) == ["step-3", "step-4"]
    assert_is(loaded(saves.path(3)), trained(3))
    assert saves.load(state, step=3) == {"step": 3}
    assert_is(state, trained(3))


def test_steps_are_in_the_order_of_their_numbers_and_other_names_are_left_alone(tmp_path):
    for name in ("step-007", "step-x", "logs"):
        (tmp_path / name).mkdir()
    (tmp_path / "step-3").write_text("a file")
    weights = trained(0)["model"]
    pydist.save_checkpoint(tmp_path / "step-4", pydist.layout_of(weights), weights)
    with CheckpointManager(tmp_path, keep=None) as saves:
        for step in (0, 9, 10, 100):
            saves.save(step, {"step": step})
        assert saves.steps() == [0, 9, 10, 100]
    with CheckpointManager(tmp_path, keep=1) as saves:
        saves.save(101, {"step": 101})
    assert names_in(tmp_path) == ["logs", "step-007", "step-101", "step-3", "step-4", "step-x"]


def test_bad_uses_are_refused(tmp_path):
    for keep in (0, -1, 1.5, "3", True):
        with pytest.raises(PydistError, match="keep must be a whole number of at least 1"):
            CheckpointManager(tmp_path, keep=keep)
    with CheckpointManager(tmp_path / "run") as saves:
        for step in (-1, 1.0, "../1", None, 10**300):
            with pytest.raises(PydistError, match="the step (must be|is over)"):
                saves.save(step, {})
        with pytest.raises(PydistError, match="no whole step; load only if latest"):
            saves.load({})
        assert not (tmp_path / "run").exists()
        saves.save(1, trained(1))
        with pytest.raises(PydistError, match="has no whole step 2; it has 1"):
            saves.load({}, step=2)
    with pytest.raises(PydistError, match="is closed"):
        saves.save(2, trained(2))
    with pytest.raises(PydistError, match="is itself a training state"):
        CheckpointManager(saves.path(1))
    with pytest.raises(PydistError, match="is a file"):
        CheckpointManager(tmp_path / "run" / "step-1" / "model.safetensors.index.json")


@pytest.mark.parametrize("part", ["weights", "moments"])
def test_a_step_that_is_not_finite_supersedes_nothing(place, part):
    run_of(place, [1], keep=1)
    bad = trained(2)
    weight = bad["model"][0].weight
    spoiled = weight.data if part == "weights" else bad["optimizer"].state[weight]["exp_avg"]
    spoiled[0, 0] = math.nan
    with (
        pytest.raises(PydistError, match="0.weight has a NaN"),
        CheckpointManager(place, keep=1, overwrite=True) as saves,
    ):
        saves.save(2, bad)
    assert (saves.steps(), names_in(place)) == ([1], ["step-1"])
    assert_is(loaded(saves.path(1)), trained(1))


def test_a_step_must_have_the_entries_of_the_one_before(tmp_path):
    with CheckpointManager(tmp_path, keep=1) as saves:
        saves.save(1, trained(1))
        with pytest.raises(PydistError, match="has 'optimizer', which this save would lose"):
            saves.save(2, {"model": trained(2)["model"], "step": 2})
        saves.save(2, {"step": 2}, overwrite=True)
        saves.save(3, {"step": 3})
    assert saves.steps() == [3]


def test_another_runs_steps_are_not_destroyed(tmp_path, caplog):
    run_of(tmp_path, [3, 4])
    with as_a_new_process(), CheckpointManager(tmp_path, keep=1) as saves:
        with pytest.raises(PydistError, match="has step 4, which is later than step 1"):
            saves.save(1, trained(1))
        with pytest.raises(PydistError, match="neither loaded nor written"):
            saves.save(4, trained(1))
        saves.save(5, trained(5))
        saves.save(6, trained(6))
        assert saves.steps() == [3, 4, 6]
        assert caplog.text.count("from which this run has not resumed") == 1


def test_going_back_deletes_the_later_steps_only_if_that_is_meant(tmp_path):
    state = trained(0)
    with CheckpointManager(tmp_path, keep=4) as saves:
        for step in (1, 2, 3, 4):
            saves.save(step, trained(step))
        with pytest.raises(PydistError, match="later than step 2"):
            saves.save(2, trained(5))
        saves.load(state, step=2)
        saves.save(3, trained(5))
        assert saves.steps() == [1, 2, 3]
    with as_a_new_process(), CheckpointManager(tmp_path) as saves:
        assert saves.load(state) == {"step": 5}
        saves.load(state, step=1)
        with as_a_new_process(), pytest.raises(PydistError, match="overwrite=True to delete"):
            saves.save(2, trained(6))
        saves.save(2, trained(6), overwrite=True)
        assert (saves.steps(), saves.load(state)) == ([1, 2], {"step": 6})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_dcps_steps_are_resumed_and_never_pruned(tmp_path):
    old, new = trained(1)["model"], trained(0)["model"]
    dcp.save({"model": old.state_dict()}, checkpoint_id=tmp_path / "step-1")
    with CheckpointManager(tmp_path, keep=1) as saves:
        saves.load({"model": new})
        torch.testing.assert_close(new.state_dict(), old.state_dict(), atol=0, rtol=0)
        with pytest.raises(PydistError, match="holds DCP's checkpoint"):
            saves.save(1, {"model": new})
        for step in (2, 3):
            saves.save(step, {"model": new})
    assert saves.steps() == [1, 3]


def test_a_step_that_another_process_is_writing_is_not_listed_or_pruned(tmp_path, caplog):
    saves = run_of(tmp_path, [1], keep=1)
    with open_save(stored_path(saves.path(1))), open_save(stored_path(saves.path(2))) as other:
        assert run_of(tmp_path, [3], keep=1).steps() == [1, 3]
        assert other.temp_dir.path.is_dir()
    assert "step 1 was not pruned" in caplog.text
    run_of(tmp_path, [4], keep=1)
    assert names_in(tmp_path) == ["step-4"]


def test_a_linked_step_keeps_what_it_leads_to(tmp_path):
    save_state(tmp_path / "best", trained(1))
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "step-1").symlink_to(tmp_path / "best")
    assert run_of(tmp_path / "run", [2], keep=1).steps() == [2]
    assert_is(loaded(tmp_path / "best"), trained(1))


def test_a_kill_at_any_point_leaves_whole_steps_and_the_next_run_tidies_up(tmp_path):
    """A copy of the place, made before a call that changes it, is what a kill there leaves."""
    place = tmp_path / "run"
    run_of(place, [1], keep=1)
    copies = []
    is_copying = False

    def copying_first(real):
        def call(*arguments, **options):
            nonlocal is_copying
            if not is_copying:
                is_copying = True
                copies.append(shutil.copytree(place, tmp_path / str(len(copies))))
                is_copying = False
            return real(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("mkdir", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        run_of(place, [2], keep=1)

    versions = {step: trained(step) for step in (1, 2)}
    listings = []
    for copy in copies:
        with as_a_new_process(), CheckpointManager(copy, keep=1, background=False) as saves:
            listings.append(saves.steps())
            for step in listings[-1]:
                assert_is(loaded(saves.path(step)), versions[step])
            if listings[-1] == [1]:
                saves.save(2, versions[2])
            saves.save(3, {"step": 3}, overwrite=True)
        assert names_in(copy) == ["step-3"]
    assert [listing for listing, _ in itertools.groupby(listings)] == [[1], [1, 2], [2]]


def test_a_failed_save_is_raised_once_and_hides_no_other_error(tmp_path):
    run_of(tmp_path, [1], keep=1)
    with mock.patch.object(saving, "_write_state", side_effect=OSError("No space")):
        with pytest.raises(OSError, match="No space"):
            run_of(tmp_path, [2], keep=1)
        with CheckpointManager(tmp_path, keep=1) as saves:
            saves.save(2, trained(2))
            assert saves.steps() == [1]
            with pytest.raises(OSError, match="No space"):
                saves.load(trained(0))
            assert saves.load(trained(0)) == {"step": 1}

        def train():
            with CheckpointManager(tmp_path, keep=1) as saves:
                saves.save(2, trained(2))
                raise KeyError("the script's own")

        with pytest.raises(KeyError, match="the last save has failed too: No space"):
            train()
    assert run_of(tmp_path, [2], keep=1).steps() == [2]


def test_a_run_that_keeps_every_step_looks_at_few_of_them(tmp_path):
    with CheckpointManager(tmp_path, keep=None, background=False) as saves:
        for step in range(8):
            saves.save(step, {})
        with mock.patch.object(steps, "look_at_step", wraps=steps.look_at_step) as looks:
            saves.save(8, {})
            assert saves.latest() == 8
        assert looks.call_count == 2


def train_on_ranks(rank, place):
    trainer = Fsdp(DENSE)
    with CheckpointManager(place, keep=2) as saves:
        with pytest.raises(PydistError, match="disagree on the step"):
            saves.save(rank, trainer.state)
        for step in range(3):
            trainer.step(step)
            saves.save(step + 1, trainer.state | {"step": step + 1})
            if rank == 1:
                assert saves.latest() == step + 1
        with pytest.raises(PydistError, match="later than step 1"):
            saves.save(1, trainer.state | {"step": 1})
        assert saves.load(trainer.state, step=2) == {"step": 2}
    return saves.steps()


def test_ranks_save_together_and_another_number_resumes(tmp_path):
    assert ranks.run(2, train_on_ranks, tmp_path) == [[2, 3], [2, 3]]
    trainer = Fsdp(DENSE, 1)
    assert CheckpointManager(tmp_path).load(trainer.state) == {"step": 3}
    trainer.assert_is_unbroken(3)
    assert load_state(tmp_path / "step-2", trainer.state) == {"step": 2}
