"""Folders that accelerate, transformers and DCP have really written, against their own loaders."""

import datetime
import decimal
import random
import shutil
import warnings
import zoneinfo

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
)

import pydist
from pydist import PydistError, load_state
from tests import ranks
from tests.checkpoint.fuzzing import fuzz_folder
from tests.checkpoint.publishing import seaweed
from tests.checkpoint.state.other_trainers import (
    assert_equal,
    converted,
    fresh_state,
    refusal_to_convert,
    uploaded,
    whole,
)
from tests.checkpoint.state.trainers import ADAM, DENSE, SPARSE, Fsdp, in_groups, unbroken
from tests.models import expected, transformers_model

pytestmark = pytest.mark.slow
BEGAN = datetime.datetime(2026, 5, 4, 3, 2, tzinfo=datetime.UTC)
ACCELERATES = ["SHARDED_STATE_DICT", "FULL_STATE_DICT", "by rank"]


def stepped(trainer):
    trainer.step(0)
    trainer.step(1)
    return trainer


def schedule(trainer, milestones=(1,)):
    return torch.optim.lr_scheduler.MultiStepLR(trainer.optimizer, milestones)


def snapshot(model, optimizer):
    return whole([model.state_dict(), get_optimizer_state_dict(model, optimizer)])


def draws():
    return [torch.rand(1).item(), np.random.rand(), random.random()]


