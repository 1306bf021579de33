"""The promises that hold for every engine and version, against transformers' log-probabilities."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pydist import PydistError, RankError, cli
from tests import ranks
from tests.engines.in_flight import status_of
from tests.engines.servers import (
    assert_serves,
    become,
    build,
    gap,
    generate,
    generating,
)
from tests.reshard.transports import faulty
from tests.stacks.engines import (
    assert_refuses,
    connect,
    freeze,
    heal,
    sleep,
    thaw,
    train,
    train_by_patches,
    wake_kv_cache,
)

pytestmark = pytest.mark.stacks


@pytest.mark.parametrize(("index", "kind"), [(0, "llama"), (1, "qwen3_moe")])
def test_fsdp2_into_two_workers(pair, index, kind):
    ranks.run(2, train, kind, [pair[index].url])


def test_only_what_changed_is_sent(dense):
    """Before 0.35 the tests' kernels rename some weights, and those go whole."""
    assert train_by_patches(dense.url) < (
        0.03 if dense.stack >= "vllm-0.35" or dense.stack == "sglang" else 0.6
    )


def test_each_worker_gets_only_its_shard(dense):
    with connect(dense.url, model := build("llama", 1)) as engines:
        sent = engines.update().transfer.sent_bytes
    assert 1 < sent / sum(parameter.nbytes for parameter in model.parameters()) < 1.01


def test_no_request_fails_or_mixes_versions_under_load(dense):
    url, model, answers, is_over = dense.url, build("llama", 1), [], False

    def ask():
        while not is_over:
            answers.append(generate(url, 6))

    with connect(url, model) as engines, ThreadPoolExecutor() as pool:
        engines.update()
        askers = [pool.submit(ask) for _ in range(3)]
        try:
            for step in (2, 3, 4):
                known = len(answers)
                while len(answers) < known + 4 and not any(x.done() for x in askers):
                    time.sleep(0.01)
                become(model, step)
                engines.update()
        finally:
            is_over = True
    assert [asker.result() for asker in askers] == [None] * 3
    versions = [build("llama", step) for step in (1, 2, 3, 4)]
    found = [[gap(each, *answer) < 1e-4 for each in versions].index(True) for answer in answers]
    assert set(found) >= {0, 1, 2}


def test_a_sleeping_engines_weights_are_woken(dense):
    url, model = dense.url, build("llama", 0)
    with connect(url, model) as engines:
        engines.update()
        for step in (7, 8):
            sleep(url)
            assert engines.status()[url].state == "stale"
            become(model, step)
            engines.update()
            wake_kv_cache(url)
            assert_serves(url, model)


def test_a_users_pause_stays_as_it_was(dense):
    url, model = dense.url, build("llama", 6)
    with connect(url, model) as engines, ThreadPoolExecutor() as pool:
        freeze(url)
        waiting = pool.submit(generate, url)
        engines.update()
        become(model, 7)
        engines.update()
        assert not waiting.done()
        thaw(url)
        assert gap(model, *waiting.result()) < 1e-4


def test_requests_that_a_user_has_frozen_do_not_mix_versions_unasked(dense):
    url, model = dense.url, build("llama", 26)
    with connect(url, model) as engines, ThreadPoolExecutor() as pool:
        engines.update()
        frozen = generating(pool, url, 120)
        freeze(url)
        become(model, 27)
        with pytest.raises(RankError, match="as they were: .*pass in_flight='keep' or 'abort'"):
            engines.update()
        thaw(url)
        assert gap(build("llama", 26), *frozen.result()) < 1e-4


def interrupt_the_drain(rank, url):
    with connect(url, build("llama", 24)) as engines, ThreadPoolExecutor() as pool:

        def end():
            while status_of(url).state == "serving":
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        generating(pool, url, 160)
        pool.submit(end)
        with pytest.raises(KeyboardInterrupt):
            engines.update()
        return status_of(url).state


def test_ctrl_c_ends_the_pause(dense):
    assert ranks.run(1, interrupt_the_drain, dense.url) == ["serving"]
    heal(dense.url, 25)


def die_midway(rank, url):
    faulty.before("arrival", 1, lambda _: os._exit(1))
    connect(url, build("llama", 17), staging_bytes=1 << 16).update()


def test_nothing_but_an_update_makes_a_torn_engine_serve(dense):
    url, model = dense.url, build("llama", 18)
    assert ranks.run(1, die_midway, url, may_die=True) == [ranks.DIED]
    with connect(url, model) as engines:
        freeze(url)
        thaw(url)
        assert_refuses(url)
        assert engines.status() == {url: ("torn", None)}
        engines.update(version="healed")
        assert engines.status() == {url: ("current", "healed")}
    assert_serves(url, model)


@pytest.mark.parametrize(("fault", "message"), [("raise", "asked to fail"), ("stall", "did not")])
def test_a_worker_that_fails_is_named(dense, fault, message):
    with connect(dense.url, model := build("llama", 9), timeout=6) as engines:
        (dense.folder / "fault").write_text(fault)
        try:
            with pytest.raises(RankError, match=f"serves nothing.*worker . of .*{message}"):
                engines.update()
        finally:
            (dense.folder / "fault").unlink()
        assert_refuses(dense.url)
        engines.update()
    assert_serves(dense.url, model)


@pytest.mark.parametrize(
    ("changes", "absent", "message"),
    [
        ({"intermediate_size": 256}, None, "intermediate_size is 192 there, and 256 on the"),
        ({"attention_bias": True}, None, "no place for the trainer's .*q_proj.bias"),
        ({}, "model.layers.1.self_attn.k_proj.weight", "k_proj.weight, which the trainer lacks"),
    ],
)
def test_another_model_is_refused(dense, changes, absent, message):
    url, before, weights = dense.url, generate(dense.url), build("llama", 1, **changes)
    if absent:
        weights = {name: x for name, x in weights.state_dict().items() if name != absent}
    with pytest.raises((PydistError, RankError), match=f"(?s)cannot connect to {url}.*{message}"):
        connect(url, weights)
    assert generate(url)[0] == before[0]


def test_the_doctor(dense, capsys):
    assert cli.main(["doctor", dense.url]) == 0
    assert capsys.readouterr().out.startswith(f"{dense.url}: ready, with 2 workers in float32")
