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

PLANS = "tests/core/planning"
SYNC = "tests/reshard/test_blend.py tests/reshard/transports"
COPIES = "tests/copy/flat tests/core/planning"

# Tests that are selected with `-m gpu` run on the simulated card.
KERNELS = "-m gpu tests/gpu/test_kernels.py"
HOST = "-m gpu tests/gpu/test_one_host.py"
NCCL = "-m gpu tests/gpu/test_nccl.py"
STARTED = "-m gpu tests/gpu/test_started.py"
UPDATES = "-m gpu tests/gpu/test_updates.py"


class Mutant(NamedTuple):
    """A fault: `wrong` replaces `right`, which occurs once in `file`. One of `tests` must fail."""

    file: str
    right: str
    wrong: str
    tests: str


MUTANTS = {
    "a copy forgets where its share begins": Mutant(
        file="rust/copy/table.rs",
        right=" + skip * self.units[side]",
        wrong="",
        tests=COPIES,
    ),
    "a copy of single items drops its last item": Mutant(
        file="rust/copy/engine.rs",
        right="for i in 0..count {",
        wrong="for i in 0..count.max(2) - 1 {",
        tests=COPIES,
    ),
    "a tile drops its ragged edge": Mutant(
        file="rust/copy/transpose.rs",
        right="shape => items::<N>(from, pitch, to, shape)",
        wrong="_ => ()",
        tests=COPIES,
    ),
    "a series ignores where its members begin": Mutant(
        file="pydist/core/planning/flows.py",
        right="pieces.offset[rows], tensors",
        wrong="0 * rows, tensors",
        tests=PLANS,
    ),
    "a cast truncates": Mutant(
        file="rust/copy/convert.rs",
        right="rounded(value.to_bits(), 16)",
        wrong="value.to_bits() >> 16",
        tests=PLANS,
    ),
    "a blend travels rounded": Mutant(
        file="pydist/core/planning/transforms.py",
        right="        return src\n",
        wrong="        return dst\n",
        tests=SYNC,
    ),
    "the planner forgets where a replica's share begins": Mutant(
        file="rust/plan/legs.rs",
        right="+= skipped as i64",
        wrong="+= 0",
        tests=PLANS,
    ),
    "the two ends order their transfers differently": Mutant(
        file="pydist/core/planning/flows.py",
        right="flow.step, flow.tensor,",
        wrong="flow.step, flow.views.buffer,",
        tests=PLANS,
    ),
    "a relay passes on what has not arrived": Mutant(
        file="pydist/core/planning/flows.py",
        right="step=hops.step[transfers.hop],",
        wrong="step=hops.step[transfers.hop].clip(max=0),",
        tests=PLANS,
    ),
    "a run trusts the addresses of the one before": Mutant(
        file="pydist/weights/binding/specs.py",
        right="if addresses != batch.addresses:",
        wrong="if False:",
        tests="tests/reshard/test_resharder.py",
    ),
    "a run trusts the storages of the one before": Mutant(
        file="pydist/weights/binding/specs.py",
        right=" or _storage_sizes(tensors) != batch.storage_sizes",
        wrong="",
        tests="tests/reshard/test_memory.py",
    ),
    "padding is not written": Mutant(
        file="pydist/reshard/codecs/codec.py",
        right="geometry[ndim:]).zero_()",
        wrong="geometry[ndim:])",
        tests=SYNC,
    ),
    "a round is unpacked before it arrives": Mutant(
        file="pydist/reshard/executor/rounds.py",
        right="program.unpack(now - 1, run)",
        wrong="program.unpack(min(now, program.rounds - 1), run)",
        tests=PLANS,
    ),
    "a sender does not wait for its slot": Mutant(
        file="pydist/reshard/transports/shared_memory.py",
        right="if round_ < 2:",
        wrong="if round_ >= 0:",
        tests=SYNC,
    ),
    "the proof misses overlaps": Mutant(
        file="rust/plan/proof.rs",
        right="if start < next || (start",
        wrong="if (start",
        tests=PLANS,
    ),
    "the proof misses a gap at the end": Mutant(
        file="rust/plan/proof.rs",
        right="covered != size as u64",
        wrong="covered > size as u64",
        tests=PLANS,
    ),
    "the proof is not run": Mutant(
        file="pydist/core/planning/planner.py",
        right="        prove(rank,",
        wrong="        (rank,",
        tests=PLANS,
    ),
    # Waits and device guards.
    "the ring reads a slot before it has crossed": Mutant(
        file="pydist/copy/copier.py",
        right="_is_upward:\n                    wait()",
        wrong="_is_upward:\n                    pass",
        tests=KERNELS,
    ),
    "the ring reuses a slot at once": Mutant(
        file="pydist/copy/copier.py",
        right="scattered)\n                wait()",
        wrong="scattered)",
        tests=KERNELS,
    ),
    "the ring ignores the caller's stream": Mutant(
        file="pydist/copy/copier.py",
        right="torch.cuda.current_stream(self._gpu).synchronize()",
        wrong="pass",
        tests=KERNELS,
    ),
    "a thread enters a stream from device 0": Mutant(
        file="pydist/copy/cuda_streams.py",
        right="torch.cuda.device(stream.device), torch",
        wrong="torch",
        tests=KERNELS,
    ),
    "a stream is made on the current device": Mutant(
        file="pydist/copy/cuda_streams.py",
        right="with torch.cuda.device(device):",
        wrong="if True:",
        tests=NCCL,
    ),
    "a kernel is launched on the current device": Mutant(
        file="pydist/copy/launchers.py",
        right="with torch.cuda.device(tables[0].device):",
        wrong="if True:",
        tests=NCCL,
    ),
    "a table is freed under its launch": Mutant(
        file="pydist/copy/launchers.py",
        right="table.record_stream(stream)",
        wrong="pass",
        tests=KERNELS,
    ),
    "the driver is called in the current context": Mutant(
        file="pydist/reshard/transports/cuda_driver.py",
        right="_context(device.index or 0)",
        wrong="_context(0)",
        tests=HOST,
    ),
    "a buffer is announced before it is filled": Mutant(
        file="pydist/reshard/transports/cuda_ipc.py",
        right="        finish_copies(self.device)\n",
        wrong="",
        tests=HOST,
    ),
    "a proxy posts what has not been packed": Mutant(
        file="pydist/reshard/transports/proxy.py",
        right="finish_copies(self.device)\n        self._rounds_listed",
        wrong="self._rounds_listed",
        tests=NCCL,
    ),
    "NCCL starts on the current device": Mutant(
        file="pydist/shell/communicator.py",
        right="with torch.cuda.device(device):",
        wrong="if True:",
        tests=NCCL,
    ),
    "NCCL is posted from the current device": Mutant(
        file="pydist/shell/communicator.py",
        right="with on_stream(self.stream):",
        wrong="if True:",
        tests=NCCL,
    ),
    "NCCL sends what has not been packed": Mutant(
        file="pydist/shell/communicator.py",
        right="self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))",
        wrong="pass",
        tests=NCCL,
    ),
    "NCCL's launch is not waited for": Mutant(
        file="pydist/reshard/transports/nccl.py",
        right="is_launched = self._comes_true(communicator.is_ready, deadline)",
        wrong="is_launched = True",
        tests=NCCL,
    ),
    "NCCL's kernel is not waited for": Mutant(
        file="pydist/reshard/transports/nccl.py",
        right=" and end.query()",
        wrong="",
        tests=NCCL,
    ),
    "stamps are read before they are copied": Mutant(
        file="pydist/reshard/transports/nccl.py",
        right="if not self._comes_true(copied.query, deadline):",
        wrong="if False:",
        tests=NCCL,
    ),
    "a run begins before its sources are written": Mutant(
        file="pydist/shell/device_waits.py",
        right="    torch.accelerator.synchronize(device)\n",
        wrong="",
        tests=HOST,
    ),
    "a wait for a stream does not wait": Mutant(
        file="pydist/shell/device_waits.py",
        right="if not wait_until(event.query, deadline, pause_seconds=_PAUSE_SECONDS):",
        wrong="if False:",
        tests=HOST,
    ),
    "a run ends before its copies": Mutant(
        file="pydist/reshard/connections.py",
        right="raise\n        wait_for_streams(run.accelerators, call.timeout)",
        wrong="raise",
        tests=HOST,
    ),
    "a failed run unmaps under its copies": Mutant(
        file="pydist/reshard/connections.py",
        right="                wait_for_streams(run.accelerators, call.timeout)",
        wrong="                pass",
        tests=HOST,
    ),
    "a start ignores the caller's stream": Mutant(
        file="pydist/reshard/started.py",
        right="stream.wait_stream(torch.cuda.current_stream(stream.device))",
        wrong="pass",
        tests=STARTED,
    ),
    "a start runs on the default stream": Mutant(
        file="pydist/reshard/started.py",
        right="stack.enter_context(on_stream(stream))",
        wrong="pass",
        tests=STARTED,
    ),
    "a start's thread stays on device 0": Mutant(
        file="pydist/reshard/started.py",
        right="if current.index:",
        wrong="if False:",
        tests=STARTED,
    ),
    "a start frees memory from its thread": Mutant(
        file="pydist/reshard/started.py",
        right="stack.enter_context(deferring(chores))",
        wrong="pass",
        tests=STARTED,
    ),
    "a worker's thread stays on device 0": Mutant(
        file="pydist/serving/worker/worker.py",
        right="torch.accelerator.set_device_index(self._receiver.device)",
        wrong="pass",
        tests=UPDATES,
    ),
    "a started update shares a queue with the trainer's kernels": Mutant(
        file="pydist/serving/trainer/engines.py",
        right=" or would_share_queue:",
        wrong=":",
        tests=UPDATES,
    ),
}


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
