"""SLURM's variables and their short forms."""

import re
import zlib
from collections.abc import Mapping

from pydist.core.errors import PydistError
from pydist.core.limits import MAX_RANKS

_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""Step numbers from here up mark a batch script or the shell of an allocation."""
_RANGES = r"\[([0-9]+)(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*\]"


def first_set(env: Mapping[str, str], *names: str) -> str | None:
    return next((name for name in names if name in env), None)


def is_step(env: Mapping[str, str]) -> bool:
    """Whether srun started this process. An allocation alone also sets task counts."""
    name = first_set(env, "SLURM_STEP_ID", "SLURM_STEPID")
    if name is None or "SLURM_PROCID" not in env:
        return False
    if not re.fullmatch(r"-?[0-9]{1,18}", env[name]):
        raise PydistError(f"{name} must be a number, not {env[name]!r}")
    return 0 <= int(env[name]) < _FIRST_SPECIAL_STEP


def variables(env: Mapping[str, str]) -> dict[str, str]:
    """The variable for each field of a setting. The step's own wins over the job's."""
    return {
        "rank": "SLURM_PROCID",
        "world_size": first_set(env, "SLURM_STEP_NUM_TASKS") or "SLURM_NTASKS",
        "local_rank": "SLURM_LOCALID",
        "node_rank": "SLURM_NODEID",
        "num_nodes": first_set(env, "SLURM_STEP_NUM_NODES") or "SLURM_NNODES",
    }


def tasks_per_node(text: str, variable: str) -> list[int]:
    """Expand `4(x2),2` to [4, 4, 2]."""
    counts: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"([1-9][0-9]{0,6})(?:\(x([1-9][0-9]{0,6})\))?", item)
        if not match or len(counts) + int(match[2] or 1) > MAX_RANKS:
            raise PydistError(f"{variable}={text!r} is not a list of task counts such as 4(x2),2")
        counts += [int(match[1])] * int(match[2] or 1)
    if sum(counts) > MAX_RANKS:
        raise PydistError(f"{variable}={text!r} is over the limit of {MAX_RANKS} ranks")
    return counts


def first_host(text: str, variable: str) -> str:
    """`gpu07` for `gpu[07,09-10],login1`."""
    match = re.match(rf"((?:[\w.-]|{_RANGES})+)(?:,|$)", text)
    if not match:
        raise PydistError(f"{variable}={text!r} is not a host list such as gpu[07,09-10]")
    return re.sub(_RANGES, r"\1", match[1])


def port(env: Mapping[str, str]) -> int:
    """A port that all tasks of a step agree on, and that other steps on the node rarely share."""
    step = repr([env.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEPID")])
    return port_for(step)


def port_for(job: str) -> int:
    return 20_000 + zlib.crc32(job.encode()) % 9_000
