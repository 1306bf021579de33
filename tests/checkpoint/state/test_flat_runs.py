"""A run under FSDP1 resumes in its own layout and in others."""

from functools import partial

import pytest
import torch

from pydist import PydistError, load_state
from tests.flat_trainers import DENSE, SPARSE, Fsdp1, Fsdp2, assert_crosses, assert_resumes
from tests.models import transformers_model
from tests.ranks import on_ranks

ORIGINAL = partial(Fsdp1, use_orig_params=True)


@on_ranks(3)
def test_fsdp1_resumes_in_any_layout(rank, tmp_path):
    for name, values, make, other in [
        ("flat", SPARSE, Fsdp1, partial(ORIGINAL, auto_wrap_policy=None)),
        ("original", DENSE, ORIGINAL, Fsdp1),
    ]:
        unbroken = assert_resumes(make, values, tmp_path / name)
        last = assert_crosses(tmp_path / name, values, [Fsdp2, other])
        resumed = last.train(range(2, 4)).gathered()
        torch.testing.assert_close(resumed, unbroken.gathered(), atol=1e-4, rtol=0)


@on_ranks(2)
def test_a_flat_parameter_with_state_that_is_not_cut_like_it(rank, tmp_path):
    import bitsandbytes

    def eight_bit(parameters):
        return bitsandbytes.optim.AdamW8bit(parameters, 0.01, min_8bit_size=256)

    assert_resumes(partial(Fsdp1, make_optimizer=eight_bit), DENSE, tmp_path)
    with pytest.raises(PydistError, match="optimizer fits only the layout.*AdamW8bit's"):
        load_state(tmp_path, ORIGINAL(transformers_model(DENSE), eight_bit).state)
