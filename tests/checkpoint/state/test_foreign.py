"""Checkpoints that DCP, megatron-core and verl have really written."""

import argparse
import contextlib
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import typing
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import pydist
from pydist import PydistError, cli, load_state
from pydist.checkpoint.readers.dispatch import read_checkpoint
from tests import ranks
from tests.checkpoint.fuzzing import fuzz_folder
from tests.checkpoint.state.other_trainers import fresh_state
from tests.checkpoint.state.small_runs import trained
from tests.checkpoint.state.trainers import DENSE, SPARSE, Fsdp, Megatron, pretend_cuda, unbroken
from tests.models import assert_same, expected, transformers_model
from tests.stacks import site, use_without_ray
from tests.stacks.engines import STACKS

pytestmark = pytest.mark.slow
MODELS = {"dense": DENSE, "sparse": SPARSE}


def schedule(trainer):
    return torch.optim.lr_scheduler.MultiStepLR(trainer.optimizer, [7, 9])


def stepped(trainer):
    for step in range(2):
        trainer.step(step)
    return trainer


def write_dcp(folder):
    for name, values in MODELS.items():
        model, optimizer = get_state_dict(
            (trainer := stepped(Fsdp(values))).model, trainer.optimizer
        )
        state = {"app": {"model": model, "optim": optimizer}, "scheduler": schedule(trainer)}
        dcp.save(state | {"step": 2}, checkpoint_id=folder / f"dcp-{name}")
    dcp.save(model, checkpoint_id=folder / "dcp-bare")


def save_with_megatron(folder, name, values, options, kind, prepare=stepped):
    """Returns the trainer, as it was saved."""
    from megatron.core import dist_checkpointing

    trainer = prepare(Megatron(values, **options))
    state = {"model": trainer.model[0].module.sharded_state_dict(), "iteration": 2}
    metadata = {"distrib_optim_sharding_type": kind} if kind else {}
    state["optimizer"] = trainer.optimizer.sharded_state_dict(state, metadata=metadata)
    state["args"] = argparse.Namespace(params_dtype=torch.bfloat16, exit_signal=signal.SIGTERM)
    (folder / f"megatron-{name}").mkdir(exist_ok=True)
    dist_checkpointing.save(state, folder / f"megatron-{name}", validate_access_integrity=False)
    return trainer


@contextlib.contextmanager
def megatron_on_the_cpu():
    pretend_cuda()
    fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = torch.multiprocessing.get_context = lambda *_: fork
    yield
    for child in multiprocessing.active_children():
        child.kill()


def write_megatron(folder):
    save_with_megatron(folder, "dense", DENSE, {"tp": 2}, "fully_reshardable")
    save_with_megatron(folder, "sparse", SPARSE, {"ep": 2, "is_spread": False}, None)
    save_with_megatron(folder, "buckets", DENSE, {"pp": 2}, "dp_reshardable")


def write_as_verl_lays_out(folder):
    """Megatron's own files, in the folders into which verl's Megatron workers put them."""
    from megatron.core import dist_checkpointing

    trainer = stepped(Megatron(DENSE))
    model = trainer.model[0].module.sharded_state_dict()
    metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
    optimizer = trainer.optimizer.sharded_state_dict({"model": model}, metadata=metadata)
    actor = folder / "verl-megatron" / "actor"
    for name, part in {"optimizer": optimizer, "model": model}.items():
        (actor / name / "dist_ckpt").mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save({name: part}, actor / name / "dist_ckpt")
    (actor / "ckpt_contents.json").write_text("{}")


def write(rank, folder):
    write_dcp(folder)
    with megatron_on_the_cpu():
        write_megatron(folder)
        write_as_verl_lays_out(folder)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    ranks.run(2, write, folder := tmp_path_factory.mktemp("foreign"))
    for name, values in MODELS.items():
        transformers_model(values).save_pretrained(folder / name)
        (folder / name / "tokenizer.json").write_text("{}")
    return folder


