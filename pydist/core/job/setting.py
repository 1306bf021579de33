"""Where a process stands in its job, read from a launcher's variables."""

import re
import zlib
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from pydist.core.errors import PydistError
from pydist.core.geometry.partition import ceil_div
from pydist.core.limits import MAX_RANKS
from pydist.core.values import Degree, Frozen, Rank, Whole, as_int

_TORCHRUN = {
    "rank": "RANK",
    "world_size": "WORLD_SIZE",
    "local_rank": "LOCAL_RANK",
    "local_world_size": "LOCAL_WORLD_SIZE",
    "node_rank": "GROUP_RANK",
    "num_nodes": "GROUP_WORLD_SIZE",
}
_OPEN_MPI = {
    "rank": "OMPI_COMM_WORLD_RANK",
    "world_size": "OMPI_COMM_WORLD_SIZE",
    "local_rank": "OMPI_COMM_WORLD_LOCAL_RANK",
    "local_world_size": "OMPI_COMM_WORLD_LOCAL_SIZE",
}
_MPICH = {
    "rank": "PMI_RANK",
    "world_size": "PMI_SIZE",
    "local_rank": "MPI_LOCALRANKID",
    "local_world_size": "MPI_LOCALNRANKS",
}
_LOCAL_FIELDS = {"local_rank", "local_world_size", "node_rank", "num_nodes"}
_INDEX_AND_SIZE = (
    ("rank", "world_size"),
    ("local_rank", "local_world_size"),
    ("node_rank", "num_nodes"),
    ("local_rank", "world_size"),
    ("node_rank", "world_size"),
)
_LOOPBACK = "127.0.0.1"
_DEFAULT_PORT = 29500


def _check_consistent(values: Mapping[str, Any], names: Mapping[str, str]) -> None:
    """Check the values that are present. `names` says what the user knows each one as."""

    def show(key: str) -> str:
        return f"{names.get(key, key)}={values[key]}"

    for index, size in _INDEX_AND_SIZE:
        if index in values and size in values and values[index] >= values[size]:
            raise PydistError(f"{show(index)} must be less than {show(size)}")
    for size in ("local_world_size", "num_nodes"):
        if values.get(size, 1) > values["world_size"]:
            raise PydistError(f"{show(size)} cannot exceed {show('world_size')}")


class DistSetting(Frozen):
    """One process's place in a job. The defaults describe a process that runs alone.

    Local ranks and nodes that are left out are worked out, with nodes equal and as large as can be.
    """

    rank: Rank = 0
    local_rank: Rank = 0
    world_size: Degree = 1
    local_world_size: Degree = 1
    node_rank: Rank = 0
    num_nodes: Degree = 1
    master_addr: str | None = _LOOPBACK
    """None where a job has several nodes and its launcher names no master."""
    master_port: Annotated[Whole, Field(ge=0, le=65535)] = _DEFAULT_PORT

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, given: Any) -> Any:
        if (
            not isinstance(given, dict)
            or "world_size" not in given
            or given.keys() >= _LOCAL_FIELDS
        ):
            return given
        known = {"rank": 0} | {k: as_int(given[k], k) for k in given.keys() & set(_TORCHRUN)}
        if not all(int(not k.endswith("rank")) <= n <= MAX_RANKS for k, n in known.items()):
            return given  # The fields' own checks name the fault.
        return given | _completed(known, {})

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_consistent(self._arguments(), {})
        return self

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    @property
    def is_master(self) -> bool:
        return self.rank == 0

    @property
    def is_local_master(self) -> bool:
        return self.local_rank == 0

    @classmethod
    def from_env(cls, env: Mapping[str, str]) -> Self:
        """Read torchrun's variables, else Open MPI's, MPICH's or a SLURM step's, else run alone.

        Args:
            env: Such as `os.environ`.

        Raises:
            PydistError: A variable is malformed or contradicts another. The message names it.

        Example:
            >>> env = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1"}
            >>> pydist.DistSetting.from_env(env).num_nodes
            2
        """
        env = {name: value.strip() for name, value in env.items() if value.strip()}
        values, host, port = _read_launcher(env)
        if "MASTER_PORT" in env:
            port = _number(env, "MASTER_PORT", 0, 65535)
        default = host or (_LOOPBACK if values["num_nodes"] == 1 else None)
        return cls(**values, master_addr=env.get("MASTER_ADDR", default), master_port=port)

    def to_env(self) -> dict[str, str]:
        """torchrun's variables for this setting.

        Example:
            >>> pydist.DistSetting(rank=1, world_size=2).to_env()["RANK"]
            '1'
        """
        names = {**_TORCHRUN, "master_addr": "MASTER_ADDR", "master_port": "MASTER_PORT"}
        return {names[key]: str(v) for key, v in self._arguments().items() if v is not None}


