import contextlib
import io
import json
import re
import subprocess
import sys

import pytest

from pydist import cli
from pydist.cli.layout_string import layout_from_string
from pydist.integrations import compat
from pydist.integrations.torch.compat import TORCH
from tests import ranks
from tests.models import config, spec, transformers_model, weights, write_folder

LAYOUTS = ["--src", "megatron:tp=2,pp=2", "--dst", "vllm:tp=4,dp=2"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config()))
    return str(tmp_path)


def test_plan_needs_only_the_config_and_no_torch(folder):
    script = "import sys; from pydist.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    output = subprocess.check_output(
        [sys.executable, "-c", script, "plan", folder, *LAYOUTS], text=True
    )
    for label in (
        "source memory",
        "destination memory",
        "kept in place",
        "moved",
        "busiest link",
        "gather and broadcast",
    ):
        assert f"\n{label} " in output


def test_plan_predicts_from_the_link_speed(folder, capsys):
    command = ["plan", str(folder), "--src=torch", "--dst=torch:dp=4", "--disjoint"]
    options = ["--ranks-per-node=1", f"--link-gbps={32 * spec().numel / 1e9}"]
    assert cli.main([*command, *options, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["predicted_seconds"] == pytest.approx(1, rel=0.05)
    assert [node["received_bytes"] for node in plan["nodes"]] == [0] + [4 * spec().numel] * 4
    assert cli.main([*command, *options]) == 0
    assert "\nout of a node " in capsys.readouterr().out
    assert cli.main([*command, options[1]]) != 0
    assert "--ranks-per-node" in capsys.readouterr().err


def test_plan_predicts_a_delta(folder, capsys):
    command = ["plan", folder, "--src=torch", "--dst=torch:dtype=bf16", "--disjoint"]
    command += ["--ranks-per-node=1", "--link-gbps=0.4"]
    for share in ("0.01", " 1% "):
        assert cli.main([*command, f"--changed={share}", "--json"]) == 0
        plan = json.loads(capsys.readouterr().out)
        # A change takes about one byte of a weight's two.
        for name, value in plan["delta"].items():
            assert value == pytest.approx(plan[name] / 200, rel=0.05)
    assert cli.main([*command, "--changed=100%"]) == 0
    assert "\nwith delta " in capsys.readouterr().out
    assert cli.main([*command, "--changed=1%", "--dst=torch"]) == 2
    assert "add dtype=bfloat16" in capsys.readouterr().err
    for share in ("1", "nan", "-1%", "some"):
        with pytest.raises(SystemExit):
            cli.main([*command, f"--changed={share}"])
        assert "must be a share such as 0.01 or 1%" in capsys.readouterr().err


def test_plan_as_json_and_as_a_picture(folder, tmp_path, capsys):
    options = ["--disjoint", "--ranks-per-node=4", "--json", "--plot", str(tmp_path / "plan.png")]
    assert (
        cli.main(["plan", f"{folder}/config.json", "--src=torch", "--dst=torch:dp=5", *options])
        == 0
    )
    plan, size = json.loads(capsys.readouterr().out), 4 * spec().numel
    assert (plan["kept_bytes"], plan["moved_bytes"], plan["cross_node_bytes"]) == (
        0,
        5 * size,
        size,
    )
    assert plan["busiest_link"] == {"src": 0, "dst": 1, "nbytes": size}
    assert [rank["dst_bytes"] for rank in plan["ranks"]] == [0] + [size] * 5
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dst", "vllm:tp=3"], "use tp=1, 2, 4, 8"),
        (["--src", "megatron:tp=x"], "tp: "),
        (["--plot", "/nowhere/x.png"], "nowhere"),
    ],
)
def test_bad_arguments_get_one_line(folder, capsys, arguments, message):
    assert cli.main(["plan", folder, *LAYOUTS, *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_doctor(monkeypatch, capsys):
    monkeypatch.setattr(compat, "libraries", lambda: [TORCH])  # The others are slow to import.
    assert cli.main(["doctor"]) == 0
    labels = [line[:15].strip() for line in capsys.readouterr().out.splitlines()]
    assert {"launcher", "devices", "native module", "compiler"} <= set(labels)
    monkeypatch.setenv("RANK", "first")
    assert cli.main(["doctor"]) == 1
    assert "PROBLEM: RANK must be a number" in capsys.readouterr().out


def test_doctor_shows_each_installed_library(monkeypatch, capsys):
    def report_on(*libraries):
        monkeypatch.setattr(compat, "libraries", lambda: libraries)
        status = cli.main(["doctor"])
        _, _, report = capsys.readouterr().out.partition("\nlibraries")
        return status, [line.strip() for line in report.splitlines()]

    absent = compat.Library("no-such-library", tested=("1", "2"))
    untested = compat.Library("pytest", tested=("1", "2"), for_speed=["pytest:_quick"])
    status, (torch_line, untested_line) = report_on(TORCH, absent, untested)
    assert status == 0
    assert re.fullmatch(r"torch \S+ \(tested with [0-9.]+ to [0-9.]+\)", torch_line)
    assert untested_line == (
        f"pytest {pytest.__version__} (untested; the tests cover 1 to 2); "
        "is slower without pytest._quick"
    )

    changed = compat.Library("pytest", tested=("1", "99"), names=["pytest:raises", "pytest:_gone"])
    status, (_, changed_line) = report_on(TORCH, changed)
    assert status == 1
    assert changed_line == (
        f"PROBLEM: pytest {pytest.__version__} (tested with 1 to 99); lacks pytest._gone"
    )


@pytest.mark.parametrize("family", ["olmoe", "gemma2"])
def test_plan_takes_any_config_for_torch_layouts(tmp_path, capsys, family):
    values = config(
        family, hidden_size=16, num_key_value_heads=8, pad_token_id=0, eos_token_id=1, num_experts=4
    )
    (tmp_path / "config.json").write_text(json.dumps(values))
    layouts = ["--src=torch:dp=3,fsdp", "--dst=torch:tp=2,pp=2"]
    assert cli.main(["plan", str(tmp_path), *layouts, "--json"]) == 0
    ranks = json.loads(capsys.readouterr().out)["ranks"]
    size = 4 * transformers_model(values).num_parameters()
    assert sum(rank["src_bytes"] for rank in ranks) == size
    assert size / 5 < max(rank["dst_bytes"] for rank in ranks) < size / 2
    assert cli.main(["plan", str(tmp_path), *LAYOUTS]) == 2
    assert f"unknown architecture '{family}'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "has no model_type"),
        ({"model_type": "unheard-of"}, "does not know 'unheard-of' either"),
        ({"model_type": "olmoe", "num_hidden_layers": 10**9}, "over the limit"),
    ],
)
def test_plan_on_a_config_that_nobody_can_read(tmp_path, capsys, values, message):
    (tmp_path / "config.json").write_text(json.dumps(values))
    assert cli.main(["plan", str(tmp_path), "--src=torch", "--dst=torch"]) == 2
    assert message in capsys.readouterr().err


