"""Starts the processes of a benchmark, with one thread each."""

import os
import socket
from collections.abc import Callable

import torch
from torch.multiprocessing.spawn import spawn

import pydist
from pydist.shell.checkpoints.hub import locate

MODEL = os.environ.get("MODEL") or "HuggingFaceTB/SmolLM2-360M-Instruct"


def _main(rank: int, size: int, port: int, body: Callable[..., None], *arguments: object) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_PORT=str(port))
    torch.set_num_threads(1)
    with pydist.process_group("gloo"), torch.no_grad():
        body(rank, *arguments)
        pydist.barrier()


def run(size: int, body: Callable[..., None], *arguments: object) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    spawn(_main, (size, port, body, *arguments), nprocs=size)


def run_on_model(body: Callable[..., None]) -> None:
    print(f"{MODEL}, 2 ranks", flush=True)
    run(2, body, locate(MODEL))