def check_weights(folder, config, out, dtype):
    """In an engine's layout, and converted for transformers."""
    model = pydist.read_model(config)
    full = {name: x.to(dtype) for name, x in unbroken(model, 2).items()}
    layout = pydist.VllmLayout(model=model, tp=2, dtype=dtype)
    for rank in layout.ranks:
        got = dict(pydist.load_checkpoint(folder, layout, rank=rank))
        torch.testing.assert_close(got, expected(full, layout, rank))
    assert cli.main(["convert", str(folder), str(out), "--model", str(config)]) == 0
    opened = transformers.AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(opened.state_dict(), expected(full, pydist.layout_of(opened), 0))
    assert opened.dtype == dtype


@pytest.mark.parametrize("name", ["dcp-dense", "dcp-sparse", "megatron-dense", "megatron-sparse"])
def test_it_loads_converts_and_resumes_in_one_process(saved, name, tmp_path):
    writer, kind = name.split("-")
    dtype = torch.float32 if writer == "dcp" else torch.bfloat16
    check_weights(saved / name, saved / kind, tmp_path, dtype)
    assert sorted(os.listdir(tmp_path))[-1] == "tokenizer.json"
    trainer = Fsdp(MODELS[kind], 1)
    if writer == "dcp":
        scheduler = torch.optim.lr_scheduler.MultiStepLR(trainer.optimizer, [1])
        assert load_state(saved / name, trainer.state | {"scheduler": scheduler}) == {"step": 2}
        assert scheduler.milestones == {7: 1, 9: 1}
    else:
        with pytest.warns(UserWarning, match="also has args"):
            assert load_state(saved / name, trainer.state) == {"iteration": 2}
    trainer.step(2)
    trainer.assert_is_unbroken(3)


@pytest.mark.filterwarnings("ignore:.*also has args")
def test_megatrons_default_format_is_found_in_its_run_and_resumes(saved, tmp_path):
    shutil.copytree(saved / "megatron-buckets", tmp_path / "run" / "iter_0000002")
    (tmp_path / "run" / "iter_0000003").mkdir()  # A save that has not finished.
    (tmp_path / "run" / "latest_checkpointed_iteration.txt").write_text("2")
    check_weights(tmp_path / "run", saved / "dense", tmp_path / "out", torch.bfloat16)
    trainer = Fsdp(DENSE, 1)
    assert load_state(tmp_path / "run", trainer.state) == {"iteration": 2}
    trainer.step(2)
    trainer.assert_is_unbroken(3)


def test_an_optimizer_that_verl_keeps_apart_from_megatrons_model_resumes(saved):
    trainer = Fsdp(DENSE, 1)
    load_state(saved / "verl-megatron", trainer.state)
    trainer.step(2)
    trainer.assert_is_unbroken(3)


def with_equal_norms(trainer):
    """As early in a run, when no norm's weight has left 1 yet, though their moments differ."""
    stepped(trainer)
    for name, parameter in trainer.named.items():
        if "norm" in name:
            parameter.data.fill_(1)
    trainer.optimizer.reload_model_params()
    return trainer


def moments_of(trainer):
    parts = getattr(trainer.optimizer, "chained_optimizers", [trainer.optimizer])
    groups = [(part.optimizer, group) for part in parts for group in part.optimizer.param_groups]
    return [(x, inner.state[x]) for inner, group in groups for x in group["params"]]


@ranks.on_ranks(4, seconds=280)
def test_megatrons_buckets_give_each_parameter_its_own_moments(rank, tmp_path):
    warnings.filterwarnings("ignore", ".*also has args")
    cases = [
        (DENSE, {"tp": 2}, {"pp": 2}),
        (DENSE, {"tp": 2, "pp": 2}, None),
        (SPARSE, {"tp": 2, "ep": 2}, {"ep": 4}),
    ]
    with megatron_on_the_cpu():
        for number, (values, options, other_cut) in enumerate(cases):
            arguments = values, options, "dp_reshardable"
            first = save_with_megatron(tmp_path, f"equal{number}", *arguments, with_equal_norms)
            second = Megatron(values, 1, **options)
            load_state(tmp_path / f"megatron-equal{number}", second.state, layout=second.layout)
            torch.testing.assert_close(moments_of(second), moments_of(first), atol=0, rtol=0)
            if other_cut:
                save_with_megatron(tmp_path, number, *arguments)
                third = Megatron(values, 1, **other_cut)
                load_state(tmp_path / f"megatron-{number}", third.state, layout=third.layout)
                third.step(2)
                third.assert_is_unbroken(3)


