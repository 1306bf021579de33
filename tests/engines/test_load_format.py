"""`vllm serve --load-format pydist` starts on a published version."""

import json

import pytest

import pydist
from pydist.checkpoint.converting import convert
from tests.engines import drafting
from tests.engines.following import next_news, step, stepped_follower
from tests.engines.servers import FP8_SCHEME, Server, assert_serves, build, call, gap, generate


def flags_for(place, **options):
    extra = json.dumps({"place": str(place)} | options)
    return "--load-format=pydist", f"--model-loader-extra-config={extra}"


def server_on(place, folder, model, *flags, stack=None, **options):
    """A server whose own folder has a config and no weights, unless `model` is a folder."""
    folder.mkdir()
    if hasattr(model, "config"):
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(model := folder / "model")
    flags = ("--skip-tokenizer-init", "--dtype=float32", *flags_for(place, **options), *flags)
    return Server(folder, model, *flags, stack=stack).start()


@pytest.mark.engines
def test_a_new_engine_serves_the_last_good_version_and_a_follower_goes_on_from_it(tmp_path):
    # The embedding is large enough for each worker to fetch only its own rows.
    place, model = tmp_path / "run", build("llama", 60, vocab_size=4096)
    publisher = pydist.Publisher(place, model)
    for version in (1, 2):
        step(model)
        publisher.publish(version)
    (good := build("llama", 0, vocab_size=4096)).load_state_dict(model.state_dict())
    step(model)
    publisher.publish(3)
    (patch,) = place.glob("*-v3-*/patch-*")
    whole = patch.read_bytes()
    patch.write_bytes(whole[:40] + bytes(8) + whole[48:])

    server = server_on(place, tmp_path / "engine", model, "-tp=2")
    try:
        url = server.wait().url
        assert_serves(url, good)
        assert call(url, "weight_info") == {"weight_version": "2"}
        with stepped_follower(place, url) as follower:
            news = next_news(follower)
            assert (news.version, news.updated, news.current) == (2, [], [url])
            assert news.metrics["pydist/paused_seconds"] == news.metrics["pydist/sent_bytes"] == 0
            patch.write_bytes(whole)
            assert next_news(follower).version == 3
        assert_serves(url, model)
    finally:
        server.end()


@pytest.mark.wide
@pytest.mark.parametrize(
    ("kind", "flags", "stack"),
    [
        ("qwen3_moe", "-dp=2 --enable-expert-parallel", None),
        ("llama", "-pp=2 --enable-lora", "vllm-0.24"),
    ],
)
def test_a_pinned_version_in_other_engines(tmp_path, kind, flags, stack):
    with pydist.Publisher(tmp_path / "run", model := build(kind, 61)) as publisher:
        publisher.publish(7)
        step(model)
        publisher.publish(8)
    server = server_on(
        tmp_path / "run", tmp_path / "engine", model, *flags.split(), stack=stack, revision=7
    )
    try:
        assert_serves(server.wait().url, build(kind, 61))
    finally:
        server.end()


@pytest.mark.wide
def test_a_plain_version_is_quantised_as_an_update_would(tmp_path):
    build("llama", 0).save_pretrained(tmp_path / "plain")
    convert(tmp_path / "plain", tmp_path / "fp8", None, FP8_SCHEME)
    pydist.Publisher(tmp_path / "run", model := build("llama", 62)).publish(1)
    server = server_on(tmp_path / "run", tmp_path / "engine", tmp_path / "fp8")
    try:
        started = generate(server.wait().url)
        assert gap(model, *started) < 1
        with pydist.connect_engines(server.url, model) as engines:
            engines.update()
        assert generate(server.url) == started
    finally:
        server.end()


@pytest.mark.wide
def test_published_prediction_layers_reach_the_draft(tmp_path):
    """Only vLLM 0.24 runs its draft on a CPU. This draft's every token is the target's."""
    drafting.save_with_prediction(tmp_path / "model", *drafting.with_prediction(0))
    model, layers = drafting.with_prediction(3)
    drafting.make_predictable(model, layers)
    model.mtp = layers
    pydist.Publisher(tmp_path / "run", model).publish(1)
    flags = flags_for(tmp_path / "run")
    with drafting.drafting_server(tmp_path, tmp_path / "model", "vllm-0.24", "mtp", *flags) as live:
        assert_serves(live.url, model)
        drafted, accepted = drafting.draft_counts(live.url)
    assert accepted == drafted > 0


@pytest.mark.wide
def test_an_engine_that_would_compute_another_function_does_not_start(tmp_path):
    pydist.Publisher(tmp_path / "run", build("llama", 63, rms_norm_eps=0.1)).publish(1)
    server = server_on(tmp_path / "run", tmp_path / "engine", build("llama", 0))
    try:
        with pytest.raises(AssertionError):
            server.wait()
    finally:
        server.end()
    assert "cannot start on" in (log := (server.folder / "log").read_text())
    assert "rms_norm_eps is 0.1" in log


@pytest.mark.engines
def test_bad_options_are_refused_before_an_engine_is_built(tmp_path):
    from pydist.integrations.vllm.starting import resolved_options

    pydist.Publisher(tmp_path, build("llama", 0)).publish(1)
    place = str(tmp_path)
    for options, message in [
        (None, "needs a place"),
        ({"place": place, "revison": 1}, "revison"),
        ({"place": place, "revision": True}, "revision"),
        ({"place": place, "revision": 2}, "has no version 2"),
        ({"place": f"{place}/none"}, "no version has been published"),
    ]:
        with pytest.raises(pydist.PydistError, match=message):
            resolved_options(options)
    assert "-v1-" in resolved_options({"place": place, "revision": "1"})["revision"]
