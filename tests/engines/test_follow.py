"""`pydist follow` between a Publisher's folder or bucket and live vLLM."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
import torch

import pydist
from tests.checkpoint.publishing import seaweed
from tests.engines.servers import assert_serves, build, call
from tests.ranks import free_port


@contextmanager
def following(place, url, *launcher):
    """Yields a function that waits until the follower has said something."""
    command = [sys.executable, *launcher, "-m", "pydist", "follow", place, url, "--poll=0.05"]

    def hear(text):
        heard = ""
        while text not in heard:
            heard += (line := follower.stdout.readline())
            assert line, heard

    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **options) as follower:
        try:
            yield hear
        finally:
            follower.terminate()


def step(model):
    for parameter in model.parameters():
        parameter.data.view(-1)[::97] += 0.05


@pytest.mark.engines
def test_engines_serve_only_whole_versions(llamas, tmp_path):
    url, model, place = llamas[0].url, build("llama", 21), tmp_path / "run"
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    with ExitStack() as stack:
        hear = stack.enter_context(following(place, url, *launcher))
        hear("no version has been published")
        publisher = stack.enter_context(pydist.Publisher(place, model))
        for version in (1, 2):
            step(model)
            assert publisher.publish(version).is_anchor == (version == 1)
            hear(f"serving version {version}")
            assert_serves(url, model)
        assert call(url, "weight_info") == {"weight_version": "2"}

        # The last of its patches is cut short, as by a copy that is still under way.
        (served := build("llama", 0)).load_state_dict(model.state_dict())
        create, whole = publisher._store.create, {}

        def cut_and_create(*arguments):
            (patch,) = place.glob("*-v3-*/patch-*")
            whole[patch] = patch.read_bytes()
            patch.write_bytes(whole[patch][:-5])
            return create(*arguments)

        step(model)
        publisher._store.create = cut_and_create
        publisher.publish(3)
        publisher._store.create = create
        hear("patch-00000.bin is cut short")
        assert_serves(url, served)
        for patch, data in whole.items():
            patch.write_bytes(data)
        hear("serving version 3")
        assert_serves(url, model)

        # Another trainer has written the engine, which is as stale as after a restart.
        with pydist.connect_engines(url, served) as engines:
            engines.update(version="other")
        hear("serving version 3")
        assert_serves(url, model)


@pytest.mark.engines
def test_a_version_that_the_engine_would_get_wrong_is_not_served(llamas, tmp_path):
    url, place = llamas[0].url, tmp_path / "run"

    def publish(version, head=None, **changes):
        model = build("llama", 40 + version, **changes)
        model.v_head = head
        with pydist.Publisher(place, model) as publisher:
            publisher.publish(version)

    publish(1)
    with following(place, url) as hear:
        hear("serving version 1")
        publish(2, rms_norm_eps=0.1)
        hear("rms_norm_eps is 0.1 for the trainer")
        assert_serves(url, build("llama", 41))
        publish(3, use_cache=False)
        hear("serving version 3")
        assert_serves(url, build("llama", 43))

    place = tmp_path / "with a value head"
    publish(4, torch.nn.Linear(128, 1))
    with following(place, url) as hear:
        hear("no place for the trainer's v_head")
    assert_serves(url, build("llama", 43))


@pytest.mark.wide
def test_a_follower_outlasts_a_store_that_is_down(llamas, tmp_path, monkeypatch):
    url, model, place = llamas[0].url, build("llama", 22), "s3://bucket/run"
    with seaweed.serving(tmp_path) as port, seaweed.proxy(port) as proxy:
        for name, value in seaweed.environment(proxy.server_port).items():
            monkeypatch.setenv(name, value)
        with pydist.Publisher(place, model) as publisher, following(place, url) as hear:
            publisher.publish(1)
            hear("serving version 1")
            proxy.fault = lambda method, path: method == "GET" and ".bin" in path and "refuse"
            step(model)
            assert not publisher.publish(2).is_anchor
            hear("cannot read s3://bucket/run/")
            assert_serves(url, build("llama", 22))
            proxy.fault = lambda *_: None
            hear("serving version 2")
            assert_serves(url, model)
