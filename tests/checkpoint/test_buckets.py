"""Saves and loads on a real S3 server: whole or absent, by ranges, through kills and outages."""

import itertools
import math
import os
import signal
import time
import warnings
from datetime import timedelta
from unittest import mock

import obstore
import pytest
import torch
import torch.distributed.checkpoint as dcp

import pydist
from pydist import (
    CheckpointManager,
    ModelSpec,
    PydistError,
    RankError,
    TorchLayout,
    cli,
    load_checkpoint,
    load_state,
    save_checkpoint,
    save_state,
)
from pydist.checkpoint import loading
from pydist.checkpoint.storage import bucket as buckets
from pydist.checkpoint.storage import lease, maps
from pydist.checkpoint.storage.lookup import open_storage, stored_path
from pydist.checkpoint.writers import states
from pydist.checkpoint.writers.commit import NewState, Obsolete
from pydist.checkpoint.writers.folder import open_save
from pydist.reshard.executor import read_ahead, unsharded
from tests import ranks
from tests.checkpoint.helpers import INDEX, NEW, OLD, from_pretrained, load_whole, save_new
from tests.checkpoint.publishing import seaweed
from tests.checkpoint.state.small_runs import assert_is, loaded, trained
from tests.checkpoint.state.trainers import DENSE, Fsdp
from tests.models import assert_same, config, transformers_model, weights

pytestmark = pytest.mark.store


def keys_in(url):
    return sorted(open_storage(url).keys_under(""))


def copy(source, target):
    for key in keys_in(source):
        destination = stored_path(target) / key
        destination.parent.make_folder(parents=True)
        destination.stage([(stored_path(source) / key).read_bytes()])
    return target


def kinds_of(url):
    """What the files are, whichever save wrote them."""
    return sorted(key.rpartition(".")[2] for key in keys_in(url) if not key.endswith(".values"))


@pytest.fixture
def no_living_saves(monkeypatch):
    """A lease is taken over at once, as it is after some seconds of silence."""
    monkeypatch.setattr(lease, "SILENT_SECONDS", 0)
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 3600)


