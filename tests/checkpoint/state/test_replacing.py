"""A save destroys no other work, and a bad step replaces no good one."""

import math
import os
import shutil

import pytest
import torch
from torch import nn

import pydist
from pydist import PydistError, cli, load_state, save_state
from pydist.checkpoint.converting import convert
from tests import ranks
from tests.checkpoint.helpers import save, stored
from tests.checkpoint.state.small_runs import assert_is, loaded, trained
from tests.checkpoint.state.trainers import DENSE, Fsdp
from tests.models import REFERENCE, assert_same

FOREIGN = "neither loaded nor written.*overwrite=True"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def save_as_another_run(_, folder, steps):
    save_state(folder, trained(steps), overwrite=True)


def test_another_runs_state_is_replaced_only_if_that_is_meant(tmp_path):
    folder, plain = tmp_path / "run", tmp_path / "plain"
    state = trained(1)
    save(plain, state["model"])
    save_state(folder, state)
    # This process has written to the folder, but not the state that is there now.
    ranks.run(1, save_as_another_run, folder, 3, group=None)
    before = files_in(folder)
    with pytest.raises(PydistError, match="has no 'critic'"):
        load_state(folder, trained(0) | {"critic": nn.Linear(1, 1)})
    for call in (
        lambda: save_state(folder, state),
        lambda: save_state(folder, state, background=True),
        lambda: save(folder, state["model"]),
        lambda: convert(plain, folder, None, None),
    ):
        with pytest.raises(PydistError, match=FOREIGN):
            call()
        assert files_in(folder) == before

    # With its index gone, the state still has the run's only moments.
    without_index = shutil.copytree(folder, tmp_path / "without index")
    (without_index / "model.safetensors.index.json").unlink()
    with pytest.raises(PydistError, match=FOREIGN):
        save_state(without_index, state)

    converted = shutil.copytree(folder, tmp_path / "converted")
    assert not cli.main(["convert", str(plain), str(converted), "--overwrite"])
    assert not list(converted.glob("training-state-*"))
    assert_same(stored(converted), state["model"].state_dict())

    assert loaded(folder)["step"] == 3
    save_state(folder, state)
    assert_is(loaded(folder), state)


def test_a_released_state_is_replaced_once_it_has_been_loaded(tmp_path):
    folder = shutil.copytree(REFERENCE / "states" / "1", tmp_path / "run")
    state = loaded(folder)
    save_state(folder, state | {"step": 5})
    assert loaded(folder)["step"] == 5


def test_no_entry_is_lost_unless_that_is_meant(tmp_path):
    state = trained(1)
    model = state["model"]
    save_state(tmp_path, state)
    for call, lost in [
        (lambda: save_state(tmp_path, {"model": model, "step": 2}), "'optimizer',"),
        (lambda: save_state(tmp_path, state | {"optimizer": None}), "'optimizer',"),
        (lambda: save(tmp_path, model), "'optimizer', 'step',"),
    ]:
        with pytest.raises(PydistError, match=f"has {lost} which this save would lose"):
            call()
    save_state(tmp_path, state | {"more": 1})

    save_state(tmp_path, {"step": 2}, overwrite=True)
    assert load_state(tmp_path, {}) == {"step": 2}
    assert len(os.listdir(tmp_path)) == 2
    with pytest.raises(PydistError, match="has 'step', which this save would lose"):
        save(tmp_path, model)
    save_state(tmp_path, state)
    assert_is(loaded(tmp_path), state)

    save(tmp_path, model, overwrite=True)
    assert not list(tmp_path.glob("training*"))
    save(tmp_path, model)
    save_state(tmp_path, state)


def test_another_model_is_replaced_only_if_that_is_meant(tmp_path):
    folder, source = tmp_path / "folder", tmp_path / "source"
    state = trained(1)
    save(source, state["model"])
    save(folder, {"other": torch.ones(2)})
    for call in (lambda: save_state(folder, state), lambda: convert(source, folder, None, None)):
        with pytest.raises(PydistError, match="would delete other from.*overwrite=True"):
            call()
    save_state(folder, state, overwrite=True)
    assert_is(loaded(folder), state)