class Box:
    """Any object with a state."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def accelerated(seed, kind, milestones):
    """accelerate keeps FSDP for GPUs, so the model is sharded first and it is then told so."""
    import accelerate

    trainer = Fsdp(DENSE, seed)
    accelerate.state.AcceleratorState._reset_state()
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.state.distributed_type = accelerate.DistributedType.FSDP
    accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type=kind
    )
    state = trainer.state | {"scheduler": schedule(trainer, milestones)}
    state["custom_checkpoint_0"] = Box({"seed": seed})
    accelerator._models.append(trainer.model)
    accelerator._optimizers.append(trainer.optimizer)
    accelerator._schedulers.append(state["scheduler"])
    accelerator.register_for_checkpointing(state["custom_checkpoint_0"])
    return trainer, accelerator, state


def write_accelerates(folder):
    from accelerate.utils import save_fsdp_model, save_fsdp_optimizer

    for kind in ("FULL_STATE_DICT", "SHARDED_STATE_DICT"):
        trainer, accelerator, _ = accelerated(0, kind, [7, 9])
        stepped(trainer)
        transformers.set_seed(40 + dist.get_rank())
        accelerator.save_state(folder / kind)
        dist.barrier()

    plugin, by_rank = accelerator.state.fsdp_plugin, folder / "by rank"
    save_fsdp_model(plugin, accelerator, trainer.model, by_rank, use_dcp=False)
    save_fsdp_optimizer(plugin, accelerator, trainer.optimizer, trainer.model, by_rank, 0, False)

    theirs, accelerator, _ = accelerated(1, kind, [1])
    accelerator.load_state(str(folder / kind))
    wanted = snapshot(theirs.model, theirs.optimizer), draws()
    ours, _, state = accelerated(2, kind, [1])
    assert load_state(folder / kind, state) == {"accelerator.step": 0}
    assert_equal((snapshot(ours.model, ours.optimizer), draws()), wanted)
    assert state["scheduler"].milestones == {7: 1, 9: 1}
    assert state["custom_checkpoint_0"].state == {"seed": 0}


def write_transformers(folder):
    from transformers.distributed import DistributedConfig
    from transformers.distributed.checkpoint import (
        load_optimizer_distributed,
        save_optimizer_distributed,
    )

    def opened(path):
        options = {"distributed_config": DistributedConfig(fsdp_size=2)}
        model = transformers.AutoModelForCausalLM.from_pretrained(path, **options)
        return model, torch.optim.AdamW(in_groups(model.parameters()), **ADAM)

    for name in ("dense", "sparse"):
        model, optimizer = opened(folder / name)
        for parameter in model.parameters():
            parameter.grad = parameter.detach().sin()
        optimizer.step()
        out = folder / f"distributed-{name}"
        model.save_pretrained(out, distributed_checkpoint=True)
        save_optimizer_distributed(model, optimizer, out / "optimizer" if name == "dense" else out)

        theirs, ours = opened(out), opened(folder / name)
        load_optimizer_distributed(*theirs, out / "optimizer" if name == "dense" else out)
        load_state(out, {"model": ours[0], "optimizer": ours[1]})
        wanted = snapshot(*theirs)
        assert_equal(snapshot(*ours), wanted)
        if dist.get_rank() == 0:
            torch.save(wanted, folder / f"distributed-{name}.pt")


def write_dcp(folder):
    trainer, rank = stepped(Fsdp(SPARSE)), dist.get_rank()
    flattened = StateDictOptions(flatten_optimizer_state_dict=True)
    model, optimizer = get_state_dict(trainer.model, trainer.optimizer, options=flattened)
    ema = {"decay": 0.5, "shadow": {name: 2 * tensor for name, tensor in model.items()}}
    extras = {"ema": ema, "began": BEGAN, "price": decimal.Decimal(3), "step": torch.tensor(2)}
    circle = []
    circle.append(circle)
    extras |= {"zoned": BEGAN.astimezone(zoneinfo.ZoneInfo("UTC")), "circle": (circle,)}
    dcp.save(model | {"optimizer": optimizer} | extras, checkpoint_id=folder / "at the top")

    state = {"model": model, "optimizer": optimizer, "step": 2, "loss": rank / 2}
    dcp.save(state, checkpoint_id=folder / "no collectives", use_collectives=False)
    dist.barrier()
    fresh = Fsdp(SPARSE, 1)
    assert load_state(folder / "no collectives", fresh.state) == {"step": 2, "loss": rank / 2}
    assert_equal(snapshot(fresh.model, fresh.optimizer), snapshot(trainer.model, trainer.optimizer))

    shadow = Box({"decay": 0.0, "shadow": {name: 0 * x for name, x in model.items()}})
    load_state(folder / "at the top", fresh.state | {"ema": shadow, "step": None})
    assert_equal(whole(shadow.state), whole(ema))


def write(rank, folder):
    warnings.simplefilter("ignore")
    write_dcp(folder)
    write_transformers(folder)
    write_accelerates(folder)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """It is also the test that they resume in their own layout."""
    folder = tmp_path_factory.mktemp("trainers")
    for name, values in {"dense": DENSE, "sparse": SPARSE}.items():
        transformers_model(values).save_pretrained(folder / name)
    ranks.run(2, write, folder, seconds=280)
    return folder


@pytest.mark.filterwarnings("ignore:.*also has")
@pytest.mark.parametrize("name", [*ACCELERATES, "at the top", "no collectives"])
def test_it_converts_and_resumes_in_one_process(saved, name, tmp_path):
    kind, values = ("dense", DENSE) if name in ACCELERATES else ("sparse", SPARSE)
    options = ["--model", saved / kind]
    trainer = Fsdp(values, 1)
    opened = converted(saved / name, tmp_path, *options)
    wanted = expected(unbroken(trainer.layout.model, 2), pydist.layout_of(opened), 0)
    torch.testing.assert_close(opened.state_dict(), wanted)

    load_state(saved / name, trainer.state, skip=["loss", "ema"])
    trainer.step(2)
    trainer.assert_is_unbroken(3)


@pytest.mark.parametrize("name", ["dense", "sparse"])
def test_a_distributed_save_pretrained_converts_and_resumes(saved, name, tmp_path):
    folder, wanted = saved / f"distributed-{name}", torch.load(saved / f"distributed-{name}.pt")
    assert_equal(converted(folder, tmp_path).state_dict(), wanted[0])
    model = transformers.AutoModelForCausalLM.from_pretrained(saved / name)
    optimizer = torch.optim.AdamW(in_groups(model.parameters()))
    load_state(folder, {"model": model, "optimizer": optimizer})
    assert_equal(snapshot(model, optimizer), wanted)


@pytest.mark.store
@pytest.mark.filterwarnings("ignore:.*also has")
def test_they_convert_and_resume_from_a_bucket(saved, tmp_path, monkeypatch):
    with seaweed.serving(tmp_path) as port:
        for variable, value in seaweed.environment(port).items():
            monkeypatch.setenv(variable, value)
        for name in [*ACCELERATES, "distributed-dense", "at the top", "no collectives"]:
            url = uploaded(port, saved / name)
            kind, values = ("sparse", SPARSE) if name[:3] in ("at ", "no ") else ("dense", DENSE)
            results = []
            for number, source in enumerate([saved / name, url]):
                state = Fsdp(values, number).state
                load_state(source, state, skip=["loss", "ema"])
                opened = converted(source, tmp_path / f"{name}{number}", "--model", saved / kind)
                results.append([snapshot(*state.values()), opened.state_dict()])
            assert_equal(*results)


def test_an_entry_is_read_only_if_it_is_asked_for(saved):
    state = Fsdp(SPARSE).state
    with pytest.warns(UserWarning, match="also has price, zoned, circle, which"):
        values = load_state(saved / "at the top", state | {"began": None}, skip="ema")
    assert values == {"began": BEGAN, "step": 2}
    with pytest.raises(PydistError, match="price .*names decimal.Decimal, and pydist runs no code"):
        load_state(saved / "at the top", state | {"price": None})


def test_what_differed_between_the_ranks_fits_no_other_size(saved):
    with pytest.raises(PydistError, match="loss differed between the 2 ranks"):
        load_state(saved / "no collectives", Fsdp(SPARSE).state)


@pytest.mark.parametrize(
    ("name", "lost", "message"),
    [
        ("no collectives", "__1.metadata", "__1.metadata is missing"),
        ("at the top", ".metadata", "its save did not finish"),
        ("distributed-dense", "shard-00002-*", "has shape"),
        ("distributed-dense", "config.json", "--model"),
        ("by rank", "pytorch_model_fsdp_0_rank1.bin", "the file of a rank is missing"),
    ],
)
def test_a_folder_that_lacks_a_file_is_refused(saved, name, lost, message, tmp_path, capsys):
    folder = shutil.copytree(saved / name, tmp_path / "copy")
    (file,) = folder.glob(lost)
    file.unlink()
    assert message in refusal_to_convert(folder, tmp_path / "out", capsys)


def resume(folder):
    is_dense = folder.name in (*ACCELERATES, "distributed-dense")
    load_state(folder, fresh_state(DENSE if is_dense else SPARSE), skip=["loss", "ema"])


@pytest.mark.parametrize(
    ("name", "patterns"),
    [
        ("by rank", ["pytorch_model*", "optimizer*"]),
        ("FULL_STATE_DICT", ["pytorch_model*", "optimizer*", "random_states*"]),
        ("no collectives", ["*.metadata"]),
        ("distributed-dense", ["shard-*", "shard-*", ".metadata"]),
    ],
)
def test_a_changed_file_is_read_or_refused(saved, name, patterns, tmp_path):
    fuzz_folder(saved / name, tmp_path, patterns, resume)


def test_a_folder_within_the_checkpoint_is_told_apart(saved, tmp_path, capsys):
    folder = saved / "SHARDED_STATE_DICT"
    with pytest.raises(PydistError, match=f"no optimizer.*give {folder}"):
        load_state(folder / "pytorch_model_fsdp_0", Fsdp(DENSE).state)
    assert f"give {folder}" in refusal_to_convert(folder / "optimizer_0", tmp_path, capsys)


@pytest.mark.parametrize("has_lora", [False, True])
def test_a_checkpoint_of_transformers_trainer_resumes(tmp_path, has_lora):
    def trainer(seed):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=3, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
        )
        rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(8))] * 32
        model = transformers_model(SPARSE, seed=0 if has_lora else seed)
        if has_lora:
            import peft

            config = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
            model = peft.get_peft_model(model, config)
        return transformers.Trainer(model, arguments, train_dataset=rows)

    with warnings.catch_warnings(action="ignore"):
        trainer(0).train()
        theirs, ours = trainer(1), trainer(2)
        for each in (theirs, ours):
            each.create_optimizer_and_scheduler(3)
        if has_lora:
            theirs._load_from_checkpoint(str(tmp_path / "checkpoint-2"))
        theirs._load_optimizer_and_scheduler(str(tmp_path / "checkpoint-2"))
        theirs._load_rng_state(str(tmp_path / "checkpoint-2"))
    wanted = draws()
    state = {"model": ours.model, "optimizer": ours.optimizer, "scheduler": ours.lr_scheduler}
    assert load_state(tmp_path / "checkpoint-2", state)["global_step"] == 2
    assert draws() == wanted
    assert_equal(ours.optimizer.state_dict(), theirs.optimizer.state_dict())
    assert ours.lr_scheduler.state_dict() == theirs.lr_scheduler.state_dict()
    opened = transformers.AutoModelForCausalLM.from_pretrained
    model = theirs.model if has_lora else opened(tmp_path / "checkpoint-2")
    assert_equal(ours.model.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_model_is_found_within_the_module_that_was_saved(tmp_path):
    model = transformers_model(DENSE)
    inner = torch.nn.ModuleDict({"net": model})
    wrapper = torch.nn.ModuleDict({"outer": inner})
    optimizer = torch.optim.AdamW(wrapper.parameters())
    state = {"model": wrapper.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.save(state, checkpoint_id=tmp_path / "one")
    other = transformers_model(DENSE, seed=1)
    pydist.load_checkpoint(tmp_path / "one", pydist.layout_of(other), into=other)
    assert_equal(other.state_dict(), model.state_dict())
    with pytest.raises(PydistError, match="only numbers .* another module"):
        load_state(tmp_path / "one", fresh_state(DENSE))

    inner["head"] = torch.nn.Linear(2, 2)
    dcp.save(wrapper.state_dict(), checkpoint_id=tmp_path / "head")
    with pytest.raises(PydistError, match="outer.head.bias.*no place"):
        pydist.load_checkpoint(tmp_path / "head", pydist.layout_of(other))
    inner["teacher"] = other
    dcp.save(wrapper.state_dict(), checkpoint_id=tmp_path / "two")
    with pytest.raises(PydistError, match="each of outer.net, outer.teacher"):
        pydist.load_checkpoint(tmp_path / "two", pydist.layout_of(other))