def resume_dense(folder):
    load_state(folder, fresh_state(DENSE), skip="args")


@pytest.mark.parametrize("name", ["dcp-dense", "megatron-dense", "megatron-buckets"])
def test_a_changed_file_is_read_or_refused(saved, name, tmp_path):
    others = ["common.pt"] if name.startswith("megatron") else []
    fuzz_folder(
        saved / name, tmp_path, [".metadata", ".metadata", "*.distcp", *others], resume_dense
    )


@ranks.on_ranks(4)
def test_megatron_resumes_from_either_in_another_cut(rank, saved):
    pretend_cuda()
    warnings.filterwarnings("ignore", ".*also has (args|scheduler)")
    for name, options in [
        ("megatron-dense", {"pp": 2}),
        ("megatron-sparse", {"ep": 4}),
        ("dcp-sparse", {"tp": 2, "ep": 2}),
    ]:
        trainer = Megatron(MODELS[name.split("-")[1]], 1, **options)
        load_state(saved / name, trainer.state, layout=trainer.layout)
        trainer.step(2)
        trainer.assert_is_unbroken(3)


def test_a_model_is_read_with_no_torch_and_quantised_from_any_offset(saved, tmp_path):
    script = "import sys, pydist; model = pydist.read_model(sys.argv[1])"
    script += "; print(len(model.shapes), 'torch' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", script, saved / "dcp-dense"])
        == b"25 False\n"
    )
    model = pydist.read_model(saved / "sparse")
    coded = pydist.TorchLayout(model=model, dtype="float16").quantized(
        pydist.BlockFp8(block=(4, 4))
    )
    assert (
        cli.main(["convert", str(saved / "dcp-bare"), str(tmp_path), f"--model={saved / 'sparse'}"])
        == 0
    )
    assert_same(
        pydist.load_checkpoint(saved / "dcp-bare", coded), pydist.load_checkpoint(tmp_path, coded)
    )


def test_a_dcp_folder_tells_how_many_ranks_saved_it(saved):
    assert read_checkpoint(saved / "dcp-dense").size == 2


def test_what_cannot_be_read_is_refused_by_name(saved):
    with pytest.raises(PydistError, match="is Megatron's, and has no config"):
        pydist.read_model(saved / "megatron-dense")
    for changes, message in [
        (
            {"intermediate_size": 24},
            r"linear_fc1.weight as \(96, 32\), and the model's config gives",
        ),
        ({"num_hidden_layers": 1}, "has decoder.layers.1.* which the model's config lacks"),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
    ]:
        layout = pydist.TorchLayout(model=pydist.ModelSpec.from_hf_config(DENSE | changes))
        with pytest.raises(PydistError, match=message):
            pydist.load_checkpoint(saved / "megatron-dense", layout)
    tied = pydist.ModelSpec.from_hf_config(SPARSE | {"tie_word_embeddings": True})
    with pytest.raises(PydistError, match="lm_head.weight differs from model.embed_tokens.weight"):
        pydist.load_checkpoint(saved / "dcp-sparse", pydist.TorchLayout(model=tied))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_two_modules_of_one_shape_each_get_their_own_state(tmp_path):
    def made(steps):
        actor, critic = trained(steps, 1), trained(2 * steps, 2)
        return {
            "actor": actor["model"],
            "critic": critic["model"],
            "a": actor["optimizer"],
            "c": critic["optimizer"],
        }

    first, second = {name: x.state_dict() for name, x in made(1).items()}, made(0)
    dcp.save({"app": first | {"epoch": 3, "more": [1]}}, checkpoint_id=tmp_path)
    with pytest.warns(UserWarning, match="also has more, which"):
        assert load_state(tmp_path, second) == {"epoch": 3}
    torch.testing.assert_close({name: x.state_dict() for name, x in second.items()}, first)
    with pytest.raises(PydistError, match="no module called 'model'; it has app.actor, app.critic"):
        pydist.read_model(tmp_path)
    with pytest.raises(PydistError, match="a is not the kind that was saved: only one has betas"):
        load_state(tmp_path, second | {"a": torch.optim.SGD(second["actor"].parameters())})


