"""DeepSpeed's real ZeRO on two CPU ranks, into every entry."""

import os
import sys
import warnings

import pytest
import torch

import pydist
from tests import stacks
from tests.entries import assert_refused, assert_taken
from tests.models import fitting_config as config
from tests.models import transformers_model
from tests.ranks import on_ranks
from tests.stacks.engines import STACKS

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.skipif("deepspeed" not in STACKS, reason="not asked for"),
]
PLACEHOLDER = "empty placeholder.*GatheredParameters"


def import_deepspeed():
    sys.path[:0] = stacks.site("deepspeed")
    os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": os.environ["LOCAL_WORLD_SIZE"]}
    warnings.simplefilter("ignore")
    vars(torch.jit).setdefault("script", lambda function: function)
    import deepspeed

    # Plain gloo, so that nothing is compiled.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return deepspeed


@on_ranks(2)
def test_zero_3_is_refused_unless_it_is_gathered(rank, tmp_path):
    deepspeed = import_deepspeed()
    torch.manual_seed(0)
    module = transformers_model(config())
    wanted = {name: parameter.detach().clone() for name, parameter in module.named_parameters()}
    early = pydist.Publisher(tmp_path / "early", module)
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    }
    optimizer = torch.optim.AdamW(module.parameters())
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=settings)

    for weights in (engine, module, module.state_dict()):
        assert_refused(tmp_path / "bad", PLACEHOLDER, weights)
    with pytest.raises(pydist.PydistError, match=PLACEHOLDER):
        early.publish(1)
    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        assert_taken(tmp_path / "gathered", engine, wanted)
