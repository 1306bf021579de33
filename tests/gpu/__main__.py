"""All that there is to run on a machine with a GPU, with one short report.

python -m tests.gpu [PART ...]
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import torch

LOGS = Path(os.environ.get("GPU_LOGS", "target/gpu-logs"))
MOST_SECONDS = 570
PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]


def sanitizer():
    tool = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if not tool:
        return "there is no compute-sanitizer"
    tests = ["tests/gpu/test_kernels.py", "-k", "intervals or cpus_bits or any_layout"]
    return [tool, "--error-exitcode=1", "--report-api-errors=no", *PYTEST, *tests]


def vllm():
    if not find_spec("vllm") or not find_spec("flashinfer"):
        return "vLLM is not installed with its GPU libraries"
    return [*PYTEST, "tests/engines/test_on_a_gpu.py"]


def several():
    if (count := torch.cuda.device_count()) < 2:
        return "there is one GPU"
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [sys.executable, *launcher, f"--nproc-per-node={count}", "-m", "pydist", "doctor"]


PARTS = {
    "tests": (lambda: [*PYTEST, "tests/gpu"], r"^(FAILED|ERROR) |^\d+ (passed|failed)"),
    "sanitizer": (sanitizer, r"^(FAILED|ERROR) |^\d+ (passed|failed)|ERROR SUMMARY"),
    "vllm": (vllm, r"^(FAILED|ERROR) |^\d+ (passed|failed)"),
    "several": (several, r"GB/s|PROBLEM"),
    "benchmark": (lambda: [sys.executable, "-m", "benchmarks", "gpu"], r"goal|Error|^    \S.* ms"),
}
"""Each gives its command, or why it cannot run; and then the lines of its log that are reported."""


def run(name):
    """Returns whether all is well."""
    make, reported = PARTS[name]
    if isinstance(command := make(), str):
        print(f"{name}: not run, since {command}", flush=True)
        return True
    began, log = time.monotonic(), LOGS / f"{name}.log"
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    try:
        verdict = "FAILED" if process.wait(MOST_SECONDS) else "passed"
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        os.killpg(process.pid, signal.SIGKILL)
        verdict = "STOPPED"
    print(f"{name}: {verdict} in {time.monotonic() - began:.0f} s; see {log}")
    for line in filter(re.compile(reported).search, log.read_text().splitlines()):
        print(f"    {line[:160]}", flush=True)
    return verdict == "passed"


def main(names):
    if unknown := set(names) - PARTS.keys():
        return f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}"
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no GPU; `make test` runs on a simulated one"
    LOGS.mkdir(parents=True, exist_ok=True)
    print(
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}"
    )
    return sum(not run(name) for name in names or PARTS)


sys.exit(main(sys.argv[1:]))