def _number(env: Mapping[str, str], name: str, least: int, most: int) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", env[name]) or not least <= int(env[name]) <= most:
        raise PydistError(f"{name} must be a number from {least} to {most}, not {env[name]!r}")
    return int(env[name])


def _numbers(env: Mapping[str, str], names: Mapping[str, str]) -> dict[str, int]:
    return {
        key: _number(env, name, int(not key.endswith("rank")), MAX_RANKS)
        for key, name in names.items()
        if name in env
    }


def job_name(env: Mapping[str, str]) -> str | None:
    """What tells this job from another of Open MPI's. torchrun's jobs differ by their ports."""
    if env.get("RANK") or not env.get(_OPEN_MPI["rank"]):
        return None
    return env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid") or None


def _read_launcher(env: Mapping[str, str]) -> tuple[dict[str, int], str | None, int]:
    """The ranks and sizes, and the master's host and port where the launcher implies them."""
    torchrun = {**_TORCHRUN}
    if "GROUP_RANK" not in env:
        torchrun["node_rank"] = "NODE_RANK"
    # srun may set PMI's variables too, and knows more. mpiexec under srun adds the local ones.
    is_mpich = "MPI_LOCALRANKID" in env or not is_step(env)
    for names in (torchrun, _OPEN_MPI, *[_MPICH] * is_mpich):
        if names["rank"] in env or names["world_size"] in env:
            job = job_name(env)
            port = port_for(job) if job else _DEFAULT_PORT
            return _completed(_numbers(env, names), names), None, port
    if not is_step(env):
        return _completed({"world_size": 1}, {}), None, _DEFAULT_PORT

    names = variables(env)
    values = _numbers(env, names)
    if tasks := first_set(env, "SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"):
        counts = tasks_per_node(env[tasks], tasks)
        if values.setdefault("world_size", sum(counts)) != sum(counts):
            raise PydistError(
                f"{tasks}={env[tasks]} does not add up to "
                f"{names['world_size']}={values['world_size']}"
            )
        names |= {"num_nodes": f"the nodes in {tasks}", "local_world_size": f"the count in {tasks}"}
        values["num_nodes"] = len(counts)
        if (node := values.get("node_rank", len(counts))) < len(counts):
            values["local_world_size"] = counts[node]
    hosts = first_set(env, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    host = first_host(env[hosts], hosts) if hosts else None
    return _completed(values, names), host, step_port(env)


def _completed(values: dict[str, int], names: Mapping[str, str]) -> dict[str, int]:
    """Fill in what a launcher left out, taking nodes to be equal and as large as they can be."""
    if values.get("world_size") == 1:
        values.setdefault("rank", 0)
    for key in ("rank", "world_size"):
        if key not in values:
            given = ", ".join(names[other] for other in values)
            raise PydistError(f"{names[key]} must be set together with {given}")
    _check_consistent(values, names)
    rank, world = values["rank"], values["world_size"]
    if "local_world_size" not in values:
        sizes = (n for n in range(world, 0, -1) if world % n == 0)
        fitting = (
            n
            for n in sizes
            if values.get("local_rank", rank % n) == rank % n
            and values.get("node_rank", rank // n) == rank // n
            and values.get("num_nodes", world // n) == world // n
        )
        values["local_world_size"] = next(fitting, values.get("local_rank", 0) + 1)
    per_node = values["local_world_size"]
    values.setdefault("local_rank", rank % per_node)
    node = values.setdefault("node_rank", min(rank // per_node, values.get("num_nodes", world) - 1))
    values.setdefault("num_nodes", max(ceil_div(world, per_node), node + 1))
    _check_consistent(values, names)
    return values


def with_live_group(setting: DistSetting, rank: int, world_size: int) -> DistSetting:
    """The setting once a process group says otherwise. With no other hint, it is on one node."""
    if (setting.rank, setting.world_size) == (rank, world_size):
        return setting
    values = _completed({"rank": rank, "world_size": world_size}, {})
    if setting.is_distributed and setting.local_rank < setting.local_world_size <= world_size:
        local = {"local_rank": setting.local_rank, "local_world_size": setting.local_world_size}
        values = _completed({"rank": rank, "world_size": world_size, **local}, {})
    return setting.model_copy(update=values)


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


def step_port(env: Mapping[str, str]) -> int:
    """A port that all tasks of a step agree on, and that other steps on the node rarely share."""
    step = repr([env.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEPID")])
    return port_for(step)


def port_for(job: str) -> int:
    return 20_000 + zlib.crc32(job.encode()) % 9_000
