"""What verl's own manager saves of a model with a LoRA, against its own loader and peft's merge."""

import json
import shutil

import pytest
import torch

import pydist
from pydist import PydistError
from tests import ranks
from tests.checkpoint.state.other_trainers import assert_equal, converted, refusal_to_convert, whole
from tests.checkpoint.state.trainers import DENSE, sharded
from tests.models import expected, transformers_model
from tests.stacks import use_without_ray
from tests.stacks.engines import STACKS

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.skipif("verl" not in STACKS, reason="not asked for"),
]
RUNS = {"with base": False, "only lora": True}


def with_lora(seed, **changes):
    import peft

    model = transformers_model(DENSE)
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | changes
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config)


def state_of(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def snapshot(state):
    return whole({name: entry.state_dict() for name, entry in state.items()})


def save_and_resume(rank, folder):
    use_without_ray("verl")
    from verl.trainer.config import CheckpointConfig
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    for name, is_only_lora in RUNS.items():
        first, theirs, ours = (state_of(sharded(with_lora(seed))) for seed in range(3))
        for parameter in first["model"].parameters():
            parameter.grad = parameter.detach().sin() if parameter.requires_grad else None
        first["optimizer"].step()
        first["scheduler"].step()

        config = CheckpointConfig(save_lora_only=is_only_lora)
        actor = str(folder / name / "global_step_1" / "actor")
        FSDPCheckpointManager(*first.values(), checkpoint_config=config).save_checkpoint(actor)
        FSDPCheckpointManager(*theirs.values(), checkpoint_config=config).load_checkpoint(actor)
        pydist.load_state(folder / name / "global_step_1", ours)
        wanted = snapshot(theirs)
        assert_equal(snapshot(ours), wanted)
        if rank == 0:
            torch.save(wanted, folder / "wanted.pt")
            (folder / name / "latest_checkpointed_iteration.txt").write_text("1")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """It is also the test that they resume in their own layout."""
    ranks.run(2, save_and_resume, folder := tmp_path_factory.mktemp("verl"), seconds=280)
    transformers_model(DENSE).save_pretrained(folder / "base")
    return folder


@pytest.fixture(scope="module")
def merged(saved):
    model = with_lora(5)
    model.load_state_dict(torch.load(saved / "wanted.pt")["model"])
    return model.merge_and_unload().state_dict()


@pytest.mark.parametrize("name", RUNS)
def test_it_converts_as_peft_merges_it(saved, merged, name, tmp_path):
    options = ["--model", saved / "base"] if RUNS[name] else []
    torch.testing.assert_close(converted(saved / name, tmp_path, *options).state_dict(), merged)


def test_each_rank_of_an_engine_gets_its_part_of_the_merge(saved, merged):
    layout = pydist.VllmLayout(model=pydist.read_model(saved / "with base"), tp=2)
    for rank in layout.ranks:
        got = pydist.load_checkpoint(saved / "with base", layout, rank=rank)
        torch.testing.assert_close(dict(got), expected(merged, layout, rank))


@pytest.mark.parametrize("name", RUNS)
def test_it_resumes_in_one_process_and_into_no_other_lora(saved, name):
    state = state_of(with_lora(5))
    pydist.load_state(saved / name, state)
    assert_equal(snapshot(state), torch.load(saved / "wanted.pt"))
    with pytest.raises(PydistError, match="lora_alpha"):
        pydist.load_state(saved / name, state_of(with_lora(5, lora_alpha=4)))
    with pytest.raises(PydistError, match="only one of it and model trains|the source lacks"):
        pydist.load_state(saved / name, state_of(with_lora(5, target_modules=["q_proj"])))


def test_what_cannot_be_merged_is_refused(saved, tmp_path, capsys):
    out = tmp_path / "out"
    assert "--model BASE" in refusal_to_convert(saved / "only lora", out, capsys)
    folder = shutil.copytree(saved / "with base" / "global_step_1" / "actor", tmp_path / "actor")
    settings = folder / "lora_train_meta.json"
    settings.write_text(json.dumps({"r": 8, "lora_alpha": 12}))
    assert "has rank 4, and its settings say 8" in refusal_to_convert(folder, out, capsys)
    settings.unlink()
    assert "nothing there gives its scale" in refusal_to_convert(folder, out, capsys)
    assert not out.exists()
