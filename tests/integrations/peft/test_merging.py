"""What is sent of a peft model computes what that model does."""

import warnings

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode

import pydist
from pydist import _warnings as warning
from pydist.copy import low_rank
from pydist.integrations.peft.merging import MergedWeights, with_adapters_merged
from tests import ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PLAIN = ["LORA/rslora", "LORA/ends", "LORA/conv1d", "LORA/experts", "LORA/transposed-experts"]
OTHERS = ["LORA/dora", "LORA/adapter-bias", "LORA/tied-tokens", "IA3", "LN_TUNING", "VERA"]


@pytest.fixture
def peft():
    from tests.architectures import against_peft

    return against_peft


@pytest.mark.parametrize(
    "case",
    [*PLAIN, *OTHERS, "LORA/saved-head", "LORA/untying", "LORA@nf4", "LORA/dora@nf4", "IA3@int8"],
)
def test_it_equals_peft(peft, case, tmp_path):
    peft.check(case, tmp_path)


def test_it_is_the_same_under_fsdp2(peft):
    cases = [*PLAIN, *OTHERS, "LORA@nf4-in-floats", "LORA/dora@nf4-in-floats"]
    assert ranks.run(3, peft.under_fsdp2, cases) == [[]] * 3


@ranks.on_ranks(2)
def test_shards_may_be_cut_along_any_dim(rank):
    from tests.architectures.against_peft import adapted, sent

    warnings.simplefilter("ignore")
    wanted, model = sent(adapted("LORA/experts")), adapted("LORA/experts")
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model, mesh=mesh, shard_placement_fn=lambda x: Shard(x.ndim - 1))
    torch.testing.assert_close(sent(model), wanted)


@pytest.mark.parametrize(
    ("case", "is_tied"),
    [("tied-ends", True), ("saved-tied", True), ("tied-tokens", True), ("untying", False)],
)
def test_a_tie_holds_if_the_adapters_keep_it(peft, case, is_tied):
    merged = with_adapters_merged(peft.adapted(f"LORA/{case}"))
    assert bool(pydist.layout_of(merged).model.tied) == is_tied


@pytest.mark.parametrize("case", ["LORA", "LORA/dora"])
def test_only_adapters_that_are_active_and_not_yet_merged_count(peft, case):
    model = peft.adapted(case)
    model.add_adapter("other", model.peft_config["default"])
    wanted = peft.logprobs(model)
    with model.disable_adapter():
        bare = peft.logprobs(model)
    for step in (lambda: None, model.merge_adapter):
        step()
        torch.testing.assert_close(peft.logprobs(with_adapters_merged(model)), wanted)
        with model.disable_adapter():
            torch.testing.assert_close(peft.logprobs(with_adapters_merged(model)), bare)


def test_layers_in_one_flat_buffer_are_not_taken_for_tied(peft):
    wanted, model = peft.sent(peft.adapted("LORA")), peft.adapted("LORA")
    parameters = list(model.parameters())
    torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(parameters), parameters)
    torch.testing.assert_close(peft.sent(model), wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("is_contiguous", [True, False])
def test_a_sum_is_rounded_once(dtype, is_contiguous):
    # Eighths of small integers have exact sums, so only the last rounding remains.
    generator = torch.Generator().manual_seed(0)
    old, left, right = (
        torch.randint(-99, 99, shape, generator=generator) / 8
        for shape in ((3, 7, 37), (3, 7, 5), (3, 5, 37))
    )
    weight = old.to(dtype) if is_contiguous else old.to(dtype).mT.contiguous().mT
    wide = torch.promote_types(dtype, torch.float32)
    new = torch.empty(old.shape, dtype=dtype)
    for scratch_bytes in (1, 1000, 1 << 20):
        update = low_rank.LowRankUpdate(weight, new.zero_(), left.to(wide), right.to(wide))
        low_rank.add_products([update], scratch_bytes)
        assert new.equal((old + left @ right).to(dtype))


@pytest.mark.parametrize("case", ["LORA/tied-ends", "LORA/saved-head", "LORA/dora"])
def test_later_steps_follow_every_change_to_the_model(peft, case):
    model = peft.adapted(case)
    merged = MergedWeights(model, 4096)
    layer = next(module for module in model.modules() if "base_layer" in module._modules)

    def step():
        for parameter in model.parameters():
            parameter.data.mul_(1.1)

    def replace_a_weight():
        layer.base_layer.weight = torch.nn.Parameter(layer.base_layer.weight.detach() + 1)

    changes = [
        step,
        step,
        lambda: layer.set_scale("default", 3),
        model.base_model.disable_adapter_layers,
        model.base_model.enable_adapter_layers,
        model.merge_adapter,
        model.unmerge_adapter,
        replace_a_weight,
        model.double,
        lambda: model.add_adapter("other", model.peft_config["default"]),
        lambda: model.set_adapter("other"),
    ]
    for change in changes:
        change()
        wanted = dict(with_adapters_merged(model, 4096).state_dict())
        torch.testing.assert_close(merged.read(), wanted, rtol=0, atol=0)


class Temporaries(TorchDispatchMode):
    """The sizes of the float32 tensors that are made."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            self.sizes.append(result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("formats", [low_rank.FORMATS, ()], ids=["native", "torch"])
def test_plain_lora_makes_no_wide_copy_of_a_weight(peft, formats, monkeypatch):
    monkeypatch.setattr(low_rank, "FORMATS", formats)
    model = peft.adapted("LORA").bfloat16()
    with Temporaries() as made:
        with_adapters_merged(model, 8192)
    assert 0 < max(made.sizes) <= 4096 < 64 * 64 * 4


@pytest.mark.parametrize(
    ("case", "told"), [("LORA/experts", []), ("LORA/dora", ["Dora"]), ("LORA@nf4", ["quantised"])]
)
def test_a_slow_route_is_told_once(peft, case, told, tmp_path, monkeypatch):
    model = peft.adapted(case, tmp_path)
    monkeypatch.setattr(warning, "_given", set())
    with warnings.catch_warnings(record=True, action="always") as caught:
        with_adapters_merged(model)
        with_adapters_merged(model)
    assert len(caught) == len(told)
    assert all(cause in str(each.message) for cause, each in zip(told, caught, strict=True))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("LORA/alora", "cannot merge .*q_proj: aLoRA"),
        ("PREFIX_TUNING", "cannot merge a PrefixTuningConfig"),
        ("ADAPTION_PROMPT", "cannot merge .*self_attn, a AdaptedAttention"),
    ],
)
def test_what_peft_cannot_merge_is_refused(peft, case, message):
    with pytest.raises(pydist.PydistError, match=message):
        with_adapters_merged(peft.adapted(case))


@pytest.mark.parametrize("name", ["_did_swap_in_out_features", "num_experts", "parameter_name"])
def test_experts_are_not_merged_by_a_guess(peft, name):
    model = peft.adapted("LORA/experts")
    for module in model.modules():
        if type(module).__name__ == "ParamWrapper":
            delattr(module, name)
    with pytest.raises(pydist.PydistError, match=f"peft .* lacks ParamWrapper.{name}"):
        with_adapters_merged(model)
