"""Starts and ends the default process group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from pydist._warnings import warn
from pydist.core.errors import PydistError, RankError
from pydist.core.job.devices import backend_for
from pydist.core.job.setting import DistSetting, job_name
from pydist.shell.devices import device_identity, set_device
from pydist.shell.identity import get_dist_setting
from pydist.shell.meeting import Meeting, MeetingTerms, meet
from pydist.shell.session import first_line
from pydist.shell.stores import address_of, is_ip_address, is_loopback, serve_store
from pydist.shell.timeouts import TIMEOUT, Timeout, as_timedelta


def _serve_on_master_address(setting: DistSetting, timeout: timedelta) -> dist.Store | None:
    """Rank 0's store, on the master's address alone. torch's rendezvous then shares this server.

    None leaves the store to torchrun's agent, or to torch, which listens on every interface.
    """
    host = setting.master_addr
    if setting.rank != 0 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None
    # Another name may stand for one address here, and for another on the other hosts.
    if host is None or not (host == "localhost" or is_ip_address(host)):
        return None
    try:
        address = address_of(host)
        if is_loopback(address) and setting.num_nodes > 1:
            return None
        return serve_store(address, setting.master_port, timeout, multi_tenant=True)
    except OSError:
        # The address is a router's, or the port is taken, as by a store that torch will share.
        return None


def _rendezvous(
    setting: DistSetting, timeout: timedelta, job: str | None, gpu: str | None
) -> Meeting:
    """Collective. Reach the master's store, and meet the job's other ranks there."""
    if not setting.is_distributed:
        return Meeting(dist.HashStore(), address=None, shares_a_gpu=False)
    if setting.master_addr is None:
        raise PydistError(
            f"the job has {setting.num_nodes} nodes; set MASTER_ADDR to rank 0's host"
        )
    rank = setting.rank
    terms = MeetingTerms(setting.world_size, job)
    try:
        server = _serve_on_master_address(setting, timeout)
        store, _, _ = next(dist.rendezvous("env://", rank, setting.world_size, timeout=timeout))
        del server  # The store keeps it now.
        # torchrun's store outlives its workers, whichever of them had joined when they ended.
        return meet(store, rank, terms, timeout, gpu=gpu, size_may_change=True)
    except RuntimeError as error:
        raise RankError(
            f"rank {rank} could not meet all {setting.world_size} ranks at "
            f"{setting.master_addr}:{setting.master_port}: {first_line(error)}",
            ranks=error.ranks if isinstance(error, RankError) else (),
        ) from error


def _switches(tf32: bool, cudnn_benchmark: bool) -> list[tuple[object, str]]:
    """torch's global switches that these options turn on, each as an object and its attribute."""
    switches: list[tuple[object, str]] = []
    if tf32:
        switches.append((torch.backends.cuda.matmul, "allow_tf32"))
        switches.append((torch.backends.cudnn, "allow_tf32"))
    if cudnn_benchmark:
        switches.append((torch.backends.cudnn, "benchmark"))
    return switches


def init_process_group(
    backend: str | None = None,
    timeout: Timeout = TIMEOUT,
    *,
    tf32: bool = False,
    cudnn_benchmark: bool = False,
) -> DistSetting:
    """Select this rank's device and start the default group, unless one is up already.

    One process needs no launcher and no port. Launcher variables that are missing are exported,
    for other libraries to find.

    Args:
        backend: By default the one that suits the device.
        timeout: The group's, in seconds or as a timedelta.
        tf32, cudnn_benchmark: Turn on torch's switches of those names.

    Raises:
        PydistError: The launcher's variables are bad, or name no master for several nodes.
        RankError: Not all ranks came in time.

    Example:
        >>> here = pydist.init_process_group()  # doctest: +SKIP
    """
    setting = get_dist_setting()
    limit = as_timedelta(timeout)
    for owner, name in _switches(tf32, cudnn_benchmark):
        setattr(owner, name, True)
    if dist.is_initialized():
        return setting

    device = set_device(setting.local_rank)
    job = job_name(os.environ)
    gpu = None if device.type == "cpu" else device_identity(device)
    for name, value in setting.to_env().items():
        if not os.environ.get(name):
            os.environ[name] = value
    meeting = _rendezvous(setting, limit, job, gpu)

    if backend is None and meeting.shares_a_gpu:
        warn("two ranks share a GPU, which NCCL refuses; using gloo")
    if not backend:
        backend = "gloo" if meeting.shares_a_gpu else backend_for(device.type)
    dist.init_process_group(
        backend,
        store=meeting.store,
        rank=setting.rank,
        world_size=setting.world_size,
        timeout=limit,
        # NCCL may start at once, and would then take the GPU of the rank's number.
        device_id=device if "nccl" in backend and device.type == "cuda" else None,
    )
    return setting


@contextmanager
def process_group(
    backend: str | None = None,
    timeout: Timeout = TIMEOUT,
    *,
    tf32: bool = False,
    cudnn_benchmark: bool = False,
) -> Iterator[DistSetting]:
    """`init_process_group` as a context that undoes what it set up, and only that.

    Args:
        backend, timeout, tf32, cudnn_benchmark: As for that function.

    Raises:
        PydistError, RankError: Where that function would.

    Example:
        >>> with pydist.process_group("gloo") as here:
        ...     here.rank, here.world_size
        (0, 1)
    """
    was_up = dist.is_initialized()
    unset_variables = []
    if not was_up:
        unset_variables = [name for name in DistSetting().to_env() if not os.environ.get(name)]
    switches = _switches(tf32, cudnn_benchmark)
    old_switches = [(owner, name, getattr(owner, name)) for owner, name in switches]
    try:
        yield init_process_group(backend, timeout, tf32=tf32, cudnn_benchmark=cudnn_benchmark)
    finally:
        if not was_up and dist.is_initialized():
            dist.destroy_process_group()
        for name in unset_variables:
            os.environ.pop(name, None)
        for owner, name, value in old_switches:
            setattr(owner, name, value)