@pytest.mark.parametrize(("value", "words"), [(math.nan, "a NaN"), (-math.inf, "an infinity")])
@pytest.mark.parametrize("spoilt", ["the model", "the exp_avg_sq"])
def test_finite_values_are_never_replaced_by_others(tmp_path, value, words, spoilt):
    good, bad = trained(1), trained(2)
    weight = bad["model"][2].weight
    tensor = weight.data if spoilt == "the model" else bad["optimizer"].state[weight]["exp_avg_sq"]
    tensor[-1, -1] = value
    save_state(tmp_path / "run", good)
    before = files_in(tmp_path / "run")
    for options in ({}, {"overwrite": True}, {"background": True}):
        with pytest.raises(PydistError, match=f"2.weight has {words} in {spoilt}.*a new folder"):
            save_state(tmp_path / "run", bad, **options).wait()
        assert files_in(tmp_path / "run") == before

    for _ in range(2):
        save_state(tmp_path / "new", bad)
    back = loaded(tmp_path / "new")
    for name in ("model", "optimizer"):
        torch.testing.assert_close(back[name].state_dict(), bad[name].state_dict(), equal_nan=True)
    save_state(tmp_path / "new", good)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "float8_e4m3fn", "complex64"])
def test_a_plain_checkpoint_keeps_its_finite_values_too(tmp_path, dtype):
    good = {"w": torch.ones(3).to(getattr(torch, dtype))}
    bad = {"w": torch.tensor([1, math.nan, 1]).to(getattr(torch, dtype))}
    save(tmp_path / "good", good)
    save(tmp_path / "bad", bad)
    for call in (
        lambda: save(tmp_path / "good", bad, overwrite=True),
        lambda: convert(tmp_path / "bad", tmp_path / "good", None, None, overwrite=True),
    ):
        with pytest.raises(PydistError, match="w has a NaN in the model"):
            call()
    assert_same(stored(tmp_path / "good"), good)


def test_masks_bounds_and_plain_values_may_become_infinite(tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("causal", torch.zeros(2, 2))
    model.bound = nn.Parameter(torch.ones(()))
    for value in (1, -math.inf):
        model.causal[0, 1] = value
        model.bound.data.fill_(value)
        save_state(tmp_path / "run", {"model": model, "loss": math.nan}, background=True).wait()
        save(tmp_path / "module", model)
        save(tmp_path / "mapping", model.state_dict())

    # A mask that has always been infinite hides no bad step.
    model.causal[0, 0] = math.nan
    with pytest.raises(PydistError, match="causal has a NaN"):
        save(tmp_path / "module", model)


def test_a_cast_that_overflows_is_refused(tmp_path):
    model = nn.BatchNorm1d(2)
    model.register_buffer("causal", torch.tensor([0, torch.finfo(torch.float32).min]))
    save(tmp_path / "mask", model, dtype="float16")
    for name in ("running_var", "weight"):
        getattr(model, name).data[0] = 1e5
        with pytest.raises(PydistError, match=f"{name} has a value too large for float16"):
            save(tmp_path / "new", model, dtype="float16")
    assert not (tmp_path / "new").exists()

    # What was infinite already is no overflow, and a new folder takes it.
    save(tmp_path / "new", {"w": torch.tensor([1, math.inf])}, dtype="float16")


@ranks.on_ranks(2)
def test_every_rank_is_refused_alike(rank, tmp_path):
    trainer = Fsdp(DENSE)
    trainer.step(0)
    save_state(tmp_path / "run", trainer.state | {"step": 1})
    with pytest.raises(PydistError, match="has 'step', which"):
        save_state(tmp_path / "run", trainer.state)
    with pytest.raises(PydistError, match="disagree on overwrite"):
        save_state(tmp_path / "run", trainer.state, overwrite=rank == 0)

    publisher = pydist.Publisher(tmp_path / "place", trainer.state["model"], keep=1, grace=0)
    publisher.publish(1)
    shard = next(trainer.state["model"].parameters()).data.to_local()
    good = shard.clone()
    if rank == 1:
        shard[0] = math.inf
    with pytest.raises(PydistError, match="embed_tokens.weight has an infinity in the model"):
        save_state(tmp_path / "run", trainer.state | {"step": 2})
    # The second time nothing has changed since the last comparison.
    for _ in range(2):
        with pytest.raises(PydistError, match="embed_tokens.weight has an infinity, so nothing"):
            publisher.publish(2)

    shard.copy_(good)
    publisher.publish(2)
    layout = pydist.TorchLayout(model=pydist.read_model(tmp_path / "run"))
    saved, published = (
        pydist.load_checkpoint(tmp_path / name, layout, rank=0) for name in ("run", "place")
    )
    assert_same(dict(published), dict(saved))