def test_plan_on_a_weights_file(tmp_path, capsys):
    write_folder(tmp_path, config(), weights(spec()))
    assert cli.main(["plan", str(tmp_path / "model.safetensors"), *LAYOUTS]) == 0
    assert f"{spec().numel:,} parameters" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("VLLM: TP=4", "vllm:tp=4"),
        ("torch:dp=4 fsdp", "torch:dp=4,fsdp"),
        ("fsdp:dp=4", "torch:dp=4,fsdp"),
        ("torch dp = 4; fsdp", "torch:dp=4,fsdp"),
        ("vllm:tp=2,ep", "vllm:tp=2,expert_parallel"),
        ("vllm:tp=2,expert-parallel", "vllm:tp=2,expert_parallel"),
        ("vllm:--tensor-parallel-size=2", "vllm:tp=2"),
        ("vllm:dtype=bf16", "vllm:dtype=bfloat16"),
        ("torch:fsdp=4", "torch:dp=4,fsdp"),
        ("vllm:tp=4,ep=4", "vllm:tp=4,expert_parallel"),
    ],
)
def test_layouts_as_users_type_them(typed, clean):
    model = spec("qwen3_moe")
    assert layout_from_string(typed, model) == layout_from_string(clean, model)


@pytest.mark.parametrize(
    ("typed", "advice"), [("vllm:ep=2", "write ep with no size"), ("megatron:ep", "as in ep=2")]
)
def test_a_spelling_that_is_ambiguous_gets_the_right_one(typed, advice):
    with pytest.raises(ValueError, match=advice):
        layout_from_string(typed, spec("qwen3_moe"))


def doctor_in_a_job(rank):
    compat.libraries = lambda: [TORCH]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(["doctor"]) == 0
    return output.getvalue()


def test_doctor_in_a_job_tries_the_routes():
    first, second = ranks.run(2, doctor_in_a_job, group=None)
    routes = re.findall(r"next rank by (.*): 2 ranks, [0-9.]+ GB/s", first)
    assert (routes, second) == (["direct pull", "shared memory", "gloo"], "")