def with_options(saved, name, folder, **options):
    """A copy of a Megatron checkpoint, whose `args` have these options."""
    shutil.copytree(saved / name, folder, dirs_exist_ok=True)
    common = torch.load(folder / "common.pt", weights_only=False)
    vars(common["args"]).update(options)
    torch.save(common, folder / "common.pt")
    return folder


def test_megatrons_options_must_fit_the_config(saved, tmp_path):
    model = pydist.read_model(saved / "dense")
    layout, folder = pydist.TorchLayout(model=model), tmp_path / "megatron"
    wanted = pydist.load_checkpoint(saved / "megatron-dense", layout)
    right = {"rotary_base": 10000, "norm_epsilon": 1e-6, "swiglu": True, "use_rope_scaling": False}
    right |= {"group_query_attention": True, "num_query_groups": DENSE["num_key_value_heads"]}
    with_options(saved, "megatron-dense", folder, **right)
    assert_same(pydist.load_checkpoint(folder, layout), wanted)

    for wrong, name in [
        ({"norm_epsilon": 1e-5}, "layernorm_epsilon"),
        ({"swiglu": False}, "activation_func"),
        ({"use_rope_scaling": True}, "rotary_scaling"),
        ({"rotary_percent": 0.5}, "rotary_percent"),
        ({"rotary_interleaved": True}, "rotary_interleaved"),
        ({"window_size": (4, 0)}, "window_size"),
        ({"rotary_base": 1000000}, "rotary_base"),
    ]:
        with_options(saved, "megatron-dense", folder, **right | wrong)
        with pytest.raises(PydistError, match=f"has {name}=.*allow_different"):
            pydist.load_checkpoint(folder, layout)
        assert_same(pydist.load_checkpoint(folder, layout, allow_different=name), wanted)

    # This config leaves rope_theta to its default.
    with pytest.raises(PydistError, match="has rotary_base=1000000"):
        load_state(folder, Fsdp(DENSE).state, model=pydist.ModelSpec.from_hf_config(DENSE))
    command = ["convert", str(folder), str(tmp_path / "out"), f"--model={saved / 'dense'}"]
    assert cli.main(command) == 2
    assert cli.main([*command, "--allow-different=rope_theta"]) == 0

    # Megatron-Bridge saves no args.
    common = torch.load(folder / "common.pt", weights_only=False)
    torch.save({key: common[key] for key in common.keys() - {"args"}}, folder / "common.pt")
    activation = "activation_func: {_target_: torch.nn.functional.silu}"
    (folder / "run_config.yaml").write_text(f"model: {{rotary_base: 10000, {activation}}}")
    assert_same(pydist.load_checkpoint(folder, layout), wanted)
    (folder / "run_config.yaml").write_text("model: {rotary_base: 500000}")
    with pytest.raises(PydistError, match="has rotary_base=500000"):
        pydist.load_checkpoint(folder, layout)


