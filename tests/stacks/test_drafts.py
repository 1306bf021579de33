"""Drafts in live engines. vLLM 0.24 drafts; SGLang and vLLM 0.35 load a draft, and never run it."""

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

from pydist import PydistError
from tests import ranks
from tests.engines.draft_probe import differing, held_in
from tests.engines.drafting import (
    Eagle3,
    draft_counts,
    drafting_server,
    is_shared,
    make_predictable,
    save_with_prediction,
    with_prediction,
)
from tests.engines.servers import assert_serves, build, generate, sharded
from tests.stacks.engines import ENGINES, connect, sleep, tp, wake_kv_cache

pytestmark = pytest.mark.stacks
_WIDE = pytest.mark.wide
_STACKS = [stack for stack in ENGINES if stack in ("sglang", "vllm-0.24")]
_ALL = [*_STACKS, None]
_ONE_IN_CI = [pytest.param(x, marks=[] if x == "vllm-0.24" else [_WIDE]) for x in _ALL]


@pytest.fixture(scope="module")
def glm_folder(tmp_path_factory):
    save_with_prediction(folder := tmp_path_factory.mktemp("glm"), *with_prediction(0))
    return folder


@pytest.fixture(scope="module", params=_ONE_IN_CI)
def predicting(request, glm_folder, tmp_path_factory):
    folder, stack = tmp_path_factory.mktemp("engine"), request.param
    with drafting_server(folder, glm_folder, stack, "mtp", tp(stack)) as server:
        yield server


def assert_target(server, model):
    """SGLang has no stand-ins for the kernels that verify a draft, and so cannot generate."""
    if server.stack != "sglang":
        assert_serves(server.url, model)


