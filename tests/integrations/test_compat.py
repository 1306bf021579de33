"""When another library drops a private name, pydist says so, or is only slower."""

import importlib.metadata
import subprocess
import sys
import types

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import pydist
from pydist import PydistError
from pydist.core.planning.planner import local_shard_of
from pydist.integrations.compat import Library, libraries
from pydist.integrations.megatron.compat import MEGATRON
from pydist.integrations.torch.compat import TORCH
from pydist.integrations.transformers.compat import TRANSFORMERS, converts_weights
from pydist.weights.binding import finite, specs
from pydist.weights.binding.binding import BoundTensors
from tests.models import fitting_config, transformers_model
from tests.ranks import on_ranks


class Engine:
    _declared: int

    def __init__(self):
        self._assigned = 1

    def _method(self):
        return 2


@pytest.fixture
def toy(monkeypatch):
    """Makes a `Library` for the package "toy" 1.4.2, which has only the class above."""
    package = types.ModuleType("toy")
    package.Engine = Engine
    monkeypatch.setitem(sys.modules, "toy", package)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.4.2+cpu")
    return lambda tested=("1.2", "1.4"), **options: Library("toy", tested=tested, **options)


def forget_checks(monkeypatch, library):
    monkeypatch.setattr(library, "_checked", set())


def bound(weights, layout, rank=0, side="source"):
    return BoundTensors(weights, local_shard_of(layout, rank), side)


def test_a_missing_name_is_told_with_the_library_and_its_versions(toy):
    library = toy()
    message = r"toy 1.4.2\+cpu lacks .*Engine._gone, which pydist needs; .* toy 1.2 to 1.4$"
    for use in (library.get, library.require):
        with pytest.raises(PydistError, match=message):
            use("toy:Engine._gone")
    with pytest.raises(PydistError, match=message):
        library.read(Engine(), "_gone")
    with pytest.raises(PydistError, match="lacks toy.moved.Engine"):
        library.get("toy.moved:Engine")
    assert library.find("toy:Engine._gone") is None


def test_attributes_of_instances_and_older_paths_count(toy):
    library = toy()
    library.require("toy:Engine._declared", "toy:Engine._assigned", "toy:Engine._method")
    library.require("toy:Engine._newer | toy:Engine._assigned")
    assert library.get("toy.newer:Engine | toy:Engine") is Engine


def test_a_report_has_what_this_version_should_have_and_lacks(toy):
    report = toy(
        names=["toy:Engine._method", "toy:_a"],
        since={"1.4": ["toy:_b"], "1.10": ["toy:_c"]},
        for_speed=["toy:_d"],
    ).report()
    assert str(report) == (
        "toy 1.4.2+cpu (tested with 1.2 to 1.4); lacks toy._a, toy._b; is slower without toy._d"
    )


@pytest.mark.parametrize(
    ("tested", "is_tested"),
    [(("1.4", "1.4"), True), (("1", "2"), True), (("1.2", "1.3"), False), (("1.10", "2"), False)],
)
def test_a_report_says_whether_the_version_is_tested(toy, tested, is_tested):
    assert toy(tested).report().is_tested == is_tested


def test_a_library_that_is_absent_or_broken(toy, monkeypatch):
    assert "ModuleNotFoundError" in toy(module="toy.broken").report().import_error
    monkeypatch.undo()
    assert Library("pydist-has-no-such-library", tested=("1", "1")).report() is None


@pytest.mark.slow
def test_listing_the_libraries_imports_only_torch():
    others = {"deepspeed", "megatron", "peft", "sglang", "transformers", "trl", "verl", "vllm"}
    script = (
        "import sys; from pydist.integrations.compat import libraries; libraries(); "
        f"sys.exit(sorted({others} & sys.modules.keys()) or 0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torch", "torchdata", "transformers", "peft", "bitsandbytes"])
def test_the_installed_libraries_have_every_listed_name(name):
    (library,) = [library for library in libraries() if library.name == name]
    report = library.report()
    if report is None:
        pytest.skip(f"{name} is not installed")
    assert (report.import_error, report.missing, report.missing_for_speed) == (None, (), ())


