"""A training state in a bucket, beside DCP's through fsspec and through its S3 connector.

The store is SeaweedFS on loopback, so the figures show what each client costs, and not a network.
DCP runs with 1 and with 4 threads, and its fastest way counts.
"""

import importlib
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import urlsplit

import obstore
import torch
import torch.distributed.checkpoint as dcp
import transformers
from obstore.store import S3Store
from torch.distributed.checkpoint.fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.state_dict import set_state_dict

import pydist
from benchmarks import ranks
from benchmarks.measure import check, in_ms, medians, report, reset_peak, status_bytes
from benchmarks.models import trainer_of
from benchmarks.state import checksums, for_dcp

_CONFIG = {
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "num_hidden_layers": int(os.environ.get("LAYERS") or 6),
    "vocab_size": 8192,
    "tie_word_embeddings": True,
}
"""The layers of SmolLM2-360M, and so few of them that a dozen saves fit a small disk."""
_REPEATS = 2
_BUCKET = "s3://bucket"
_PLAIN = "a plain upload"
_PART_BYTES = 8 << 20


def _seaweed() -> Any:
    return importlib.import_module("tests.checkpoint.publishing.seaweed")


def _trainer() -> tuple[dict[str, Any], list[torch.Tensor]]:
    torch.manual_seed(0)
    config: Any = transformers.LlamaConfig.from_dict(_CONFIG)
    kind: Any = transformers.LlamaForCausalLM
    return trainer_of(kind(config))


def _fsspec_options() -> dict[str, Any]:
    return {
        "key": os.environ["AWS_ACCESS_KEY_ID"],
        "secret": os.environ["AWS_SECRET_ACCESS_KEY"],
        "endpoint_url": os.environ["AWS_ENDPOINT_URL"],
        "client_kwargs": {"region_name": os.environ["AWS_REGION"]},
    }


def _connector(kind: str, url: str, **options: object) -> Any:
    """The S3 connector's reader or writer. Only its client takes an endpoint."""
    connector = importlib.import_module("s3torchconnector")
    clients = importlib.import_module("s3torchconnector._s3client")
    region = os.environ["AWS_REGION"]
    storage = getattr(importlib.import_module("s3torchconnector.dcp"), kind)(region, url, **options)
    storage.fs._client = clients.S3Client(
        region,
        endpoint=os.environ["AWS_ENDPOINT_URL"],
        s3client_config=connector.S3ClientConfig(force_path_style=True),
    )
    return storage


def _upload_plainly(key: str, nbytes: int) -> None:
    """As fast as the store goes: one buffer, again and again, with no checksum."""
    store = S3Store("bucket", unsigned_payload=True, client_options={"allow_http": True})
    part = os.urandom(_PART_BYTES)
    with obstore.open_writer(store, key, buffer_size=_PART_BYTES, max_concurrency=4) as file:
        for _ in range(round(nbytes / _PART_BYTES)):
            file.write(part)


def _with_fastest(times: dict[str, float]) -> float:
    """How many times as fast as the fastest of DCP's ours is."""
    return (
        min(seconds for name, seconds in times.items() if name not in ("ours", _PLAIN))
        / times["ours"]
    )


def _note_busy(call: Callable[[], object], seconds: list[float]) -> None:
    """Make a call, and note how long this process's threads ran for it."""
    began = time.process_time()
    call()
    seconds.append(time.process_time() - began)


