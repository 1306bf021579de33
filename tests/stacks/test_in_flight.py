"""Requests that are running, waiting or arriving during an update, in every engine and version."""

import signal

import pytest

import pydist
from tests.engines import in_flight
from tests.engines.in_flight import KEEP_KV, Stream, fate_of
from tests.engines.servers import PROMPT, become, build, call

pytestmark = pytest.mark.stacks


def test_running_requests_keep_their_kv_and_later_ones_hit_none_of_it(dense):
    in_flight.check_kept_kv(dense)


@pytest.mark.parametrize("mode", ["keep", "keep_kv_cache"])
def test_each_token_has_the_version_that_made_it(dense, mode):
    if dense.stack != "sglang" and dense.stack < "vllm-0.35":
        pytest.skip("it does not label tokens")
    in_flight.check_each_token_is_labelled(dense, in_flight.MODES[mode])


@pytest.mark.wide
def test_the_cache_works_behind_a_fence(dense):
    in_flight.check_the_cache_behind_a_fence(dense)


@pytest.mark.parametrize("mode", in_flight.MODES)
def test_a_request_that_arrives_during_an_update_waits(dense, mode):
    in_flight.check_arrivals_wait(dense, in_flight.MODES[mode])


def test_drain_timeout_cuts_short_what_runs_and_not_what_waits(dense):
    in_flight.check_drain_timeout(dense)


def test_a_torn_engine_says_to_retry_and_leaves_no_request_hanging(dense):
    in_flight.check_a_torn_engine(dense)


def test_a_lease_that_runs_out_leaves_all_as_it_was(dense):
    in_flight.check_a_lease_that_runs_out(dense)


@pytest.mark.wide
def test_a_users_sleep_during_an_update(dense):
    in_flight.check_a_sleep_during_an_update(dense)


@pytest.mark.wide
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_it_serves_again_when_its_trainer_is_killed_in_the_drain(dense, how, tmp_path):
    in_flight.check_a_trainer_that_is_killed(dense, how, tmp_path)


@pytest.mark.wide
def test_a_users_pause_and_resume_take_effect_after_the_update(dense):
    in_flight.check_the_users_pause_is_told_and_kept(dense)


@pytest.mark.wide
def test_a_retracted_request_does_not_hit_its_old_prefix(dense):
    if dense.stack != "sglang":
        pytest.skip("vLLM's preemption needs a small KV cache")
    url, model = dense.url, build("llama", 44)
    with pydist.connect_engines(url, model) as engines:
        engines.update()
        running = Stream(url, 150).reach(1)
        call(url, "pause_generation", {"mode": "retract"})
        new = become(model, 45)
        engines.update(**KEEP_KV)
        in_flight.thaw(url)
    assert fate_of(build("llama", 44), new, PROMPT, *running.leave_after(4)) == "recomputed"
