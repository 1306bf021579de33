"""`pydist follow` between a Publisher's folder or bucket and live vLLM."""

import copy
import re
from contextlib import ExitStack, closing

import pytest
import torch

import pydist
from pydist import PydistError, RankError
from pydist.serving.trainer.options import UpdateOptions
from tests.checkpoint.publishing import seaweed
from tests.engines import adapters
from tests.engines.following import Front, following, next_news, step, stepped_follower, until
from tests.engines.servers import assert_serves, build, call, tiny_server
from tests.ranks import free_port

pytestmark = pytest.mark.filterwarnings("ignore:vLLM reloads layer by layer")


def two_ranks():
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]


class Run:
    """A trainer that publishes, and keeps the model of each version."""

    def __init__(self, place, seed, **options):
        self.place, self.model, self.versions = place, build("llama", seed), {}
        self.publisher = pydist.Publisher(place, self.model, **options)

    def publish(self, version):
        step(self.model)
        self.versions[version] = copy.deepcopy(self.model)
        return self.publisher.publish(version)

    def damage(self, version):
        """Alter a version's patch. Returns what mends it."""
        (patch,) = self.place.glob(f"*-v{version}-*/patch-*")
        whole = patch.read_bytes()
        patch.write_bytes(whole[:40] + bytes(8) + whole[48:])
        return lambda: patch.write_bytes(whole)


@pytest.mark.engines
def test_engines_serve_only_whole_versions(llamas, tmp_path):
    url, place = llamas[0].url, tmp_path / "run"
    flags = "--in-flight=keep", "--keep-kv-cache", "--max-unavailable=1", "--timeout=200"
    with following(place, url, *flags, launcher=two_ranks()) as follower:
        follower.hear("no version has been published")
        run = Run(place, 21)
        for version in (1, 2):
            assert run.publish(version).is_anchor == (version == 1)
            line = follower.hear(f"serving version {version}")
            assert_serves(url, run.model)
        assert call(url, "weight_info") == {"weight_version": "2"}
        figures = r"read [\d.]+ KiB in [\d.]+ s, sent [\d.]+ \w+ in [\d.]+ s, paused [\d.]+ s"
        assert re.fullmatch(rf"serving version 2 on {url} at 20\S+: {figures}\n", line), line

        # The last of its patches is cut short, as by a copy that is still under way.
        create, whole = run.publisher._store.create, {}

        def cut_and_create(*arguments):
            (patch,) = place.glob("*-v3-*/patch-*")
            whole[patch] = patch.read_bytes()
            patch.write_bytes(whole[patch][:-5])
            return create(*arguments)

        run.publisher._store.create = cut_and_create
        run.publish(3)
        follower.hear("patch-00000.bin is cut short")
        assert_serves(url, run.versions[2])
        for patch, data in whole.items():
            patch.write_bytes(data)
        follower.hear("serving version 3")
        assert_serves(url, run.model)

        # A resumed run has other weights under a number that the engine has had.
        resumed = Run(place, 22, resume_from=2)
        resumed.publish(2)
        follower.hear("serving version 2")
        assert_serves(url, resumed.model)


@pytest.mark.engines
def test_a_version_that_the_engine_would_get_wrong_is_not_served(llamas, tmp_path, caplog):
    url, place = llamas[0].url, tmp_path / "run"

    def publish(version, head=None, **changes):
        model = build("llama", 40 + version, **changes)
        model.v_head = head
        with pydist.Publisher(place, model) as publisher:
            publisher.publish(version)

    publish(1)
    with stepped_follower(place, url) as follower:
        assert next_news(follower).version == 1
        publish(2, rms_norm_eps=0.1)
        until(follower, lambda _: "rms_norm_eps is 0.1 for the trainer" in caplog.text)
        assert_serves(url, build("llama", 41))
        publish(3, use_cache=False)
        assert next_news(follower).version == 3
        assert_serves(url, build("llama", 43))

    place = tmp_path / "with a value head"
    publish(4, torch.nn.Linear(128, 1))
    for options, message in [
        ({}, "no place for the trainer's v_head"),
        ({"adapter_name": "policy"}, "holds a whole model"),
    ]:
        with (
            stepped_follower(place, url, **options) as follower,
            pytest.raises(PydistError, match=message),
        ):
            next_news(follower)
    assert_serves(url, build("llama", 43))


