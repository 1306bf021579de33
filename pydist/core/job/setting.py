"""A process's rank and node in its job, read from the variables that its launcher has set.

Launchers leave out different things, so the work has two parts. `_read_launcher` finds out which
launcher it is, and reads the numbers that it gives. `_completed` then works out the others.

Both pass around two mappings, keyed by the fields of `DistSetting`. `values` has the numbers that
are known so far, and `names` the variable that each came from, for error messages.
"""

import re
import zlib
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, model_validator

from pydist.core.errors import PydistError
from pydist.core.geometry.partition import ceil_div
from pydist.core.limits import MAX_RANKS
from pydist.core.values import Degree, Frozen, Rank, Whole, as_int

# The variable in which each launcher gives each field.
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
# In each pair of fields, the first must be less than the second.
_INDEX_AND_SIZE = (
    ("rank", "world_size"),
    ("local_rank", "local_world_size"),
    ("node_rank", "num_nodes"),
    ("local_rank", "world_size"),
    ("node_rank", "world_size"),
)
_LOOPBACK = "127.0.0.1"
_DEFAULT_PORT = 29500

_SLURM_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""Step numbers from here up mark a batch script or the shell of an allocation."""
_SLURM_HOST_RANGES = r"\[([0-9]+)(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*\]"
"""Matches `[07,09-10]`, and captures the first number."""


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
        """Fill in the local ranks and nodes that the constructor was not given."""
        if not isinstance(given, dict) or "world_size" not in given:
            return given
        if given.keys() >= _LOCAL_FIELDS:
            return given
        values = {"rank": 0}
        for field in given.keys() & set(_TORCHRUN):
            values[field] = as_int(given[field], field)
        if not all(_least_value(field) <= value <= MAX_RANKS for field, value in values.items()):
            return given  # The fields' own checks name the fault.
        return given | _completed(values, {})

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
            port = _read_number(env, "MASTER_PORT", 0, 65535)
        if not host and values["num_nodes"] == 1:
            host = _LOOPBACK
        return cls(**values, master_addr=env.get("MASTER_ADDR", host), master_port=port)

    def to_env(self) -> dict[str, str]:
        """torchrun's variables for this setting.

        Example:
            >>> pydist.DistSetting(rank=1, world_size=2).to_env()["RANK"]
            '1'
        """
        names = {**_TORCHRUN, "master_addr": "MASTER_ADDR", "master_port": "MASTER_PORT"}
        fields = self._arguments()
        return {names[field]: str(value) for field, value in fields.items() if value is not None}


def with_live_group(setting: DistSetting, rank: int, world_size: int) -> DistSetting:
    """`setting`, corrected to the rank and size that a live process group reports.

    The launcher's local rank is kept if it still fits. Otherwise all ranks count as on one node.
    """
    if (setting.rank, setting.world_size) == (rank, world_size):
        return setting
    values = {"rank": rank, "world_size": world_size}
    if setting.is_distributed and setting.local_rank < setting.local_world_size <= world_size:
        values["local_rank"] = setting.local_rank
        values["local_world_size"] = setting.local_world_size
    return setting.model_copy(update=_completed(values, {}))


def _least_value(field: str) -> int:
    """Ranks begin at 0, and sizes at 1."""
    return 0 if field.endswith("rank") else 1


def _check_consistent(values: Mapping[str, Any], names: Mapping[str, str]) -> None:
    """Raise if the values that are known contradict one another."""

    def show(field: str) -> str:
        return f"{names.get(field, field)}={values[field]}"

    for index, size in _INDEX_AND_SIZE:
        if index in values and size in values and values[index] >= values[size]:
            raise PydistError(f"{show(index)} must be less than {show(size)}")
    for size in ("local_world_size", "num_nodes"):
        if values.get(size, 1) > values["world_size"]:
            raise PydistError(f"{show(size)} cannot exceed {show('world_size')}")


def _completed(values: dict[str, int], names: Mapping[str, str]) -> dict[str, int]:
    """Add the missing fields to `values`, taking nodes to be equal and as large as they can be."""
    if values.get("world_size") == 1:
        values.setdefault("rank", 0)
    for field in ("rank", "world_size"):
        if field not in values:
            given = ", ".join(names[other] for other in values)
            raise PydistError(f"{names[field]} must be set together with {given}")
    _check_consistent(values, names)

    rank = values["rank"]
    world_size = values["world_size"]
    if "local_world_size" not in values:
        values["local_world_size"] = _largest_node_size(values)
    node_size = values["local_world_size"]
    values.setdefault("local_rank", rank % node_size)
    last_node = values.get("num_nodes", world_size) - 1
    values.setdefault("node_rank", min(rank // node_size, last_node))
    values.setdefault("num_nodes", max(ceil_div(world_size, node_size), values["node_rank"] + 1))
    _check_consistent(values, names)
    return values


def _largest_node_size(values: Mapping[str, int]) -> int:
    """The most ranks that each of some equal nodes can have, given the values that are known."""
    rank = values["rank"]
    world_size = values["world_size"]
    for node_size in range(world_size, 0, -1):
        if world_size % node_size:
            continue
        implied = {
            "local_rank": rank % node_size,
            "node_rank": rank // node_size,
            "num_nodes": world_size // node_size,
        }
        if all(values.get(field, value) == value for field, value in implied.items()):
            return node_size
    # The nodes are not equal. All that is known is that this one has room for this process.
    return values.get("local_rank", 0) + 1


class _Launch(NamedTuple):
    """What a launcher says about a process."""

    values: dict[str, int]
    """All the ranks and sizes."""
    master_host: str | None = None
    master_port: int = _DEFAULT_PORT


def _read_launcher(env: Mapping[str, str]) -> _Launch:
    """Read the variables of the first launcher that has set any."""
    torchrun = dict(_TORCHRUN)
    if "GROUP_RANK" not in env:
        torchrun["node_rank"] = "NODE_RANK"
    launchers = [torchrun, _OPEN_MPI]
    # srun may set PMI's variables too, and knows more. mpiexec under srun adds the local ones.
    if "MPI_LOCALRANKID" in env or not _is_slurm_step(env):
        launchers.append(_MPICH)

    for names in launchers:
        if names["rank"] in env or names["world_size"] in env:
            job = job_name(env)
            port = _port_for(job) if job else _DEFAULT_PORT
            return _Launch(_completed(_read_numbers(env, names), names), master_port=port)
    if _is_slurm_step(env):
        return _read_slurm(env)
    return _Launch(_completed({"world_size": 1}, {}))


def _read_number(env: Mapping[str, str], name: str, least: int, most: int) -> int:
    text = env[name]
    if not re.fullmatch(r"[0-9]{1,18}", text) or not least <= int(text) <= most:
        raise PydistError(f"{name} must be a number from {least} to {most}, not {text!r}")
    return int(text)


def _read_numbers(env: Mapping[str, str], names: Mapping[str, str]) -> dict[str, int]:
    """The value of each field whose variable is set."""
    return {
        field: _read_number(env, name, _least_value(field), MAX_RANKS)
        for field, name in names.items()
        if name in env
    }


def job_name(env: Mapping[str, str]) -> str | None:
    """Open MPI's name for this job, or None under another launcher.

    It tells two jobs on one host apart. torchrun's jobs differ by their ports.
    """
    if env.get("RANK") or not env.get(_OPEN_MPI["rank"]):
        return None
    return env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid") or None


def _port_for(job: str) -> int:
    """A port that all processes of a job agree on, and that other jobs on the node rarely share."""
    return 20_000 + zlib.crc32(job.encode()) % 9_000


def _first_set(env: Mapping[str, str], *names: str) -> str | None:
    """The name of the first of some variables that is set."""
    return next((name for name in names if name in env), None)


def _is_slurm_step(env: Mapping[str, str]) -> bool:
    """Whether srun started this process. An allocation alone also sets task counts."""
    name = _first_set(env, "SLURM_STEP_ID", "SLURM_STEPID")
    if name is None or "SLURM_PROCID" not in env:
        return False
    if not re.fullmatch(r"-?[0-9]{1,18}", env[name]):
        raise PydistError(f"{name} must be a number, not {env[name]!r}")
    return 0 <= int(env[name]) < _SLURM_FIRST_SPECIAL_STEP


def _read_slurm(env: Mapping[str, str]) -> _Launch:
    """Read srun's variables. Those of the step win over those of the whole job."""
    names = {
        "rank": "SLURM_PROCID",
        "world_size": _first_set(env, "SLURM_STEP_NUM_TASKS") or "SLURM_NTASKS",
        "local_rank": "SLURM_LOCALID",
        "node_rank": "SLURM_NODEID",
        "num_nodes": _first_set(env, "SLURM_STEP_NUM_NODES") or "SLURM_NNODES",
    }
    values = _read_numbers(env, names)

    tasks_name = _first_set(env, "SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    if tasks_name:
        counts = _tasks_per_node(env[tasks_name], tasks_name)
        values.setdefault("world_size", sum(counts))
        if values["world_size"] != sum(counts):
            raise PydistError(
                f"{tasks_name}={env[tasks_name]} does not add up to "
                f"{names['world_size']}={values['world_size']}"
            )
        names["num_nodes"] = f"the nodes in {tasks_name}"
        names["local_world_size"] = f"the count in {tasks_name}"
        values["num_nodes"] = len(counts)
        if "node_rank" in values and values["node_rank"] < len(counts):
            values["local_world_size"] = counts[values["node_rank"]]

    hosts_name = _first_set(env, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    host = _first_host(env[hosts_name], hosts_name) if hosts_name else None
    step = repr([env.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEPID")])
    return _Launch(_completed(values, names), host, _port_for(step))


def _tasks_per_node(text: str, variable: str) -> list[int]:
    """Expand SLURM's `4(x2),2` to [4, 4, 2]."""
    counts: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"(?P<tasks>[1-9][0-9]{0,6})(\(x(?P<nodes>[1-9][0-9]{0,6})\))?", item)
        if not match or len(counts) + int(match["nodes"] or 1) > MAX_RANKS:
            raise PydistError(f"{variable}={text!r} is not a list of task counts such as 4(x2),2")
        counts += [int(match["tasks"])] * int(match["nodes"] or 1)
    if sum(counts) > MAX_RANKS:
        raise PydistError(f"{variable}={text!r} is over the limit of {MAX_RANKS} ranks")
    return counts


def _first_host(text: str, variable: str) -> str:
    """The first host in a list of SLURM's: `gpu07` for `gpu[07,09-10],login1`."""
    first_entry = re.match(rf"((?:[\w.-]|{_SLURM_HOST_RANGES})+)(?:,|$)", text)
    if not first_entry:
        raise PydistError(f"{variable}={text!r} is not a host list such as gpu[07,09-10]")
    return re.sub(_SLURM_HOST_RANGES, r"\1", first_entry[1])