@pytest.mark.filterwarnings("ignore:.*also has args")
def test_megatrons_weight_decay_goes_to_the_parameters_that_had_it(saved, tmp_path):
    def decays(folder, decayed):
        model = Fsdp(DENSE).model
        groups = [
            {"params": [x for name, x in model.named_parameters() if decayed(name, x) == wanted]}
            for wanted in (True, False)
        ]
        optimizer = torch.optim.AdamW([group for group in groups if group["params"]])
        load_state(folder, {"model": model, "optimizer": optimizer})
        return [group["weight_decay"] for group in optimizer.param_groups]

    assert decays(saved / "megatron-dense", lambda _, x: x.ndim > 1) == [0.1, 0]
    with pytest.raises(PydistError, match="weight_decay"):
        decays(saved / "megatron-dense", lambda *_: True)
    with_options(saved, "megatron-dense", tmp_path, apply_wd_to_qk_layernorm=True)
    with_norms = decays(tmp_path, lambda name, x: x.ndim > 1 or "self_attn" in name)
    assert with_norms == [0.1, 0]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_megatrons_prediction_layers_are_not_lost_unasked(saved, tmp_path, capsys):
    source, folder = saved / "megatron-dense", tmp_path / "megatron"
    listed = dcp.FileSystemReader(source).read_metadata().state_dict_metadata
    tensors = {
        name: torch.empty(item.size, dtype=item.properties.dtype)
        for name, item in listed.items()
        if name.startswith(("embedding", "decoder")) and "_extra_state" not in name
    }
    dcp.load(tensors, checkpoint_id=source)
    dcp.save(tensors | {"mtp.layers.0.eh_proj.weight": torch.ones(2)}, checkpoint_id=folder)
    for name in ("common.pt", "metadata.json"):
        shutil.copy(source / name, folder)

    layout = pydist.TorchLayout(model=pydist.read_model(saved / "dense"))
    assert_same(pydist.load_checkpoint(folder, layout), pydist.load_checkpoint(source, layout))
    command = ["convert", str(folder), str(tmp_path / "out"), f"--model={saved / 'dense'}"]
    assert cli.main(command) == 2
    assert "holds mtp.layers.0.eh_proj.weight" in capsys.readouterr().err
    assert cli.main([*command, "--leave-out=mtp.*"]) == 0


def test_experts_rows_are_read_in_the_order_that_each_megatron_saves(saved, tmp_path):
    layout = pydist.TorchLayout(model=pydist.read_model(saved / "sparse"))
    plain = pydist.load_checkpoint(saved / "megatron-sparse", layout)
    older = {"moe_paged_stash_page_size": 64, "mlp_chunks_for_training": 1}
    newer = older | {"mtp_ce_loss_weight": 1, "rmsnorm_impl": "te", "mamba_kernel_backend": None}

    def load(options, **keywords):
        with_options(saved, "megatron-sparse", tmp_path, moe_mlp_glu_interleave_size=2, **options)
        return pydist.load_checkpoint(tmp_path, layout, **keywords)

    assert_same(load(newer), plain)
    assert_same(load({}, allow_different="moe_mlp_glu_interleave_size"), plain)
    for options in ({}, older | {"tensor_model_parallel_size": 2}):
        with pytest.raises(PydistError, match="cannot tell the order of its experts' rows"):
            load(options)

    name = "model.layers.0.mlp.experts.gate_up_proj"
    experts, rows, columns = plain[name].shape
    apart = plain[name].view(experts, -1, 2, 2, columns).transpose(1, 2).reshape(experts, rows, -1)
    assert load(older)[name].equal(apart)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_pickle_that_names_anything_else_runs_nothing(saved, tmp_path):
    trap, model = Trap(tmp_path / "sprung"), torch.nn.Linear(2, 2)
    for name in ("metadata", "value", "verl"):
        (tmp_path / name).mkdir()
    (tmp_path / "metadata" / ".metadata").write_bytes(pickle.dumps(trap))
    dcp.save({"model": model.state_dict(), "step": trap}, checkpoint_id=tmp_path / "value")
    torch.save({"weight": trap}, tmp_path / "verl" / "model_world_size_1_rank_0.pt")
    for name in ("metadata", "value", "verl"):
        with pytest.raises(PydistError, match=f"{name}.* names posix.mkdir, and pydist runs no"):
            load_state(tmp_path / name, {"model": model, "step": None})
    assert not trap.path.exists()


def test_a_damaged_file_is_an_error_and_never_a_crash(saved, tmp_path):
    folder = shutil.copytree(saved / "dcp-bare", tmp_path / "copy")
    layout = pydist.TorchLayout(model=pydist.read_model(saved / "sparse"))
    files = {path: path.read_bytes() for path in sorted(folder.iterdir())}
    for path, data in files.items():
        for damage in (lambda path=path, data=data: path.write_bytes(data[:-99]), path.unlink):
            damage()
            with pytest.raises(PydistError, match=f"{path.name}|no safetensors file"):
                pydist.load_checkpoint(folder, layout)
        path.write_bytes(data)

    @settings(max_examples=settings.default.max_examples)
    @given(st.sampled_from(sorted(files)), st.floats(0, 0.999), st.integers(0, 90))
    def check(path, place, byte):
        data, at = files[path], int(place * len(files[path]))
        path.write_bytes(data[:at] + bytes([byte]) + data[at + 1 :])
        with contextlib.suppress(PydistError), warnings.catch_warnings(action="ignore"):
            assert pydist.load_checkpoint(folder, layout).keys() == layout.shapes(0).keys()
        path.write_bytes(data)

    check()


