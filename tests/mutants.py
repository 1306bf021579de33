"""Breaks a copy of the project on purpose, one way at a time, and checks that the tests notice.

python -m tests.mutants [PART OF A NAME ...]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
PLANS, SYNC = "tests/core/planning", "tests/reshard/test_blend.py tests/reshard/transports"
COPIES = f"tests/copy/flat {PLANS}"


KERNELS, HOST, NCCL, STARTED = (
    f"-m gpu tests/gpu/test_{name}.py" for name in ("kernels", "one_host", "nccl", "started")
)
COPYING, SHELL = "pydist/tensors/copying/", "pydist/shell/"


class Mutant(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: str


MUTANTS = {
    "a copy forgets where its share begins": Mutant(
        "rust/copy/table.rs", " + skip * self.units[side]", "", COPIES
    ),
    "a copy of single items drops its last item": Mutant(
        "rust/copy/engine.rs", "for i in 0..count {", "for i in 0..count.max(2) - 1 {", COPIES
    ),
    "a tile drops its ragged edge": Mutant(
        "rust/copy/transpose.rs", "shape => items::<N>(from, pitch, to, shape)", "_ => ()", COPIES
    ),
    "a series ignores where its members begin": Mutant(
        "pydist/core/planning/flows.py", "pieces.offset[rows], tensors", "0 * rows, tensors", PLANS
    ),
    "a cast truncates": Mutant(
        "rust/copy/convert.rs",
        "rounded(value.to_bits(), 16)",
        "value.to_bits() >> 16",
        PLANS,
    ),
    "a blend travels rounded": Mutant(
        "pydist/core/planning/transforms.py", "        return src\n", "        return dst\n", SYNC
    ),
    "the planner forgets where a replica's share begins": Mutant(
        "rust/plan/legs.rs", "+= skipped as i64", "+= 0", PLANS
    ),
    "the two ends order their transfers differently": Mutant(
        "pydist/core/planning/flows.py",
        "flow.step, flow.tensor,",
        "flow.step, flow.views.buffer,",
        PLANS,
    ),
    "a relay passes on what has not arrived": Mutant(
        "pydist/core/planning/flows.py",
        "hops.step[hop], hops",
        "hops.step[hop].clip(max=0), hops",
        PLANS,
    ),
    "a run trusts the addresses of the one before": Mutant(
        "pydist/weights/binding/expected.py",
        "if addresses != batch.addresses:",
        "if False:",
        "tests/reshard/test_resharder.py",
    ),
    "a run trusts the storages of the one before": Mutant(
        "pydist/weights/binding/expected.py",
        " or _storage_sizes(tensors) != batch.storage_sizes",
        "",
        "tests/reshard/test_memory.py",
    ),
    "padding is not written": Mutant(
        "pydist/reshard/executor/program.py", "geometry[half:]).zero_()", "geometry[half:])", SYNC
    ),
    "a round is unpacked before it arrives": Mutant(
        "pydist/reshard/executor/rounds.py",
        "program.unpack(now - 1, run)",
        "program.unpack(min(now, program.rounds - 1), run)",
        PLANS,
    ),
    "a sender does not wait for its slot": Mutant(
        "pydist/reshard/transports/shared_lanes.py", "if round_ < 2:", "if round_ >= 0:", SYNC
    ),
    "the proof misses overlaps": Mutant(
        "rust/plan/proof.rs", "if start < next || (start", "if (start", PLANS
    ),
    "the proof misses a gap at the end": Mutant(
        "rust/plan/proof.rs", "*end != **size as u64", "*end > **size as u64", PLANS
    ),
    "the proof is not run": Mutant(
        "pydist/core/planning/planner.py", "        prove(rank,", "        (rank,", PLANS
    ),
}

WAITS_AND_GUARDS = {
    "the ring reads a slot before it has crossed": (
        f"{COPYING}crossing.py",
        "_is_upward:\n                    wait()",
        "_is_upward:\n                    pass",
        KERNELS,
    ),
    "the ring reuses a slot at once": (
        f"{COPYING}crossing.py",
        "second)\n                wait()",
        "second)",
        KERNELS,
    ),
    "the ring ignores the caller's stream": (
        f"{COPYING}crossing.py",
        "torch.cuda.current_stream(self._gpu).synchronize()",
        "pass",
        KERNELS,
    ),
    "a thread enters a stream from device 0": (
        f"{COPYING}cuda_streams.py",
        "torch.cuda.device(stream.device), torch",
        "torch",
        KERNELS,
    ),
    "a stream is made on the current device": (
        f"{COPYING}cuda_streams.py",
        "with torch.cuda.device(device):",
        "if True:",
        NCCL,
    ),
    "a kernel is launched on the current device": (
        f"{COPYING}launchers.py",
        "with torch.cuda.device(tables[0].device):",
        "if True:",
        NCCL,
    ),
    "a table is freed under its launch": (
        f"{COPYING}launchers.py",
        "table.record_stream(stream)",
        "pass",
        KERNELS,
    ),
    "the driver is called in the current context": (
        f"{SHELL}transports/cuda_driver.py",
        "_context(device.index or 0)",
        "_context(0)",
        HOST,
    ),
    "a lane is announced before it is filled": (
        f"{SHELL}transports/cuda_ipc.py",
        "        finish_copies(self.device)\n",
        "",
        HOST,
    ),
    "a proxy posts what has not been packed": (
        f"{SHELL}transports/proxy.py",
        "finish_copies(self.device)\n        self._listed",
        "self._listed",
        NCCL,
    ),
    "NCCL starts on the current device": (
        f"{SHELL}group/communicator.py",
        "with torch.cuda.device(device):",
        "if True:",
        NCCL,
    ),
    "NCCL is posted from the current device": (
        f"{SHELL}group/communicator.py",
        "with on_stream(self.stream):",
        "if True:",
        NCCL,
    ),
    "NCCL sends what has not been packed": (
        f"{SHELL}group/communicator.py",
        "self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))",
        "pass",
        NCCL,
    ),
    "NCCL's launch is not waited for": (
        f"{SHELL}transports/nccl.py",
        "is_launched = self._comes_true(own.is_ready, deadline)",
        "is_launched = True",
        NCCL,
    ),
    "NCCL's kernel is not waited for": (f"{SHELL}transports/nccl.py", " and end.query()", "", NCCL),
    "stamps are read before they are copied": (
        f"{SHELL}transports/nccl.py",
        "if not self._comes_true(copied.query, deadline):",
        "if False:",
        NCCL,
    ),
    "a run begins before its sources are written": (
        f"{SHELL}sync/device_waits.py",
        "    torch.accelerator.synchronize(device)\n",
        "",
        HOST,
    ),
    "a wait for a stream does not wait": (
        f"{SHELL}sync/device_waits.py",
        "while not event.query():",
        "while False:",
        HOST,
    ),
    "a run ends before its copies": (
        f"{SHELL}sync/paths.py",
        "raise\n        wait_for_streams(run.accelerators, channel.timeout)",
        "raise",
        HOST,
    ),
    "a failed run unmaps under its copies": (
        f"{SHELL}sync/paths.py",
        "                wait_for_streams(run.accelerators, channel.timeout)",
        "                pass",
        HOST,
    ),
    "a start ignores the caller's stream": (
        f"{SHELL}sync/started.py",
        "stream.wait_stream(torch.cuda.current_stream(stream.device))",
        "pass",
        STARTED,
    ),
    "a start runs on the default stream": (
        f"{SHELL}sync/started.py",
        "stack.enter_context(on_stream(stream))",
        "pass",
        STARTED,
    ),
    "a start's thread stays on device 0": (
        f"{SHELL}sync/started.py",
        "if current.index:",
        "if False:",
        STARTED,
    ),
    "a start frees memory from its thread": (
        f"{SHELL}sync/started.py",
        "stack.enter_context(putting_off(chores))",
        "pass",
        STARTED,
    ),
    "a worker's thread stays on device 0": (
        "pydist/serving/worker/worker.py",
        "torch.accelerator.set_device_index(self._receiver.device)",
        "pass",
        "-m gpu tests/gpu/test_updates.py",
    ),
}
"""These are tried on the simulated card."""
MUTANTS |= {name: Mutant(*fields) for name, fields in WAITS_AND_GUARDS.items()}


def build(copy):
    target = ROOT / "target" / "mutants"
    command = ["cargo", "build", "--quiet", "--features", "python", "--target-dir", target]
    env = os.environ | {"PYO3_BUILD_EXTENSION_MODULE": "1", "RUSTFLAGS": "-A warnings"}
    subprocess.run(command, cwd=copy, env=env, check=True)
    shutil.copy(next(target.glob("debug/*.so")), copy / "pydist" / "_native.abi3.so")


def fails(copy, tests):
    """The first test that fails, or that ends the process."""
    python = [sys.executable, *["-m", "tests.card"] * tests.startswith("-m gpu")]
    command = [*python, "-B", "-m", "pytest", "-xv", "--tb=no", *tests.split()]
    result = subprocess.run(command, cwd=copy, capture_output=True, text=True)
    begun = [line.split()[0] for line in result.stdout.splitlines() if line.startswith("tests/")]
    return begun[-1] if result.returncode and begun else None


def main():
    survivors = 0
    (ROOT / "target" / "card").mkdir(parents=True, exist_ok=True)
    for name, mutant in MUTANTS.items():
        if not any(words in name for words in sys.argv[1:] or [""]):
            continue
        with tempfile.TemporaryDirectory() as folder:
            skipped = shutil.ignore_patterns(".*", "target", "dist", "__pycache__")
            copy = shutil.copytree(ROOT, Path(folder, "copy"), symlinks=True, ignore=skipped)
            (copy / "target").symlink_to(ROOT / "target")
            path = copy / mutant.file
            path.write_text(path.read_text().replace(mutant.right, mutant.wrong))
            if path.suffix == ".rs":
                build(copy)
            failed = fails(copy, mutant.tests)
        survivors += not failed
        print(f"{name}: {failed or 'NOT NOTICED'}", flush=True)
    return survivors


if __name__ == "__main__":
    sys.exit(main())
