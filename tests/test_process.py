"""pydist leaves the process as it finds it, at every moment, and its threads can share it."""

import contextlib
import gc
import os
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import pydist
from pydist._patching import replaced_in_this_thread
from pydist.integrations.transformers.config import module_for
from pydist.integrations.transformers.mapping import initial_values

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "moe_intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 32,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "dtype": "bfloat16",
}


def settings_of_the_process():
    return {
        "environment": tuple(os.environ._data.items()),
        "collector": gc.isenabled(),
        "default dtype": torch._C.get_default_dtype(),
        "generator": torch.default_generator.initial_seed(),
        "filters": id(warnings.filters),
    }


@contextlib.contextmanager
def watching_the_process():
    """Looks whenever pydist or transformers calls a function, as another thread might."""
    wanted, changed = settings_of_the_process(), set()
    drawn = torch.get_rng_state(), random.getstate()

    def look(frame, event, _):
        module = frame.f_globals.get("__name__") or ""
        if event == "call" and module.startswith(("pydist", "transformers")):
            changed.update(
                name for name, x in settings_of_the_process().items() if x != wanted[name]
            )

    sys.setprofile(look)
    try:
        yield
    finally:
        sys.setprofile(None)
    assert not changed
    assert torch.get_rng_state().equal(drawn[0])
    assert random.getstate() == drawn[1]


def test_reading_a_mixture_of_experts_changes_nothing(capfd):
    config = transformers.Qwen2MoeConfig(**SIZES, shared_expert_intermediate_size=8)
    model = transformers.AutoModelForCausalLM.from_config(config)
    plain = {"w": torch.empty(2)}

    def read():
        pydist.layout_of(model)
        pydist.trace_layout(
            plain,
            lambda tensors: [plain[name].copy_(tensor) for name, tensor in tensors],
            model=pydist.ModelSpec.from_shapes({"w": (2,)}),
        )
        return initial_values(module_for(config.to_dict()), ["lm_head.weight"])["lm_head.weight"]

    first = read()  # Importing may set variables.
    torch.manual_seed(1)
    with watching_the_process():
        second = read()
    assert first.std() > 0
    assert first.equal(second)
    assert "Loading weights" not in capfd.readouterr().err


@pytest.mark.parametrize("kind", ["qwen2_moe", "mamba2", "gpt_oss", "imagegpt"])
def test_a_model_on_meta_has_the_dtypes_that_transformers_gives_it(kind):
    config = transformers.CONFIG_MAPPING[kind](num_hidden_layers=2, dtype="bfloat16")
    module = module_for(config.to_dict())
    with torch.device("meta"):
        wanted = type(module)._from_config(config)

    def dtypes(model):
        return {name: tensor.dtype for name, tensor in model.state_dict().items()}

    assert dtypes(module) == dtypes(wanted)


def test_a_replacement_is_seen_by_its_own_thread_only():
    class Library:
        rank = property(lambda self: 3)

        def name(self):
            return "theirs"

    def seen():
        return Library().rank, Library().name()

    def replace_and_look():
        with replaced_in_this_thread(Library, "rank", 9):
            return seen()

    before = dict(vars(Library))
    with (
        ThreadPoolExecutor(1) as other_thread,
        replaced_in_this_thread(Library, "rank", 0),
        replaced_in_this_thread(Library, "name", lambda self: "ours"),
    ):
        assert other_thread.submit(seen).result() == (3, "theirs")
        assert other_thread.submit(replace_and_look).result() == (9, "theirs")
        assert replace_and_look() == (9, "ours")
        assert seen() == (0, "ours")
    assert dict(vars(Library)) == before


@pytest.fixture
def eager_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_saves_and_another_threads_plans_go_on_beside_syncs(tmp_path, eager_threads):
    actor, reference = (torch.nn.Linear(64, 64) for _ in range(2))
    layout = pydist.layout_of(actor)
    plan = pydist.plan_reshard(layout, layout)
    alive = [pydist.Resharder(plan, name=str(number)) for number in range(2000)]
    flattened = [torch.nn.Linear(1, 1) for _ in range(50)]
    for module in flattened:
        pydist.flatten_module(module)
    has_ended = threading.Event()

    def make_and_drop():
        count = 0
        while not has_ended.is_set():
            pydist.flatten_module(module := torch.nn.Linear(64, 64))
            with pydist.Resharder(plan) as sync:
                sync.run(module.state_dict(), torch.nn.Linear(64, 64))
            count += 1
        return count

    syncs_during_saves = 0
    with ThreadPoolExecutor(1) as other_thread:
        made = other_thread.submit(make_and_drop)
        try:
            for step in range(3):
                saving = pydist.save_state(tmp_path, {"model": actor}, background=True)
                while not saving.done():
                    actor.weight.data.fill_(step + 1)
                    alive[step].run(actor.state_dict(), reference)
                    assert reference.weight.equal(actor.weight)
                    syncs_during_saves += 1
                saving.wait()
        finally:
            has_ended.set()
    assert min(syncs_during_saves, made.result()) > 0
    pydist.load_state(tmp_path, {"model": reference})
    assert (reference.weight == 2).all()