def test_every_call_and_command_takes_a_url(bucket, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = transformers_model(config(hidden_size=128, intermediate_size=256, head_dim=64))
    url = f"{bucket}/a b#1?%20"
    save_checkpoint(url, pydist.layout_of(model), model, max_file_bytes=200_000)
    wanted = load_whole(url)
    assert_same(wanted, model.state_dict())
    assert cli.main(["plan", url, "--src=torch", "--dst=torch"]) == 0
    assert cli.main(["convert", url, f"{bucket}/half", "--dtype=bfloat16"]) == 0
    assert cli.main(["convert", url, f"{bucket}/fp8", "--fp8"]) == 0
    assert os.listdir(tmp_path) == []

    assert_same(from_pretrained(copy(url, tmp_path / "whole")), wanted)
    assert_same(load_whole(f"{bucket}/half"), {name: x.bfloat16() for name, x in wanted.items()})
    assert cli.main(["convert", "whole", "fp8", "--fp8"]) == 0
    assert_same(load_whole(f"{bucket}/fp8"), load_whole("fp8"))
    for source, target in ((f"{bucket}/fp8", "back"), ("fp8", f"{bucket}/back")):
        assert cli.main(["convert", source, target, "--dtype=bfloat16"]) == 0
    assert_same(load_whole("back"), load_whole(f"{bucket}/back"))

    assert cli.main(["convert", f"{bucket}/typo", "out"]) == 2
    assert "typo does not exist" in capsys.readouterr().err
    with pytest.raises(PydistError, match="typo (does not exist|is no folder)"):
        load_state(f"{bucket}/typo", {})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_dcps_files_are_read_in_a_bucket(bucket, tmp_path):
    old, new = trained(1)["model"], trained(0)["model"]
    dcp.save({"model": old.state_dict(), "step": 7}, checkpoint_id=tmp_path)
    assert load_state(copy(tmp_path, bucket), {"model": new}) == {"step": 7}
    assert_same(new.state_dict(), old.state_dict())


def test_a_save_protects_what_a_bucket_holds(bucket):
    save_state(bucket, trained(1))
    before = keys_in(bucket)
    with (
        mock.patch.dict(states._known_states, clear=True),
        pytest.raises(PydistError, match="neither loaded nor written"),
    ):
        save_state(bucket, trained(2))
    bad = trained(2)
    bad["model"][0].weight.data[0, 0] = math.nan
    with pytest.raises(PydistError, match="has a NaN"):
        save_state(bucket, bad)
    assert keys_in(bucket) == before

    # From a model to a state that has none, and back.
    save_state(bucket, {"step": 2}, overwrite=True)
    assert load_state(bucket, {}) == {"step": 2}
    assert "safetensors" not in kinds_of(bucket)
    save_state(bucket, trained(3), background=True)
    assert_is(loaded(bucket), trained(3))
    assert len(keys_in(bucket)) == len(before)


def test_damage_in_a_bucket_is_refused(bucket):
    save_state(bucket, trained(2))
    for key in keys_in(bucket):
        if key.endswith((".safetensors", ".bin", "state.json")):
            file = stored_path(bucket) / key
            whole = file.read_bytes()
            file.stage([whole[:-2] + bytes([whole[-2] ^ 1]) + whole[-1:]])
            live = trained(1, 5)
            with pytest.raises(PydistError, match="damaged|not valid"):
                load_state(bucket, live)
            assert_is(live, trained(1, 5))
            file.stage([whole])


def test_a_rank_fetches_its_own_bytes_a_few_at_a_time(bucket, proxy, monkeypatch):
    model = ModelSpec.from_hf_config(config(hidden_size=512, intermediate_size=4096))
    whole = {name: torch.randn(shape) for name, shape in model.shapes.items()}
    save_checkpoint(bucket, TorchLayout(model=model), whole)

    held_bytes = []

    def noting(file, spans, real=maps.RemoteMap.requests_for):
        requests = real(file, spans)
        held_bytes.append(int((file._holds > 0).sum()) * file._block_bytes)
        return requests

    monkeypatch.setattr(maps.RemoteMap, "requests_for", noting)
    monkeypatch.setitem(loading.prepare_load.__kwdefaults__, "spare_bytes", 0)
    monkeypatch.setattr(unsharded, "ROUND_BYTES", 1 << 20)
    monkeypatch.setattr(read_ahead, "WINDOW_BYTES", 2 << 20)
    layout = TorchLayout(model=model, dp=3, fsdp=True)
    proxy.reply_sizes.clear()
    own = load_checkpoint(bucket, layout, rank=1)
    assert_same(own, pydist.shard_state_dict(whole, layout, 1))
    own_bytes = sum(tensor.nbytes for tensor in own.values())
    assert own_bytes <= sum(proxy.reply_sizes) <= 1.1 * own_bytes
    assert max(held_bytes) < own_bytes / 3

    # A rank that takes columns, with fused and padded tensors.
    engine = pydist.VllmLayout(model=model, tp=2)
    assert_same(load_checkpoint(bucket, engine, rank=1), pydist.shard_state_dict(whole, engine, 1))


def test_a_save_that_lands_during_a_load_is_noticed(bucket, monkeypatch):
    model = ModelSpec.from_hf_config(OLD)
    layout = TorchLayout(model=model)
    save_checkpoint(bucket, layout, weights(model, 1))
    saves = iter([weights(model, 9)])

    def saving_first(file, spans, real=maps.RemoteMap.requests_for):
        for new in saves:
            save_checkpoint(bucket, layout, new)
        return real(file, spans)

    monkeypatch.setattr(maps.RemoteMap, "requests_for", saving_first)
    assert_same(load_checkpoint(bucket, layout), weights(model, 9))


def killed_at_each_write(proxy, prepare, call):
    """Run a call again and again. Each time, the store gets one more of its writes and no others.

    That leaves what a kill would leave. Yields each place, with the store answering again.
    """
    for allowed in itertools.count():
        url = prepare(allowed)
        writes = itertools.count()
        denied = []

        def fault(method, path, allowed=allowed, writes=writes, denied=denied):
            if denied or (method not in ("GET", "HEAD") and next(writes) == allowed):
                denied.append(path)
            return "deny" if denied else None

        proxy.fault = fault
        try:
            call(url)
        except PydistError:
            assert denied
        proxy.fault = lambda *_: None
        yield url
        if not denied:
            return


def test_a_kill_at_any_write_leaves_one_whole_model(bucket, proxy, no_living_saves):
    """The new model has another config, and the old one is a lone file with no index."""
    from safetensors.torch import save

    old = weights(ModelSpec.from_hf_config(OLD), 1)
    new = weights(ModelSpec.from_hf_config(NEW), 9)

    def prepare(number):
        folder = stored_path(f"{bucket}/{number}")
        (folder / "config.json").stage([ModelSpec.from_hf_config(OLD).config_json.encode()])
        (folder / "model.safetensors").stage([save(old)])
        return str(folder)

    save_new(f"{bucket}/tidy")
    are_new = []
    for url in killed_at_each_write(proxy, prepare, save_new):
        found = load_whole(url)
        are_new.append(found.keys() == new.keys())
        assert_same(found, new if are_new[-1] else old)
        save_new(url)
        assert kinds_of(url) == kinds_of(f"{bucket}/tidy")
    assert [is_new for is_new, _ in itertools.groupby(are_new)] == [False, True]


def tiny_state(step):
    model = torch.nn.Linear(2, 1, bias=False)
    model.weight.data.fill_(step)
    return {"model": model, "step": step}


def step_in(url):
    state = tiny_state(0)
    step = load_state(url, state)["step"]
    assert state["model"].weight.tolist() == [[step, step]]
    return step


def test_a_kill_at_any_write_leaves_one_whole_state(bucket, proxy, no_living_saves):
    def prepare(number):
        save_state(bucket, tiny_state(1))
        assert kinds_of(bucket) == tidy
        return bucket

    save_state(bucket, tiny_state(1))
    tidy = kinds_of(bucket)
    urls = killed_at_each_write(proxy, prepare, lambda url: save_state(url, tiny_state(2)))
    assert [step for step, _ in itertools.groupby(map(step_in, urls))] == [1, 2]


def test_a_kill_at_any_write_leaves_a_managers_steps_whole(bucket, proxy, no_living_saves):
    def save_step(url, step=2):
        with CheckpointManager(url, keep=1, background=False) as saves:
            saves.save(step, tiny_state(step))
        return url

    listings = []
    for url in killed_at_each_write(proxy, lambda n: save_step(f"{bucket}/{n}", 1), save_step):
        listings.append(CheckpointManager(url).steps())
        assert [step_in(f"{url}/step-{step}") for step in listings[-1]] == listings[-1]
        save_step(url, 3)
        assert {key.partition("/")[0] for key in keys_in(url)} == {"step-3"}
    assert [listing for listing, _ in itertools.groupby(listings)] == [[1], [1, 2], [2]]


def die_midway(rank, environment, url):
    os.environ.update(environment)
    trainer = Fsdp(DENSE)
    trainer.step(0)
    save_state(url, trainer.state | {"step": 1}, background=True)
    assert load_state(url, trainer.state) == {"step": 1}
    trainer.step(1)
    if rank == 0:

        def finish_and_die(upload, real=buckets._Upload.finish):
            real(upload)
            os.kill(os.getpid(), signal.SIGKILL)

        buckets._Upload.finish = finish_and_die
    with pytest.raises(RankError, match="rank 0"):
        save_state(url, trainer.state | {"step": 2})


def test_after_a_rank_is_killed_another_number_resumes_and_saves(s3, bucket, no_living_saves):
    outcomes = ranks.run(2, die_midway, seaweed.environment(s3), bucket, may_die=True)
    assert outcomes == [ranks.DIED, None]
    assert ".pydist-lock" in keys_in(bucket)
    trainer = Fsdp(DENSE, 1)
    assert load_state(bucket, trainer.state) == {"step": 1}
    trainer.assert_is_unbroken(1)
    save_state(bucket, trainer.state | {"step": 1})
    assert len({key.partition("/")[0] for key in keys_in(bucket) if "/" in key}) == 1


@pytest.mark.parametrize("fault", ["refuse", "lose the reply"])
def test_any_request_may_fail_once(bucket, proxy, fault):
    save_state(bucket, tiny_state(1))
    tidy = kinds_of(bucket)
    failed = set()

    def once(method, path):
        is_new = (method, path) not in failed
        failed.add((method, path))
        return fault if is_new else None

    proxy.fault = once
    save_state(bucket, tiny_state(2))
    failed.clear()
    assert (step_in(bucket), kinds_of(bucket)) == (2, tidy)


@pytest.mark.wide
def test_a_save_waits_out_a_bad_minute(bucket, proxy):
    ends = []

    def outage(method, path):
        if not ends and path.endswith(".safetensors"):
            ends.append(time.monotonic() + 60)
        return "refuse" if ends and time.monotonic() < ends[0] else None

    proxy.fault = outage
    save_state(bucket, trained(2))
    assert time.monotonic() > ends[0]
    assert_is(loaded(bucket), trained(2))


def test_an_outage_is_never_taken_for_an_empty_place(bucket, proxy, monkeypatch, no_living_saves):
    saves = CheckpointManager(bucket, keep=1, background=False)
    saves.save(1, tiny_state(1))
    with monkeypatch.context() as patch:
        patch.setattr(buckets, "_PATIENCE", timedelta(seconds=0.2))
        for failing in ("list-type", "step-1", INDEX):
            proxy.fault = lambda _, path, failing=failing: "refuse" if failing in path else None
            for call in (saves.latest, lambda: saves.save(2, tiny_state(2))):
                with pytest.raises(PydistError, match="cannot (list|read) s3://"):
                    call()
            with pytest.raises(PydistError, match="cannot (list|read) s3://"):
                save_state(saves.path(1), tiny_state(5))
    proxy.fault = lambda *_: None
    assert (saves.steps(), step_in(saves.path(1))) == ([1], 1)


def test_two_saves_do_not_share_a_folder(bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(lease, "SILENT_SECONDS", 3600)
    with (
        open_save(stored_path(bucket)),
        pytest.raises(PydistError, match="another process is saving"),
    ):
        save_state(bucket, tiny_state(1))
    save_state(bucket, tiny_state(1))


def test_a_stalled_save_does_not_commit_over_its_successor(bucket, no_living_saves):
    with open_save(stored_path(bucket)) as stalled:
        save_state(bucket, tiny_state(2))
        with pytest.raises(PydistError, match="while this save was stalled"):
            stalled.commit(NewState("training-state-00000000"), Obsolete(states=True))
    assert step_in(bucket) == 2


def test_a_store_that_ignores_conditions_is_refused(bucket, proxy):
    proxy.fault = lambda *_: "ignore the condition"
    with pytest.raises(PydistError, match="replaced a file.*conditional writes"):
        save_state(bucket, tiny_state(1))
    assert keys_in(bucket) == []


def test_a_wrong_key_is_named_and_not_shown(s3, bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    with pytest.raises(PydistError, match="cannot list s3://.*403") as caught:
        save_state(bucket, tiny_state(1))
    assert "a-wrong-secret" not in str(caught.value)
    assert obstore.list(seaweed.client(s3), bucket.removeprefix("s3://bucket/")).collect() == []


def test_a_forked_child_is_refused_and_does_not_hang(bucket):
    save_state(bucket, tiny_state(1))
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if child == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            pydist.read_model(bucket)
        except PydistError as error:
            os._exit(0 if "was forked after its parent had used a bucket" in str(error) else 2)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert step_in(bucket) == 1
