"""Breaks a copy of the project on purpose, one way at a time, and checks that the tests notice.

make mutants
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
PLANS, SYNC = "tests/core/planning", "tests/shell/sync/test_blend.py tests/shell/transports"
COPIES = f"tests/tensors/buffers {PLANS}"


class Mutant(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: str


MUTANTS = {
    "a copy forgets where its share begins": Mutant(
        "rust/copy/table.rs", " + skip * self.units[side]", "", COPIES
    ),
    "a transposing copy drops its last item": Mutant(
        "rust/copy/engine.rs", "for i in 0..count {", "for i in 0..count.max(2) - 1 {", COPIES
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
        "hops.step[hop], views",
        "hops.step[hop].clip(max=0), views",
        PLANS,
    ),
    "a run trusts the addresses of the one before": Mutant(
        "pydist/tensors/weights/roster.py",
        "if addresses == self.addresses:",
        "if addresses:",
        "tests/shell/sync/test_resharder.py",
    ),
    "padding is not written": Mutant(
        "pydist/tensors/running/program.py", "geometry[half:]).zero_()", "geometry[half:])", SYNC
    ),
    "a round is unpacked before it arrives": Mutant(
        "pydist/tensors/running/rounds.py",
        "program.unpack(now - 1, run)",
        "program.unpack(min(now, program.rounds - 1), run)",
        PLANS,
    ),
    "a sender does not wait for its slot": Mutant(
        "pydist/shell/transports/shared_lanes.py", "if round_ < 2:", "if round_ >= 0:", SYNC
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


def build(copy):
    target = ROOT / "target" / "mutants"
    command = ["cargo", "build", "--quiet", "--features", "python", "--target-dir", target]
    env = os.environ | {"PYO3_BUILD_EXTENSION_MODULE": "1", "RUSTFLAGS": "-A warnings"}
    subprocess.run(command, cwd=copy, env=env, check=True)
    shutil.copy(next(target.glob("debug/*.so")), copy / "pydist" / "_native.abi3.so")


def fails(copy, tests):
    command = [sys.executable, "-B", "-m", "pytest", "-xq", "--tb=no", *tests.split()]
    result = subprocess.run(command, cwd=copy, capture_output=True, text=True)
    return [line for line in result.stdout.splitlines() if line.startswith("FAILED")]


def main():
    survivors = 0
    for name, mutant in MUTANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            skipped = shutil.ignore_patterns(".*", "target", "__pycache__")
            copy = shutil.copytree(ROOT, Path(folder, "copy"), symlinks=True, ignore=skipped)
            path = copy / mutant.file
            path.write_text(path.read_text().replace(mutant.right, mutant.wrong))
            if path.suffix == ".rs":
                build(copy)
            failed = fails(copy, mutant.tests)
        survivors += not failed
        print(f"{name}: {failed[0].partition(' - ')[0] if failed else 'NOT NOTICED'}", flush=True)
    return survivors


if __name__ == "__main__":
    sys.exit(main())
