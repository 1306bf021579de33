"""The matrix's calls that need an engine: from FSDP2 on 2 ranks into vLLM's 2 pipeline stages.

    python -m benchmarks.live_matrix [MODEL...]

The trainer is in float32 and the engine in bfloat16. The memcpy is of the trainer's shard.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import torch
import transformers

import pydist
from benchmarks import models
from benchmarks.cells import Row
from benchmarks.engines import poster
from benchmarks.measure import check, in_ms

_FLAGS = "-pp=2 --dtype=bfloat16 --worker-extension-cls=benchmarks.engines.Extension"
_REPEATS = 7


def _time(row: Row, folder: Path, url: str) -> None:
    post = poster(url, row.rank)
    model = models.sharded(models.pretrained(folder))
    weights = [weight.detach().to_local() for weight in model.parameters()]
    wanted = post("collective_rpc", method="total")
    post("collective_rpc", method="overwrite")

    pydist.barrier()
    began = time.perf_counter()
    with pydist.connect_engines(url, model) as engines:
        times = {"connect_engines": time.perf_counter() - began}
        pauses: list[float] = []

        def gather() -> None:
            for weight in model.parameters():
                weight.to(torch.bfloat16).full_tensor()

        def update() -> None:
            pauses.append(engines.update().paused_seconds)

        peers = {"full_tensor alone": gather}
        updated = row.time("update", update, weights, peers, repeats=_REPEATS)
        check(post("collective_rpc", method="total") == wanted, "the engine's weights")
        row.time("engines.verify", engines.verify, weights)

    times |= {"the first pause": pauses[0], "a later one": median(pauses[1:])}
    if row.rank == 0:
        print(f"    {in_ms(times)}", flush=True)
    first_over_later = pauses[0] / times["a later one"]
    row.goal("mixture", "a live update, in memcpys", updated.memcpys, most=6)
    row.goal("mixture", "the first update's pause, over a later one's", first_over_later, most=1.5)
    row.report_goals()


def _trainer(kind: str, folder: str, url: str) -> None:
    transformers.logging.disable_progress_bar()
    with pydist.process_group("gloo") as here, torch.no_grad():
        _time(Row(kind, here.rank), Path(folder), url)


def main(chosen: Sequence[str] = ()) -> None:
    transformers.logging.disable_progress_bar()
    for kind in chosen or models.KINDS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = str(models.folder_of(kind, Path(scratch)))
            script = ["-m", "benchmarks.live_matrix", "trainer", kind, folder]
            command = [sys.executable, "-m", "tests.engines.beside", folder, _FLAGS, *script]
            # The check of the engine's weights needs /collective_rpc.
            subprocess.run(command, check=True, env=os.environ | {"VLLM_SERVER_DEV_MODE": "1"})


if __name__ == "__main__":
    if sys.argv[1:2] == ["trainer"]:
        _trainer(*sys.argv[2:])
    else:
        main(sys.argv[1:])
