"""Real trainers that keep flat shards, FSDP1 and DeepSpeed, and the checks that both must pass."""

import contextlib
import copy
import os
import sys
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import fsdp

import pydist
from tests import entries, stacks
from tests.checkpoint.state.trainers import sharded
from tests.models import assert_same, fitting_config, transformers_model

# No size is a multiple of three ranks, so shards end within rows.
DENSE = fitting_config(tie_word_embeddings=True)
SPARSE = fitting_config("qwen3_moe", moe_intermediate_size=16)
TOKENS = torch.arange(12)[None]
Unit = fsdp.FullyShardedDataParallel


def adamw(parameters):
    return torch.optim.AdamW(parameters, 0.01)


def with_lora(model, **options):
    import peft

    warnings.filterwarnings("ignore", "pydist has no way to merge")
    torch.manual_seed(5)
    options = {"r": 3, "target_modules": ["q_proj", "down_proj"]} | options
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))


class FlatTrainer:
    def train(self, steps):
        for step in steps:
            self.step((TOKENS * (step + 1) + dist.get_rank()) % 50)
        return self

    def move_shards(self):
        pass

    def logits(self):
        with torch.no_grad():
            return self.model(input_ids=TOKENS).logits

    def plain(self):
        """An unsharded copy, from the library's own gather."""
        model = copy.deepcopy(self.pattern)
        gathered = self.gathered()
        model.to(next(iter(gathered.values())).dtype).load_state_dict(gathered)
        return model

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer}


