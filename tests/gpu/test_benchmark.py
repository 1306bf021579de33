"""A card is rare, so the benchmark must not fail on its first."""

import subprocess
import sys

import pytest

from tests.gpu.cards import simulated

pytestmark = pytest.mark.gpu
SCRIPT = """
import torch
from benchmarks import gpu, gpu_intervals

sizes = dict(hidden_size=128, intermediate_size=256, vocab_size=999, num_hidden_layers=2)
torch.cuda.set_device(device := torch.device("cuda", 0))
gpu.compare(device, gpu._LLAMA | sizes, experts=4)
gpu_intervals.compare(device, 1 << 21)
"""


@simulated
def test_it_runs_at_a_small_size():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert printed.count("goal") == 8 + 4 + 18