@pytest.mark.slow
def test_pydist_works_without_torchs_guards():
    script = (
        "import torch, torch.distributed.tensor; del torch._C._dynamo.guards.TensorGuards; "
        "import pydist; pydist.layout_of(torch.nn.Linear(3, 2))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("guards", [None, lambda: "takes other arguments"])
def test_without_guards_every_run_is_checked_in_full(monkeypatch, guards):
    monkeypatch.setattr(specs, "TensorGuards", guards)
    weights = {"w": torch.ones(2, 3)}
    local_shard = local_shard_of(pydist.layout_of(weights), 0)
    for _ in range(2):
        assert BoundTensors(weights, local_shard, "source").found["w"] is weights["w"]
    weights["w"].t_()
    with pytest.raises(PydistError, match=r"has shape \(3, 2\)"):
        BoundTensors(weights, local_shard, "source")


def test_magnitudes_need_no_foreach_norm(monkeypatch):
    tensors = [torch.tensor([1.0, -3.0]), torch.tensor([[torch.inf]], dtype=torch.bfloat16)]
    assert finite._largest_on_accelerator(tensors) == [3, torch.inf]
    monkeypatch.setattr(finite, "foreach_norm", None)
    assert finite._largest_on_accelerator(tensors) == [3, torch.inf]


@pytest.mark.slow
def test_transformers_conversions_may_not_go_missing(monkeypatch):
    module = transformers_model(fitting_config("llama"))
    forget_checks(monkeypatch, TRANSFORMERS)
    monkeypatch.setitem(sys.modules, "transformers.core_model_loading", None)
    with pytest.raises(PydistError, match="lacks transformers.core_model_loading"):
        pydist.layout_of(module)
    monkeypatch.setattr(TRANSFORMERS, "version", "4.57.1")
    assert not converts_weights()


@pytest.mark.slow
@on_ranks(1)
def test_fsdp2s_records_may_not_go_missing(rank):
    from torch.distributed import _composable_state
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    module = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (1,)))
    layout = pydist.layout_of(module)
    weights = module.state_dict()
    bound(weights, layout)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delattr(_composable_state, "_module_state_mapping")
        with pytest.raises(PydistError, match="torch .* lacks .*_module_state_mapping"):
            bound(weights, layout)
    with pytest.MonkeyPatch.context() as monkeypatch:
        forget_checks(monkeypatch, TORCH)
        monkeypatch.setattr(_fsdp_param, "FSDPParam", type("FSDPParam", (), {}))
        with pytest.raises(PydistError, match="torch .* lacks .*FSDPParam._unsharded_param"):
            bound(weights, layout)


def test_fsdp1s_mark_may_not_change(monkeypatch):
    monkeypatch.setattr("torch.distributed.fsdp._common_utils.FSDP_FLATTENED", "_another")
    with pytest.raises(PydistError, match="torch .* lacks _fsdp_flattened"):
        pydist.layout_of(nn.Linear(3, 2))


class DistributedDataParallel(nn.Linear):
    """Has what pydist reads of Megatron's wrapper, just after a step that is not yet gathered."""

    __module__ = "megatron.core.distributed.distributed_data_parallel"

    def __init__(self):
        super().__init__(3, 2)
        self.ddp_config = types.SimpleNamespace(overlap_param_gather=True)
        self.expert_parallel_bucket_groups = []
        self.bucket_groups = [
            types.SimpleNamespace(
                cached_grad_buffer_shard_list=[object()],
                intra_distributed_optimizer_instance_size=2,
                param_gather_dispatched=False,
                param_gather_handle=None,
            )
        ]

    def _make_forward_pre_hook(self):
        return lambda module, arguments: self.bucket_groups and None


@pytest.fixture
def wrapper(monkeypatch):
    module = types.ModuleType(DistributedDataParallel.__module__)
    module.DistributedDataParallel = DistributedDataParallel
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(sys.modules, "megatron.core.distributed", module)
    forget_checks(monkeypatch, MEGATRON)
    return DistributedDataParallel()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bucket_groups", "lacks"),
        ("ddp_config", "lacks"),
        ("param_gather_dispatched", "lacks"),
        ("param_gather_handle", "lacks"),
        ("cached_grad_buffer_shard_list", "partly a step old"),
        ("intra_distributed_optimizer_instance_size", "partly a step old"),
    ],
)
def test_stale_megatron_weights_are_refused_whatever_is_renamed(wrapper, name, message):
    layout = pydist.layout_of(wrapper)
    delattr(wrapper if hasattr(wrapper, name) else wrapper.bucket_groups[0], name)
    with pytest.raises(PydistError, match=message):
        bound(wrapper, layout)


def test_megatrons_hook_may_not_go_missing(wrapper, monkeypatch):
    chunk = nn.Linear(3, 2)
    chunk.register_forward_pre_hook(wrapper._make_forward_pre_hook())
    layout = pydist.layout_of(chunk)
    with pytest.raises(PydistError, match="partly a step old"):
        bound(chunk, layout)
    forget_checks(monkeypatch, MEGATRON)
    monkeypatch.delattr(DistributedDataParallel, "_make_forward_pre_hook")
    with pytest.raises(PydistError, match="megatron-core .*lacks .*_make_forward_pre_hook"):
        bound(chunk, layout)