@pytest.mark.engines
def test_a_server_that_is_down_or_frozen_holds_no_other_up(llamas, tmp_path, caplog):
    well, run = llamas[0].url, Run(tmp_path, 23)
    run.publish(1)
    with closing(Front()) as front, stepped_follower(tmp_path, front.url, well) as follower:
        assert next_news(follower).updated == [well]
        front.lead_to(llamas[1].url)
        assert next_news(follower).updated == [front.url]
        assert f"cannot connect to {front.url}" in caplog.text
        assert_serves(front.url, run.model)

        front.is_thawed.clear()
        for version in (2, 3):
            run.publish(version)
            assert next_news(follower)[:2] == (version, [well])
            assert_serves(well, run.model)
        assert caplog.text.count(f"{front.url} does not answer") == 1
        front.is_thawed.set()
        assert next_news(follower)[:3] == (3, [front.url], [])
        assert_serves(front.url, run.model)


@pytest.mark.engines
@pytest.mark.parametrize("damage", ["patch", "manifest"])
def test_a_replaced_engine_gets_the_last_good_version(llamas, tmp_path, caplog, damage):
    first, second = (server.url for server in llamas)
    run = Run(tmp_path, 24)
    run.publish(1)
    run.publish(2)
    with stepped_follower(tmp_path, first) as follower:
        run.publish(3)
        assert next_news(follower).version == 3
    if damage == "patch":
        run.damage(3)
    else:
        (tmp_path / "manifests/00000002.json").write_text("{")

    with closing(Front()) as front, stepped_follower(tmp_path, front.url) as follower:
        # An engine that got the version while it was whole keeps it.
        front.lead_to(first)
        assert [follower.step() for _ in range(3)] == [None] * 3
        assert "trying again" in caplog.text
        assert_serves(first, run.versions[3])
        front.lead_to(second)
        assert next_news(follower).version == 2
        assert_serves(second, run.versions[2])


@pytest.mark.engines
def test_the_newer_of_two_owners_wins_and_the_older_is_told(llamas, tmp_path, caplog):
    url, run = llamas[0].url, Run(tmp_path, 25)
    run.publish(1)
    with ExitStack() as stack:
        trainer = stack.enter_context(pydist.connect_engines(url, build("llama", 0)))
        trainer.update()
        older = stack.enter_context(stepped_follower(tmp_path, url))
        assert next_news(older).updated == [url]
        with pytest.raises(RankError, match="a newer trainer or follower"):
            trainer.update()

        # The newer one has nothing to send, and owns the engine all the same.
        newer = stack.enter_context(stepped_follower(tmp_path, url, revision="1"))
        assert next_news(newer).current == [url]
        run.publish(2)
        assert [follower.step() for follower in (older, newer) * 3] == [None] * 6
        assert caplog.text.count("is left to a newer trainer or follower") == 1
        assert_serves(url, run.versions[1])

    with stepped_follower(tmp_path, url) as follower:
        assert next_news(follower).version == 2
    with stepped_follower(tmp_path, url, revision=1) as follower:
        assert next_news(follower).updated == [url]
    assert_serves(url, run.versions[1])


