"""Starts the processes of a benchmark, with one thread each."""

import os
import socket
from collections.abc import Callable

import torch
from torch.multiprocessing.spawn import spawn

import pydist
from pydist.checkpoint.storage.lookup import locate

MODEL = os.environ.get("MODEL") or "HuggingFaceTB/SmolLM2-360M-Instruct"


def _main(rank: int, size: int, port: int, body: Callable[..., None], *arguments: object) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_PORT=str(port))
    torch.set_num_threads(1)
    with pydist.process_group("gloo"), torch.no_grad():
        body(rank, *arguments)
        pydist.barrier()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def run(size: int, body: Callable[..., None], *arguments: object) -> None:
    """Call `body(rank, *arguments)` in each of `size` new processes, which form a gloo group."""
    spawn(_main, (size, free_port(), body, *arguments), nprocs=size)


def run_on_model(body: Callable[..., None]) -> None:
    """Call `body(rank, folder)` on two ranks, with the folder of `MODEL`."""
    print(f"{MODEL}, 2 ranks", flush=True)
    run(2, body, locate(MODEL))