def _saving(rank: int) -> None:
    """Time the saves. The first of ours and the first of DCP's stay for the loads."""
    state, tensors = _trainer()
    own_bytes = sum(tensor.nbytes for tensor in tensors)
    our_numbers = count()
    their_numbers = count()
    peaks = []

    def ours() -> None:
        before = reset_peak()
        pydist.save_state(f"{_BUCKET}/ours-{next(our_numbers)}", state)
        peaks.append(status_bytes("VmHWM") - before)

    def theirs(writer: Callable[..., Any], threads: int) -> None:
        url = f"{_BUCKET}/dcp-{next(their_numbers)}"
        dcp.save(for_dcp(state), storage_writer=writer(url, thread_count=threads))

    writers: dict[str, Callable[..., Any]] = {
        "fsspec": partial(FsspecWriter, sync_files=False, **_fsspec_options()),
        "connector": partial(_connector, "S3StorageWriter"),
    }
    contenders: dict[str, Callable[[], object]] = {
        "ours": ours,
        _PLAIN: partial(_upload_plainly, f"plain-{rank}", own_bytes),
    }
    for name, writer in writers.items():
        for threads in (1, 4):
            contenders[f"{name} x{threads}"] = partial(theirs, writer, threads)
    busy: dict[str, list[float]] = {name: [] for name in contenders}
    noting = {name: partial(_note_busy, contenders[name], busy[name]) for name in contenders}
    times = medians(noting, _REPEATS, pydist.barrier)
    if rank == 0:
        busy_seconds = {name: median(seconds[1:]) for name, seconds in busy.items()}
        report("a save to a bucket: times DCP's fastest", _with_fastest(times), least=2)
        report("the same, over a plain upload", times["ours"] / times[_PLAIN])
        report("DCP's least time on a rank's cores, times ours", _with_fastest(busy_seconds))
        print(f"    on a rank's cores: {in_ms(busy_seconds)}")
        memory = f"{max(peaks) >> 20} MiB more on a rank"
        print(f"    {in_ms(times)}; {2 * own_bytes / 1e9:.2f} GB; {memory}", flush=True)


def _bytes_fetched(load: Callable[[], object]) -> int:
    """The bytes of all replies to a load, as a proxy in front of the store counts them."""
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    with _seaweed().proxy(urlsplit(endpoint).port) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{proxy.server_port}"
        load()
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        return sum(proxy.reply_sizes)


def _loading(rank: int) -> None:
    """Time loads of what `_saving` has left, on another number of ranks."""
    warnings.filterwarnings("ignore", "The given buffer is not writable")  # It is DCP's.
    state, tensors = _trainer()
    wanted = checksums(tensors)
    own_bytes = sum(tensor.nbytes for tensor in tensors)
    peaks = []

    def ours() -> None:
        before = reset_peak()
        pydist.load_state(f"{_BUCKET}/ours-0", state)
        peaks.append(status_bytes("VmHWM") - before)

    def theirs(reader: Callable[[str], Any]) -> None:
        loaded = for_dcp(state)
        dcp.load(loaded, storage_reader=reader(f"{_BUCKET}/dcp-0"))
        set_state_dict(
            state["model"],
            state["optimizer"],
            model_state_dict=loaded["model"],
            optim_state_dict=loaded["optimizer"],
        )

    contenders: dict[str, Callable[[], object]] = {
        "ours": ours,
        "fsspec": partial(theirs, partial(FsspecReader, **_fsspec_options())),
        "connector": partial(theirs, partial(_connector, "S3StorageReader")),
    }
    for label, contender in contenders.items():
        for tensor in tensors:
            tensor.zero_()
        contender()
        check(checksums(tensors) == wanted, label)
    times = medians(contenders, _REPEATS, pydist.barrier)
    memory = f"{max(peaks) >> 20} MiB more on a rank"
    share = torch.tensor(_bytes_fetched(ours) / own_bytes)
    torch.distributed.all_reduce(share, torch.distributed.ReduceOp.MAX)
    if rank == 0:
        report("a load at another size: times DCP's fastest", _with_fastest(times), least=2)
        print(f"    {in_ms(times)}; {memory}", flush=True)
        report("bytes that it reads, over its rank's", share.item(), most=1.1)


def main() -> None:
    seaweed = _seaweed()
    peers = importlib.import_module("tests.stacks").site("s3")
    with tempfile.TemporaryDirectory() as folder, seaweed.serving(Path(folder)) as port:
        os.environ.update(seaweed.environment(port), AWS_EC2_METADATA_DISABLED="true")
        sys.path[:0] = peers  # The ranks inherit it.
        try:
            ranks.run(2, _saving)
            ranks.run(3, _loading)
        finally:
            del sys.path[: len(peers)]
