"""Folders that DeepSpeed's ZeRO has saved on three CPU ranks, against its own `zero_to_fp32`."""

import shutil

import pytest
import torch

import pydist
from tests import ranks
from tests.checkpoint.fuzzing import fuzz_folder
from tests.checkpoint.state.other_trainers import assert_equal, converted, refusal_to_convert
from tests.checkpoint.state.trainers import DENSE, SPARSE, in_groups
from tests.flat_trainers import import_deepspeed
from tests.models import transformers_model
from tests.stacks.engines import STACKS

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.skipif("deepspeed" not in STACKS, reason="not asked for"),
]
FROZEN = "model.layers.0.self_attn.o_proj.weight"
RUNS = {
    "stage-1": (DENSE, {"stage": 1}, False),
    "stage-2": (SPARSE, {"stage": 2}, True),
    "stage-3": (DENSE, {"stage": 3, "sub_group_size": 2000}, True),
}


def save(rank, folder):
    deepspeed = import_deepspeed()
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    for name, (values, zero, is_bf16) in RUNS.items():
        model = transformers_model(values)
        frozen = {FROZEN: model.get_parameter(FROZEN).requires_grad_(False).clone()}
        settings = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": zero | {"reduce_bucket_size": 5000, "allgather_bucket_size": 5000},
            "bf16": {"enabled": is_bf16},
        }
        optimizer = torch.optim.AdamW(in_groups(model.parameters()))
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
        tokens = torch.arange(rank, rank + 8)[None]
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
        engine.save_checkpoint(folder / name, client_state={"epoch": 4})
        if rank == 0:
            model.config.save_pretrained(folder / name)
            # At stage 1, DeepSpeed's script leaves out what is frozen.
            weights = frozen | get_fp32_state_dict_from_zero_checkpoint(str(folder / name))
            torch.save({key: x.float() for key, x in weights.items()}, folder / f"{name}.pt")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    ranks.run(3, save, folder := tmp_path_factory.mktemp("deepspeed"), seconds=280)
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_it_converts_and_loads_as_its_float32_masters(saved, name, tmp_path):
    wanted = torch.load(saved / f"{name}.pt")
    assert_equal(converted(saved / name, tmp_path).state_dict(), wanted)

    model = transformers_model(RUNS[name][0], seed=1)
    pydist.load_checkpoint(saved / name / "global_step1", pydist.layout_of(model), into=model)
    assert_equal(model.state_dict(), wanted)


def test_its_optimizer_is_refused_by_name(saved):
    model = transformers_model(DENSE, seed=1)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with pytest.raises(pydist.PydistError, match="DeepSpeed's.*engine.load_checkpoint"):
        pydist.load_state(saved / "stage-1", state)
    values = pydist.load_state(saved / "stage-1", {"model": model}, skip="optimizer")
    assert (values["global_steps"], values["epoch"]) == (1, 4)


@pytest.mark.parametrize("name", ["stage-1", "stage-3"])
def test_a_lost_file_is_named(saved, name, tmp_path, capsys):
    folder = shutil.copytree(saved / name, tmp_path / "copy")
    (file,) = folder.glob("*/*zero_pp_rank_2_mp_rank_00_optim_states.pt")
    file.unlink()
    assert f"{file.name} is missing" in refusal_to_convert(folder, tmp_path / "out", capsys)


def load_dense(folder):
    model = transformers_model(DENSE)
    pydist.load_checkpoint(folder, pydist.layout_of(model), into=model)


@pytest.mark.parametrize("name", ["stage-1", "stage-3"])
def test_a_changed_file_is_read_or_refused(saved, name, tmp_path):
    fuzz_folder(saved / name, tmp_path, ["*rank_0_*.pt", "*.pt"], load_dense)