def write_verl(rank, folder):
    use_without_ray("verl")
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager as Manager

    trainer = stepped(Fsdp(DENSE))
    torch.manual_seed(rank)
    Manager(trainer.model, trainer.optimizer, schedule(trainer)).save_checkpoint(
        str(folder / "fsdp2")
    )
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("d", "t"))
    model = transformers_model(DENSE)
    parallelize_module(model.model.layers[0].mlp, mesh["t"], {"up_proj": ColwiseParallel()})
    fsdp.fully_shard(model, mesh=mesh["d"])
    Manager(model, torch.optim.AdamW(model.parameters())).save_checkpoint(str(folder / "cut twice"))
    options = {"device_id": torch.device("cpu"), "device_mesh": dist.init_device_mesh("cpu", (4,))}
    model = fsdp.FullyShardedDataParallel(transformers_model(DENSE), **options)
    Manager(model, torch.optim.AdamW(model.parameters())).save_checkpoint(str(folder / "fsdp1"))


def resume_verl(rank, folder):
    trainer, generator = Fsdp(DENSE, 1), torch.Generator()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(trainer.optimizer, [1])
    torch.manual_seed(99)
    load_state(folder, trainer.state | {"scheduler": scheduler, "rng.cpu": generator})
    assert scheduler.milestones == {7: 1, 9: 1}
    seeds = [None] * dist.get_world_size()
    dist.all_gather_object(seeds, torch.initial_seed())
    assert len(set(seeds)) == len(seeds)
    assert set(seeds) <= {0, 1, 2, 3}
    trainer.step(2)
    trainer.assert_is_unbroken(3)


@pytest.mark.stacks
@pytest.mark.skipif("verl" not in STACKS, reason="not asked for")
def test_verls_files(tmp_path):
    ranks.run(4, write_verl, tmp_path)
    check_weights(
        tmp_path / "fsdp2", tmp_path / "fsdp2" / "huggingface", tmp_path / "out", torch.float32
    )
    ranks.run(3, resume_verl, tmp_path / "fsdp2")
    for name in ("cut twice", "fsdp1"):
        got = pydist.load_checkpoint(
            tmp_path / name, pydist.TorchLayout(model=pydist.read_model(tmp_path / name))
        )
        assert_same(got, transformers_model(DENSE).state_dict())
    with pytest.raises(PydistError, match="FSDP1's flat ones cannot be read"):
        load_state(tmp_path / "fsdp1", Fsdp(DENSE).state)
    (tmp_path / "fsdp2" / "model_world_size_4_rank_2.pt").unlink()
    with pytest.raises(PydistError, match="model_world_size_4_rank_2.pt is missing"):
        pydist.read_model(tmp_path / "fsdp2")


def write_newer_megatron(rank, folder):
    sys.path[:0] = site("bridge")
    vars(typing).setdefault("override", lambda method: method)
    warnings.warn = lambda *_, **__: None  # It is given arguments of Python 3.12.
    with megatron_on_the_cpu():
        write_megatron(folder)


@pytest.mark.stacks
@pytest.mark.wide
@pytest.mark.skipif("bridge" not in STACKS, reason="not asked for")
def test_the_files_of_a_newer_megatron(saved, tmp_path):
    ranks.run(2, write_newer_megatron, tmp_path)
    for name, kind in {"dense": "dense", "sparse": "sparse", "buckets": "dense"}.items():
        check_weights(tmp_path / f"megatron-{name}", saved / kind, tmp_path / name, torch.bfloat16)
        with pytest.warns(UserWarning, match="also has args"):
            load_state(tmp_path / f"megatron-{name}", (trainer := Fsdp(MODELS[kind], 1)).state)
        trainer.step(2)
        trainer.assert_is_unbroken(3)
