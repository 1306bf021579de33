"""Requests that are running, waiting or arriving while a real vLLM is updated."""

import signal

import pytest

import pydist
from tests.engines import in_flight
from tests.engines.in_flight import KEEP_KV, Stream, fate_of
from tests.engines.servers import PROMPT, become, build, gap

pytestmark = [pytest.mark.engines, pytest.mark.filterwarnings("ignore:vLLM reloads layer by layer")]


def test_running_requests_keep_their_kv_and_later_ones_hit_none_of_it(llamas):
    in_flight.check_kept_kv(llamas[0])


def test_each_token_has_the_version_that_made_it(llamas):
    in_flight.check_each_token_is_labelled(llamas[0], KEEP_KV)


def test_the_cache_works_behind_a_fence(llamas):
    in_flight.check_the_cache_behind_a_fence(llamas[0])


@pytest.mark.parametrize("mode", in_flight.MODES)
def test_a_request_that_arrives_during_an_update_waits(llamas, mode):
    in_flight.check_arrivals_wait(llamas[0], in_flight.MODES[mode])


def test_drain_timeout_cuts_short_what_runs_and_not_what_waits(llamas):
    in_flight.check_drain_timeout(llamas[0])


def test_a_torn_engine_says_to_retry_and_leaves_no_request_hanging(llamas):
    in_flight.check_a_torn_engine(llamas[0])


def test_a_lease_that_runs_out_leaves_all_as_it_was(llamas):
    in_flight.check_a_lease_that_runs_out(llamas[0])


def test_a_users_sleep_during_an_update(llamas):
    in_flight.check_a_sleep_during_an_update(llamas[1])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_it_serves_again_when_its_trainer_is_killed_in_the_drain(llamas, how, tmp_path):
    in_flight.check_a_trainer_that_is_killed(llamas[0], how, tmp_path)


def test_a_users_pause_and_resume_take_effect_after_the_update(llamas):
    in_flight.check_the_users_pause_is_told_and_kept(llamas[0])


@pytest.mark.parametrize("tokens_before", [1, 40], ids=["after the update", "before the update"])
def test_a_preempted_request_does_not_hit_its_old_blocks(llamas, tokens_before):
    """The KV cache is full when the answers have 32 tokens, and the second is then preempted."""
    url, model = llamas[1].url, build("llama", 44)
    prompts = [[(first + token) % 311 for token in PROMPT + PROMPT[:52]] for first in (1, 2)]
    with pydist.connect_engines(url, model) as engines:
        engines.update()
        old = build("llama", 44)
        new = become(model, 45)
        in_flight.freeze(url)
        first = Stream(url, 140, prompts[0])
        in_flight.wait_until(lambda: in_flight.status_of(url).activity.is_busy)
        second = Stream(url, 45, prompts[1])
        in_flight.thaw(url)
        second.reach(1)
        first.reach(tokens_before)
        in_flight.freeze(url)
        engines.update(**KEEP_KV)
        in_flight.thaw(url)
    first.reach(40)
    assert fate_of(old, new, first.prompt, *first.leave_after(4)) == "kept"
    tokens, logprobs = second.result()
    assert gap(new, tokens[40:], logprobs[40:], second.prompt + tokens[:40]) < 1e-4