class Fsdp1(FlatTrainer):
    def __init__(self, model, make_optimizer=adamw, **options):
        warnings.filterwarnings("ignore", module="torch")
        warnings.filterwarnings("ignore", "The `NO_SHARD`")
        self.pattern = copy.deepcopy(model)
        layers = {type(x) for x in model.modules() if "DecoderLayer" in type(x).__name__}
        options.setdefault("auto_wrap_policy", fsdp.wrap.ModuleWrapPolicy(layers))
        self.model = Unit(model, device_id=torch.device("cpu"), **options)
        self.optimizer = make_optimizer([x for x in self.model.parameters() if x.requires_grad])

    def step(self, tokens):
        self.model(input_ids=tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def gathered(self):
        return self.model.state_dict()

    def move_shards(self):
        """Give the shards other memory, as verl does when it offloads them, and spoil the old."""
        for unit in Unit.fsdp_modules(self.model):
            if unit._handle is not None:
                flat = unit._handle.flat_param
                old, flat.data = flat.data, flat.data.clone()
                unit._handle.flat_param_to("cpu")
                flat._local_shard = flat.data
                old.zero_()


class Fsdp2(FlatTrainer):
    def __init__(self, model, make_optimizer=adamw):
        self.model = sharded(model)
        self.optimizer = make_optimizer(list(self.model.parameters()))

    step = Fsdp1.step


def import_deepspeed():
    sys.path[:0] = stacks.site("deepspeed")
    os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": os.environ["LOCAL_WORLD_SIZE"]}
    warnings.simplefilter("ignore")
    vars(torch.jit).setdefault("script", lambda function: function)
    import deepspeed

    # Plain gloo, so that nothing is compiled.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return deepspeed


class Zero(FlatTrainer):
    """Parameters of up to 100 elements are persistent, so that whole copies of them stay around."""

    def __init__(self, model, make_optimizer=adamw, *, bf16=True, config=(), **zero):
        self.deepspeed = sys.modules.get("deepspeed") or import_deepspeed()
        self.pattern = copy.deepcopy(model)
        zero = {"stage": 3, "stage3_param_persistence_threshold": 100} | zero
        zero |= {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
        settings = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": zero,
            "bf16": {"enabled": bf16},
            **dict(config),
        }
        optimizer = make_optimizer([x for x in model.parameters() if x.requires_grad])
        self.model, self.optimizer, *_ = self.deepspeed.initialize(
            model=model, optimizer=optimizer, config=settings
        )

    def step(self, tokens):
        self.model.backward(self.model(input_ids=tokens, labels=tokens).loss)
        self.model.step()

    def gathered(self):
        with self.deepspeed.zero.GatheredParameters(list(self.model.parameters())):
            return {name: x.clone() for name, x in self.model.module.state_dict().items()}


@contextlib.contextmanager
def no_gather():
    """Both libraries gather through these, and pydist uses none of them."""
    with contextlib.ExitStack() as patches:
        for name in ("all_gather", "all_gather_into_tensor", "all_gather_single"):
            refusal = mock.Mock(side_effect=AssertionError("it gathers"))
            patches.enter_context(mock.patch.object(dist, name, refusal, create=True))
        yield


def stored(folder):
    return pydist.load_checkpoint(folder, pydist.TorchLayout(model=pydist.read_model(folder)))


def assert_every_entry_reads(trainer, folder):
    """Connected before the first step, each entry later gives what the library itself gathers."""
    import transformers

    with no_gather():
        layout = pydist.layout_of(trainer.model)
        steps = [entry(folder / entry.__name__, trainer.model) for entry in entries.ENTRIES]
    assert pydist.Layout.from_json(layout.to_json()) == layout
    spec = pydist.ModelSpec.from_hf_config(trainer.pattern.config)
    target = pydist.VllmLayout(model=spec, tp=2, dtype=layout.dtype)
    rank = dist.get_rank()
    into = pydist.allocate(target, rank) if rank < 2 else None
    with pydist.Resharder(pydist.plan_reshard(layout, target)) as sync:
        for number in range(2):
            trainer.train([number]).logits()
            with no_gather():
                sync.run(trainer.model, into, verify=True)
                for step in steps:
                    step()

    wanted = trainer.gathered()
    if into is not None:
        assert_same(into, pydist.shard_state_dict(wanted, target, rank))
    for name in ("checkpoint", "state"):
        reopened = transformers.AutoModelForCausalLM.from_pretrained(folder / name)
        assert_same(reopened.state_dict(), wanted)
    assert_same(stored(folder / "publisher"), stored(folder / "checkpoint"))


def assert_a_load_is_a_fresh_start(make, values, folder):
    """A trainer that was loaded computes, and then trains, as one that began with those weights."""
    if dist.get_rank() == 0:
        transformers_model(values, seed=1).save_pretrained(folder)
    pydist.barrier()
    fresh = make(transformers_model(values, seed=1))
    loaded = make(transformers_model(values, seed=2))
    loaded.logits()  # This leaves gathered copies of the old weights behind.
    with no_gather():
        pydist.load_checkpoint(folder, pydist.layout_of(loaded.model), into=loaded.model)
    assert loaded.logits().equal(fresh.logits())
    assert_same(loaded.train(range(2)).gathered(), fresh.train(range(2)).gathered())


def assert_adapters_are_sent(make, values, folder, **lora):
    """Merged and alone, an adapter on flat shards is what peft makes of the gathered model."""
    import safetensors.torch
    import transformers

    trainer = make(with_lora(transformers_model(values), **lora))
    with no_gather():
        merged = pydist.Publisher(folder / "merged", trainer.model)
        adapter = pydist.Publisher(folder / "adapter", trainer.model, lora="adapter")
    for step in range(2):
        trainer.train([step])
        trainer.move_shards()
        with no_gather():
            merged.publish(step)
            adapter.publish(step)
    with no_gather():
        pydist.save_state(folder / "state", {"model": trainer.model})

    plain = trainer.plain()
    plain.save_pretrained(own := folder / f"peft-{dist.get_rank()}", save_embedding_layers=False)
    wanted = safetensors.torch.load_file(own / "adapter_model.safetensors")
    assert_same(stored(folder / "adapter"), wanted)
    reopened = transformers.AutoModelForCausalLM.from_pretrained(folder / "state")
    torch.testing.assert_close(reopened.state_dict(), plain.merge_and_unload().state_dict())
    assert_same(stored(folder / "merged"), stored(folder / "state"))


def stored_state(folder):
    """All the tensors of a saved state, by their folders' roles and their logical names."""
    (own,) = folder.glob("training-state-*")
    moments = {path.name.partition("-")[2]: path for path in own.iterdir() if path.is_dir()}
    return {role: dict(stored(path)) for role, path in (moments | {"model": folder}).items()}


def assert_resumes(make, values, folder):
    """In the same layout a run goes on bit for bit. Returns the trainer, two steps further on."""
    first = make(transformers_model(values, seed=1)).train(range(2))
    with no_gather():
        pydist.save_state(folder, first.state, background=True).wait()
    wanted = first.train(range(2, 4)).gathered()
    # The second has no state yet, and the first has newer state.
    for trainer in (make(transformers_model(values, seed=2)), first):
        with no_gather():
            pydist.load_state(folder, trainer.state)
        assert_same(trainer.train(range(2, 4)).gathered(), wanted)
    return first


def assert_crosses(folder, values, makers):
    """A saved run passes through each other trainer unchanged. Returns the last, once loaded."""
    wanted = stored_state(folder)
    assert {"optimizer.model.exp_avg", "optimizer.model.exp_avg_sq"} < wanted.keys()
    for number, make in enumerate(makers):
        trainer = make(transformers_model(values, seed=3))
        pydist.load_state(folder, trainer.state)
        folder = folder.with_name(f"{folder.name}-{number}")
        pydist.save_state(folder, trainer.state)
        for role, tensors in stored_state(folder).items():
            assert_same(tensors, wanted[role])
    return trainer