def send_prediction(rank, url, seed, as_argument):
    model, layers = with_prediction(seed)
    if as_argument:
        fully_shard(layers.layers[0], mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    else:
        model.mtp = layers
    with connect(url, sharded(model), draft=layers if as_argument else None) as engines:
        engines.update(verify=True)


def test_prediction_layers_reach_the_draft_as_its_own_loader_puts_them(predicting):
    start = held_in(predicting, "start")
    ranks.run(2, send_prediction, predicting.url, 1, False)
    weights = {name for name in start if name.endswith("weight")}
    assert weights <= differing(held_in(predicting), start)
    assert_target(predicting, with_prediction(1)[0])

    ranks.run(2, send_prediction, predicting.url, 0, True)
    assert not differing(held_in(predicting), start)


@pytest.mark.parametrize("skips", [False, True])
def test_a_draft_that_the_trainer_lacks_keeps_its_checkpoint_through_a_sleep(predicting, skips):
    model, layers = with_prediction(2)
    if skips:
        model.mtp = layers
    with connect(predicting.url, model, skip="model.layers.2.*") as engines:
        sleep(predicting.url)
        engines.update()
    wake_kv_cache(predicting.url)
    changed = differing(held_in(predicting), held_in(predicting, "start"))
    assert changed
    assert all(map(is_shared, changed))
    # The draft's checkpoint has an old embedding and head, which must not reach the target.
    assert_target(predicting, model)


def test_patches_reach_the_draft_and_a_sleep_does_not_spoil_them(predicting):
    model, layers = with_prediction(0)
    weight = layers.layers[0].mtp_block.self_attn.o_proj.weight
    original = weight.detach().clone()
    with connect(predicting.url, model, draft=layers, delta=True) as engines:
        engines.update()
        weight.data[0, 0] += 1
        assert engines.update().metrics()["pydist/changed_share"] < 0.01
        changed = differing(held_in(predicting), held_in(predicting, "start"))
        assert {"o_proj" in name for name in changed} == {True}
        weight.data.copy_(original)
        sleep(predicting.url)
        engines.update()
    wake_kv_cache(predicting.url)
    assert not differing(held_in(predicting), held_in(predicting, "start"))


def test_a_draft_that_follows_the_trainer_is_accepted_and_a_stale_one_is_not(predicting):
    if predicting.stack != "vllm-0.24":
        pytest.skip("only vLLM 0.24 runs its draft on a CPU")
    model, layers = with_prediction(3)
    make_predictable(model, layers)
    shares = []
    for draft in (None, layers):
        with connect(predicting.url, model, draft=draft) as engines:
            engines.update()
        before = draft_counts(predicting.url)
        generate(predicting.url, 21)
        drafted, accepted = draft_counts(predicting.url) - before
        shares.append(accepted / drafted)
    assert shares[0] < 0.2
    assert shares[1] == 1


def test_prediction_layers_under_other_names_are_warned_of(predicting, glm_folder):
    stored = load_file(glm_folder / "model.safetensors")
    tensors = {name: tensor for name, tensor in stored.items() if ".layers.2." not in name}
    tensors["mtp_layers.0.weight"] = torch.ones(3)
    with pytest.warns(RuntimeWarning, match="its draft loads none of mtp_layers.0.weight"):
        connect(predicting.url, tensors).close()


@_WIDE
@pytest.mark.parametrize("stack", _ALL)
def test_a_dummy_start_ends_as_a_real_one(stack, glm_folder, tmp_path):
    """As verl starts it. The first trainer has no prediction layer, and the second has one."""
    with drafting_server(tmp_path / "real", glm_folder, stack, "mtp") as real:
        wanted = held_in(real, "start")
    model, layers = with_prediction(0)
    with drafting_server(tmp_path / "dummy", glm_folder, stack, "mtp", "--load-format=dummy") as x:
        assert differing(held_in(x, "start"), wanted)
        sleep(x.url)
        for draft in (None, layers):
            with connect(x.url, model, draft=draft) as engines:
                engines.update()
            assert not differing(held_in(x), wanted)


def send_eagle(rank, url, seed):
    model = sharded(build("llama", seed, num_hidden_layers=4))
    with connect(url, model, draft=sharded(Eagle3(seed))) as engines:
        engines.start(verify=True).wait()


@_WIDE
@pytest.mark.parametrize("stack", _ALL)
def test_a_draft_that_is_trained_apart(stack, tmp_path):
    model = build("llama", 0, num_hidden_layers=4)
    model.save_pretrained(tmp_path / "model")
    Eagle3(0).save(tmp_path / "draft")
    flags = "eagle3", tp(stack), "--load-format=dummy"
    with drafting_server(
        tmp_path, tmp_path / "model", stack, *flags, draft_folder=tmp_path / "draft"
    ) as server:
        # Only the target is a dummy. An engine cannot learn later that a draft has its own head.
        start = held_in(server, "start")

        def changed():
            return {x for x in differing(held_in(server), start) if "embed_tokens" not in x}

        ranks.run(2, send_eagle, server.url, 1)
        own = {x for x in start if x.endswith(("weight", "_id")) and "embed_tokens" not in x}
        assert own <= changed()
        assert_target(server, build("llama", 1, num_hidden_layers=4))
        ranks.run(2, send_eagle, server.url, 0)
        assert not changed()

        # What the trainer's draft lacks comes from the checkpoint, and so does all without one.
        part = Eagle3(0)
        del part.lm_head, part.d2t
        for draft in (part, None):
            with connect(server.url, model, draft=draft) as engines:
                sleep(server.url)
                engines.update()
            wake_kv_cache(server.url)
            assert not changed()

        draft = Eagle3(0)
        draft.confidence = torch.nn.Linear(128, 1)
        with pytest.raises(PydistError, match="its draft, it has no place for .*confidence"):
            connect(server.url, model, draft=draft)
        with connect(server.url, model, draft=draft, skip="draft.confidence.*") as engines:
            draft.fc.weight.data[0, 0] = torch.nan
            with pytest.raises(PydistError, match="fc.weight .* neither the draft nor its target"):
                engines.update()
        assert_target(server, model)


def test_a_draft_for_an_engine_that_has_none_is_refused(dense):
    with pytest.raises(PydistError, match="it runs no draft model, so nothing would get draft="):
        connect(dense.url, build("llama", 0), draft=Eagle3(0))
