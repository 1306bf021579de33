"""What earlier releases offered and wrote, against this one."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file

import pydist
from pydist import Layout, ModelSpec, TorchLayout
from tests import ranks
from tests.compatibility import runs, samples
from tests.fp8 import quantized
from tests.models import REFERENCE, assert_same

RELEASES = sorted((REFERENCE / "releases").iterdir())
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
PRIVATE_CONSTRUCTORS = {"pydist.Connection", "pydist.Engines", "pydist.RankPlan"}
ANNOUNCED = {
    "pydist.connect_engines": ["staging_bytes has another default"],
    "pydist.load_checkpoint": ["progress has another default"],
    "pydist.save_checkpoint": ["progress has another default"],
}
"""Changes that break no call, and that the changelog names."""


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


def breaks(old, new):
    """How a call that fitted the parameters `old` could fail, or change meaning, with `new`."""
    places = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in places:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = places.pop(name)
        if new_kind != kind or (kind.startswith("POSITIONAL") and new_place != place):
            yield f"{name} has moved"
        if default not in (None, new_default):
            yield f"{name} has another default"
    for name, (_, kind, default) in places.items():
        if default is None and not kind.startswith("VAR"):
            yield f"{name} is new and required"


def test_every_signature_still_fits(release):
    old, new = recorded(release, "signatures"), samples.signatures()
    assert old.keys() - new.keys() == set()
    faults = {
        name: [x for x in breaks(parameters, new[name]) if x not in ANNOUNCED.get(name, ())]
        for name, parameters in old.items()
        if parameters is not None and name not in PRIVATE_CONSTRUCTORS
    }
    assert {name: found for name, found in faults.items() if found} == {}


@pytest.mark.parametrize(
    ("changed", "fault"),
    [
        (lambda src, dst, *, nodes=None: 0, "only is gone"),
        (lambda dst, src, *, nodes=None, only=None: 0, "src has moved"),
        (lambda src, *, dst, nodes=None, only=None: 0, "dst has moved"),
        (lambda src, dst, *, nodes=(), only=None: 0, "nodes has another default"),
        (lambda src, dst, *, nodes=None, only=None, group: 0, "group is new and required"),
    ],
)
def test_a_changed_signature_is_noticed(release, changed, fault):
    old = recorded(release, "signatures")["pydist.plan_reshard"]
    assert fault in breaks(old, samples.parameters(changed))


def test_every_flag_still_fits(release):
    new = samples.flags()
    for command, old in recorded(release, "flags").items():
        assert {name: new[command].get(name) for name in old} == old
        assert not [name for name in new[command].keys() - old.keys() if new[command][name][1]]


def test_layout_json_opens_whole(release):
    for name, stored in recorded(release, "layouts").items():
        layout = Layout.from_json(stored["json"])
        assert samples.contents(layout) == stored["contents"], name
        assert Layout.from_json(layout.to_json()) == layout


def check_what_was_corrected_since(values, new):
    """These open as 0.1.0 made them, and the same calls now give other values."""
    # Without relays, a node took in two copies of each norm.
    summary, share = values.pop("PlanSummary"), values.pop("RankPlan")
    assert (share.rank, share.sent_bytes, share.received_bytes) == (0, 448, 3520)
    assert summary.moved_bytes == sum(link.nbytes for link in summary.links)
    assert summary.cross_node_bytes > new["PlanSummary"].cross_node_bytes
    for ours, theirs in zip(summary.ranks, new["PlanSummary"].ranks, strict=True):
        assert ours._replace(sent_bytes=0) == theirs._replace(sent_bytes=0)
    # Rank 1 of 2 was said to be alone on the only node, and so took rank 0's device.
    setting = values.pop("DistSetting")
    assert (setting.local_rank, setting.local_world_size, setting.num_nodes) == (0, 1, 1)
    assert setting.model_copy(update={"local_rank": 1, "local_world_size": 2}) == new["DistSetting"]


def test_pickles_open_whole(release):
    old, new = pickle.loads((release / "values.pickle").read_bytes()), samples.values()
    for values in (old, pickle.loads(pickle.dumps(old))):
        for name, stored in recorded(release, "layouts").items():
            assert samples.contents(values.pop(f"layout {name}")) == stored["contents"], name
        assert values.pop("ReshardPlan").summary() == new["PlanSummary"]
        assert list(values.pop("loader")) == list(samples.values()["loader"])
        if release.name == "0.1.0":
            check_what_was_corrected_since(values, new)
        for name in {"PydistError", "RankError", "RankPlan"} & values.keys():
            assert repr(values.pop(name)) == repr(new[name])
        assert values == {name: new[name] for name in values}


def test_every_public_class_is_a_stored_sample_or_no_value(release):
    stored = pickle.loads((release / "values.pickle").read_bytes()).values()
    names = {name.split(".")[1] for name in recorded(release, "signatures")}
    classes = {name for name in names if name[0].isupper()}
    missing = {n for n in classes if not any(isinstance(v, getattr(pydist, n)) for v in stored)}
    live = {"Connection", "Engines", "Publisher", "Resharder", "FlatParams", "IntervalTable"}
    assert missing <= live


def test_a_checkpoint_opens_whole(release):
    model = pydist.read_model(release / "checkpoint")
    assert model.shapes == ModelSpec.from_hf_config(samples.LLAMA).shapes
    full = samples.checkpoint_tensors(model)
    loaded = pydist.load_checkpoint(release / "checkpoint", TorchLayout(model=model))
    assert_same(loaded, full | {"lm_head.weight": full["model.embed_tokens.weight"]})


def test_a_block_fp8_checkpoint_opens_whole(release):
    if not (folder := release / "fp8-checkpoint").exists():
        pytest.skip("this release has no FP8")
    plain, scheme = pydist.read_model(release / "checkpoint"), pydist.BlockFp8(**samples.FP8)
    layout = TorchLayout(model=pydist.read_model(folder)).quantized(scheme)
    wanted = quantized(samples.checkpoint_tensors(plain), layout.model, scheme)
    assert any(tensor.dtype == torch.float8_e4m3fn for tensor in wanted.values())
    wanted["lm_head.weight"] = wanted["model.embed_tokens.weight"]
    assert_same(pydist.load_checkpoint(folder, layout), wanted)


@pytest.mark.slow
def test_a_module_opens_whole_under_whatever_names_it_was_saved(release):
    import transformers

    folder = release / "module-checkpoint"
    saved = load_file(next(folder.glob("*.safetensors")))
    saved["lm_head.weight"] = saved["model.embed_tokens.weight"]
    if release.name != "0.1.0":  # That one stored the live tensors as they were.
        saved = transformers.MixtralForCausalLM.from_pretrained(folder).state_dict()
    module = transformers.MixtralForCausalLM(transformers.AutoConfig.from_pretrained(folder))
    stored = Layout.from_json((release / "module-layout.json").read_text())
    for layout in (stored, pydist.layout_of(module)):
        for parameter in module.parameters():
            torch.nn.init.constant_(parameter, torch.nan)
        pydist.load_checkpoint(folder, layout, into=module)
        assert_same(module.state_dict(), saved)


def _resume(rank, folder):
    state, wanted = runs.trainer(1), runs.trainer(2)
    assert pydist.load_state(folder, state) == runs.VALUES
    for name in ("model", "optimizer", "scheduler"):
        torch.testing.assert_close(
            state[name].state_dict(), wanted[name].state_dict(), rtol=0, atol=0
        )
    assert state["torch"].get_state().equal(wanted["torch"].get_state())
    for name in ("numpy", "python"):
        assert state[name].random() == wanted[name].random()


@pytest.mark.parametrize(("name", "size"), [("state", 1), ("state-of-2-ranks", 2)])
def test_a_training_state_opens_whole(release, name, size):
    if not (release / name).exists():
        pytest.skip("this release has no training states")
    ranks.run(size, _resume, release / name, group={} if size > 1 else None)


@pytest.mark.slow
def test_a_published_place_opens_whole_and_goes_on(release, tmp_path):
    if not (release / "published").exists():
        pytest.skip("this release does not publish")
    place = shutil.copytree(release / "published", tmp_path / "place")
    layout = TorchLayout(model=pydist.read_model(place))

    def assert_has(version, model):
        wanted = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
        assert_same(pydist.load_checkpoint(place, layout, revision=version), wanted)

    for version, model in runs.versions():
        assert_has(version, model)
    with pydist.Publisher(place, model, dtype="bfloat16") as publisher:
        model.model.norm.weight.data[0] = -1
        publisher.publish(7)
    assert_has(7, model)

    reports = pickle.loads((release / "reports.pickle").read_bytes())
    assert [report.version for report in reports] == list(runs.VERSIONS)
    assert [report.is_anchor for report in reports] == [True, False, True, False]