@pytest.mark.engines
def test_a_sleeping_engine_is_updated_when_it_wakes(llamas, tmp_path, caplog):
    awake, sleeper = (server.url for server in llamas)
    run = Run(tmp_path, 26)
    run.publish(0)
    update = UpdateOptions(drain_timeout=60.0)
    with stepped_follower(tmp_path, sleeper, awake, update=update) as follower:
        assert set(next_news(follower).updated) == {sleeper, awake}
        for level in (1, 2):
            call(sleeper, f"sleep?level={level}", {})
            try:
                run.publish(level)
                assert next_news(follower).updated == [awake]
                assert follower.step() is None
                assert call(sleeper, "is_sleeping")["is_sleeping"]
            finally:
                call(sleeper, "wake_up", {})
            assert next_news(follower)[:2] == (level, [sleeper])
            assert_serves(sleeper, run.model)
    assert f"{sleeper} is asleep" in caplog.text


@pytest.fixture
def lora_url(llamas):
    """A server for adapters that has the base of `adapters.adapted`."""
    with pydist.connect_engines(url := llamas[1].url, build("llama", 0)) as engines:
        engines.update()
    with adapters.tidy(url):
        yield url


@pytest.mark.engines
def test_a_published_adapter_is_served_only_on_its_base(lora_url, tmp_path):
    model = adapters.adapted(1, **adapters.FORMS["patterns and rsLoRA"])
    publisher = pydist.Publisher(tmp_path / "run", model, lora="adapter")
    with stepped_follower(tmp_path / "run", lora_url) as follower:
        for version in (1, 2):
            adapters.step(model, version)
            publisher.publish(version)
            assert next_news(follower)[:2] == (version, [lora_url])
            adapters.assert_adapts(lora_url, model, "policy")
    assert_serves(lora_url, build("llama", 0))

    other = adapters.adapted(1, base_seed=1)
    pydist.Publisher(tmp_path / "other", other, lora="adapter").publish(1)
    with (
        stepped_follower(tmp_path / "other", lora_url, adapter_name="other") as refused,
        pytest.raises(PydistError, match="base model is not the trainer's"),
    ):
        next_news(refused)
    assert adapters.listed(lora_url) == ["policy"]


@pytest.mark.wide
def test_two_ranks_follow_an_adapter_under_a_name(lora_url, tmp_path):
    model = adapters.adapted(1, **adapters.FORMS["all linear"])
    pydist.Publisher(tmp_path, model, lora="adapter").publish(1)
    with following(tmp_path, lora_url, "--adapter-name=mine", launcher=two_ranks()) as follower:
        follower.hear("serving version 1")
    adapters.assert_adapts(lora_url, model, "mine")


@pytest.mark.wide
def test_an_engine_restarts_while_the_newest_version_is_damaged(tmp_path):
    server, run = tiny_server(tmp_path, "llama").start(), Run(tmp_path / "run", 27)
    run.publish(1)
    try:
        with stepped_follower(run.place, server.wait().url, connecting={"delta": True}) as follower:
            assert next_news(follower).version == 1
            run.publish(2)
            mend = run.damage(2)
            server.end()
            assert follower.step() is None
            server.start().wait()
            assert next_news(follower).version == 1
            assert_serves(server.url, run.versions[1])
            mend()
            assert next_news(follower).metrics["pydist/changed_share"] < 0.02
            assert_serves(server.url, run.versions[2])
    finally:
        server.end()


@pytest.mark.wide
def test_a_follower_outlasts_a_store_that_is_down(llamas, tmp_path, monkeypatch):
    url, place = llamas[0].url, "s3://bucket/run"
    with seaweed.serving(tmp_path) as port, seaweed.proxy(port) as proxy:
        for name, value in seaweed.environment(proxy.server_port).items():
            monkeypatch.setenv(name, value)
        run = Run(place, 22)
        with following(place, url, "--timeout=20") as follower:
            run.publish(1)
            follower.hear("serving version 1")
            proxy.fault = lambda method, path: method == "GET" and ".bin" in path and "refuse"
            assert not run.publish(2).is_anchor
            follower.hear("cannot read s3://bucket/run/")
            assert_serves(url, run.versions[1])
            proxy.fault = lambda *_: None
            follower.hear("serving version 2")
            assert_serves(url, run.model)
