"""The README and the examples, started as a user would start them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pydist
from pydist import cli
from pydist.cli import demo
from tests import ranks
from tests.models import config, transformers_model

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


def launch(processes, *command):
    torchrun = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={processes}",
        "--master-addr=127.0.0.1",
        f"--master-port={ranks.free_port()}",
    ]
    result = subprocess.run(
        [sys.executable, *torchrun * (processes > 1), *command],
        capture_output=True,
        text=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    transformers_model(
        config(hidden_size=24, vocab_size=192, tie_word_embeddings=True, **heads)
    ).save_pretrained(folder)
    return folder


def run_code(rank, code):
    printed = []
    exec(code, {"print": printed.append})
    return printed


def test_the_readme(hub):
    (code,) = blocks("README.md")
    hub(demo.DEFAULT_MODEL)
    assert len(code.splitlines()) <= 10
    assert all(received > 10_000_000 for (received,) in ranks.run(3, run_code, code, group=None))


def test_the_recipes_that_need_no_engine():
    family, zero = (
        next(code for code in blocks("docs/recipes.md") if word in code)
        for word in ("Family(", "from_pieces")
    )
    names = {"pydist": pydist, "config": config("gemma2")}
    exec(family + zero, names)
    plan = pydist.plan_reshard(names["zero"], pydist.VllmLayout(model=names["model"], tp=2))
    assert plan.summary().moved_bytes > 0
    assert pydist.plan_reshard(names["zero"], names["zero"]).for_rank(3).received_bytes == 0


def test_train_ddp_evaluates_alike_at_both_sizes(tmp_path):
    script, weights = ROOT / "examples" / "train_ddp.py", tmp_path / "weights.pt"
    trained = launch(3, script, "--save", weights, "--checkpoints", tmp_path / "run")
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["step-10", "step-9"]
    again = launch(1, script, "--load", weights, "--epochs", "0")
    assert launch(1, script, "--checkpoints", tmp_path / "run") == again
    trained, again = ([float(word) for word in text.split()[1::2]] for text in (trained, again))
    assert again == pytest.approx(trained, abs=2e-6)
    assert trained[1] > 0.9


def test_rl_weight_sync(small_model):
    output = launch(
        5, ROOT / "examples" / "rl_weight_sync.py", "--model", small_model, "--lr", "0.5"
    )
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+),.*logits match", output)]
    assert losses[0] > losses[1] > losses[2]
    assert "gives the same logits" in output


def test_the_demo_says_when_it_is_offline(monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert cli.main(["demo"]) == 0
    assert re.search(
        r"(?s)generated model.*tp=3.*moved.*time.*staging.*match", capfd.readouterr().out
    )
