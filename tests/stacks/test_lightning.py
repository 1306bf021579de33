"""Sharded checkpoints that Lightning's Trainer and Fabric have saved, against their own loaders."""

import datetime
import sys
import warnings

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard

import pydist
from tests import ranks, stacks
from tests.checkpoint.state.other_trainers import assert_equal, converted, whole
from tests.checkpoint.state.trainers import DENSE
from tests.models import transformers_model
from tests.stacks.engines import STACKS

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.skipif("lightning" not in STACKS, reason="not asked for"),
]
BEGAN = datetime.datetime(2026, 5, 4, 3, 2, tzinfo=datetime.UTC)
TOKENS = torch.arange(48).view(6, 8)


def optimizer_and_scheduler(module):
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.01)
    return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])


def snapshot(module, optimizer, scheduler):
    moments = get_optimizer_state_dict(module, optimizer)
    return whole([module.state_dict(), moments, scheduler.state_dict()])


def fitted(seed, folder, resume_from=None):
    """A Trainer that has reached its second step."""
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Module(lightning.LightningModule):
        def __init__(self, began):
            super().__init__()
            self.save_hyperparameters()
            self.net = transformers_model(DENSE, seed=seed)

        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return self.net(batch, labels=batch).loss

        def configure_optimizers(self):
            optimizer, scheduler = optimizer_and_scheduler(self)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
        max_steps=2,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=folder,
    )
    options = {"ckpt_path": resume_from, "weights_only": False}
    trainer.fit(Module(BEGAN), torch.utils.data.DataLoader(TOKENS), **options)
    return trainer


def state_of(trainer):
    return {
        "model": trainer.lightning_module,
        "optimizer": trainer.optimizers[0],
        "scheduler": trainer.lr_scheduler_configs[0].scheduler,
    }


def save_and_resume_trainer(rank, folder):
    fitted(0, folder / "first").save_checkpoint(folder / "trainer")
    theirs = state_of(fitted(1, folder / "second", folder / "trainer"))
    ours = state_of(fitted(2, folder / "third"))
    ours["scheduler"].step()
    values = pydist.load_state(folder / "trainer", ours | {"hyper_parameters": None})
    assert values["global_step"] == 2
    assert values["hyper_parameters"] == {"began": BEGAN}
    wanted = snapshot(*theirs.values())
    assert_equal(snapshot(*ours.values()), wanted)
    if rank == 0:
        torch.save(wanted, folder / "trainer.pt")


def save_and_resume_fabric(folder):
    import lightning
    from lightning.fabric.strategies import ModelParallelStrategy

    def parallelize(model, mesh):
        return fully_shard(model, mesh=mesh["data_parallel"])

    strategy = ModelParallelStrategy(parallelize, data_parallel_size=2, tensor_parallel_size=1)
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()

    def made(seed):
        model = fabric.setup_module(transformers_model(DENSE, seed=seed))
        optimizer, scheduler = optimizer_and_scheduler(model)
        optimizer = fabric.setup_optimizers(optimizer)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def inner(state):
        return state["model"].module, state["optimizer"].optimizer, state["scheduler"]

    first, theirs, ours = made(0), made(1), made(2)
    fabric.backward(first["model"](TOKENS, labels=TOKENS).loss)
    first["optimizer"].step()
    first["scheduler"].step()
    fabric.save(folder / "fabric", first | {"step": 1})
    fabric.load(folder / "fabric", dict(theirs), weights_only=False)
    assert pydist.load_state(folder / "fabric", dict(zip(ours, inner(ours), strict=True))) == {
        "step": 1
    }
    assert_equal(snapshot(*inner(ours))[:2], snapshot(*inner(theirs))[:2])
    assert ours["scheduler"].state_dict() == first["scheduler"].state_dict()


def save_and_resume(rank, folder):
    sys.path[:0] = stacks.site("lightning")
    warnings.simplefilter("ignore")
    torch.serialization.add_safe_globals([datetime.datetime, datetime.timedelta, datetime.timezone])
    save_and_resume_trainer(rank, folder)
    save_and_resume_fabric(folder)


@pytest.mark.filterwarnings("ignore:.*also has")
def test_they_resume_and_convert(tmp_path):
    ranks.run(2, save_and_resume, tmp_path, seconds=280)
    weights, moments, _ = torch.load(tmp_path / "trainer.pt", weights_only=False)
    weights = {name.removeprefix("net."): tensor for name, tensor in weights.items()}

    # The model inside the LightningModule takes what is its own.
    model = transformers_model(DENSE, seed=5)
    optimizer, _ = optimizer_and_scheduler(model)
    pydist.load_state(tmp_path / "trainer", {"model": model, "optimizer": optimizer})
    assert_equal(model.state_dict(), weights)
    for name, parameter in model.named_parameters():
        assert_equal(optimizer.state[parameter], moments["state"][f"net.{name}"])

    model.config.save_pretrained(tmp_path / "config")
    opened = converted(tmp_path / "trainer", tmp_path / "out", "--model", tmp_path / "config")
    assert_equal(opened.state_dict(), weights)
