"""`save_state(lora="adapter")`. The oracles are peft's own loader, and the saved run."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import pydist
from pydist.checkpoint.formats.adapters import ADAPTER_FILES
from pydist.checkpoint.storage.lookup import absolute_path
from tests import ranks
from tests.models import config, transformers_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
TOKENS = torch.arange(3, 11)[None]


def base(seed=0):
    return transformers_model(config("llama", hidden_size=32), seed=seed)


def run_of(seed=0, base_seed=0, dtype=torch.float32, wrap=None, **settings):
    import peft

    model = base(base_seed).to(dtype)
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    if wrap:
        model = wrap(model)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return {"model": model, "optimizer": torch.optim.AdamW(trained, lr=0.01)}


def train(state):
    state["model"](TOKENS, labels=TOKENS).loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return state


def opened_by_peft(folder):
    import peft

    return peft.PeftModel.from_pretrained(base(), folder)(TOKENS).logits


@pytest.mark.parametrize("background", [False, True])
def test_the_folder_is_pefts_and_has_no_base(tmp_path, background):
    state = run_of(modules_to_save=["norm"], rank_pattern={"v_proj": 3})
    for _ in range(2):
        train(state)
        work = pydist.save_state(tmp_path, state, lora="adapter", background=background)
        wanted = state["model"](TOKENS).logits
        train(state)
        if work:
            work.wait()
        assert opened_by_peft(tmp_path).equal(wanted)

    files = {path.name for path in tmp_path.iterdir() if path.is_file()}
    assert {name for name in files if "safetensors" in name} == {"adapter_model.safetensors"}
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*.safetensors"))
    assert b"lora_A" in stored
    assert b"base_layer" not in stored
    assert b"embed_tokens" not in stored


def test_it_resumes_bit_for_bit(place):
    state = run_of()
    for _ in range(2):
        pydist.save_state(place, train(state), lora="adapter")
    resumed = run_of(seed=1)
    pydist.load_state(place, resumed)
    assert train(resumed)["model"](TOKENS).logits.equal(train(state)["model"](TOKENS).logits)

    files = {name for name in absolute_path(place).names(hidden=True) if "adapter" in name}
    assert files == set(ADAPTER_FILES)


def test_a_manager_takes_it(tmp_path):
    state = run_of()
    with pydist.CheckpointManager(tmp_path, keep=1, lora="adapter") as saves:
        for step in range(3):
            train(state)
            saves.save(step, state)
    assert saves.steps() == [2]
    assert opened_by_peft(tmp_path / "step-2").equal(state["model"](TOKENS).logits)


def test_another_base_is_refused(tmp_path):
    pydist.save_state(tmp_path, train(run_of()), lora="adapter")
    with pytest.raises(pydist.PydistError, match="has another base now.*allow_different"):
        pydist.load_state(tmp_path, run_of(base_seed=1))
    pydist.load_state(tmp_path, run_of(base_seed=1), allow_different="base")
    pydist.load_state(tmp_path, run_of(dtype=torch.bfloat16))

    with pytest.raises(pydist.PydistError, match="only one of it and model trains.*k_proj"):
        pydist.load_state(tmp_path, {"model": run_of(target_modules=["k_proj"])["model"]})
    with pytest.raises(pydist.PydistError, match="no merged model"):
        pydist.load_state(tmp_path, {"model": base()})


def test_what_it_would_lose_is_refused(tmp_path):
    with pytest.raises(pydist.PydistError, match="none of the state's modules has"):
        pydist.save_state(tmp_path / "a", {"model": base()}, lora="adapter")

    state = train(run_of())
    state["model"].save_pretrained(tmp_path / "pefts")
    with pytest.raises(pydist.PydistError, match="holds a model"):
        pydist.save_state(tmp_path / "pefts", state, lora="adapter")

    folder = tmp_path / "run"
    pydist.save_state(folder, state, lora="adapter")
    wanted = opened_by_peft(folder)
    next(weight for weight in state["model"].parameters() if weight.requires_grad).data.fill_(
        torch.nan
    )
    with pytest.raises(pydist.PydistError, match="NaN"):
        pydist.save_state(folder, state, lora="adapter")
    assert opened_by_peft(folder).equal(wanted)

    pydist.save_state(folder, {"step": 1}, overwrite=True)
    assert not list(folder.glob("adapter*"))

    state["model"].get_output_embeddings().weight.requires_grad_()
    with pytest.raises(pydist.PydistError, match="lm_head.weight is trained"):
        pydist.save_state(tmp_path / "b", state, lora="adapter")


def under_fsdp2(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (3,)))


def under_fsdp1(model):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


@ranks.on_ranks(3)
def test_shards_resume_at_another_size(rank, tmp_path):
    warnings.simplefilter("ignore")
    for wrap in (under_fsdp2, under_fsdp1):
        check_shards(rank, tmp_path / wrap.__name__, wrap)


def check_shards(rank, tmp_path, wrap):
    state = run_of(wrap=wrap)
    pydist.save_state(tmp_path, train(state), lora="adapter")
    assert not any(b"base_layer" in path.read_bytes() for path in tmp_path.rglob("*.safetensors"))
    wanted = state["model"](TOKENS).logits
    assert opened_by_peft(tmp_path).equal(wanted)

    whole = run_of(seed=rank + 1)
    pydist.load_state(tmp_path, whole, group="alone")
    assert whole["model"](TOKENS).logits.equal(wanted)
    dist.barrier()
    other = run_of(base_seed=1, wrap=wrap)
    with pytest.raises((pydist.PydistError, pydist.RankError), match="has another base now"):
        pydist.load_state(tmp_path, other)
