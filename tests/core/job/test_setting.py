import pytest

from pydist import DistSetting, PydistError
from pydist.core.job import devices, sampling
from pydist.core.job.setting import with_live_group
from tests.core.job.launchers import MPI, MPICH, STEP


@pytest.mark.parametrize(
    ("env", "place", "master"),
    [
        ({}, (0, 1, 0, 1, 0, 1), "127.0.0.1"),
        ({"RANK": "", "WORLD_SIZE": " "}, (0, 1, 0, 1, 0, 1), "127.0.0.1"),
        ({"RANK": "3", "WORLD_SIZE": "4", **STEP, **MPI}, (3, 4, 3, 4, 0, 1), "127.0.0.1"),
        ({"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1"}, (5, 8, 1, 4, 1, 2), None),
        ({**MPI, **STEP, "MASTER_ADDR": "head"}, (5, 8, 1, 4, 1, 2), "head"),
        (MPICH, (5, 8, 1, 2, 2, 4), None),
        ({**MPICH, **STEP}, (5, 8, 1, 2, 2, 4), None),
        ({**STEP, "PMI_RANK": "9", "PMI_SIZE": "10"}, (9, 10, 1, 2, 2, 3), "gpu07"),
        (STEP, (9, 10, 1, 2, 2, 3), "gpu07"),
        ({**STEP, "SLURM_STEP_NODELIST": "r[1-2]n[003-004],x"}, (9, 10, 1, 2, 2, 3), "r1n003"),
        ({**STEP, "SLURM_STEP_NODELIST": "a.b-c,gpu[1-2]"}, (9, 10, 1, 2, 2, 3), "a.b-c"),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, (0, 1, 0, 1, 0, 1), "127.0.0.1"),
        ({**STEP, "SLURM_STEP_ID": "4294967290"}, (0, 1, 0, 1, 0, 1), "127.0.0.1"),
    ],
)
def test_launchers(env, place, master):
    s = DistSetting.from_env(env)
    assert (
        s.rank,
        s.world_size,
        s.local_rank,
        s.local_world_size,
        s.node_rank,
        s.num_nodes,
    ) == place
    assert s.master_addr == master
    assert (s.is_master, s.is_distributed, s.is_local_master) == (
        not place[0],
        place[1] > 1,
        not place[2],
    )
    assert DistSetting.from_env(s.to_env()) == s


@pytest.mark.parametrize(
    ("env", "variable"),
    [
        ({"RANK": "x", "WORLD_SIZE": "2"}, "RANK"),
        ({"RANK": "-1", "WORLD_SIZE": "2"}, "RANK"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK=2"),
        ({"RANK": "1"}, "WORLD_SIZE"),
        ({"WORLD_SIZE": "2"}, "RANK"),
        ({"RANK": "0", "WORLD_SIZE": "9" * 12}, "WORLD_SIZE"),
        ({"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "4"}, "LOCAL_WORLD_SIZE=4"),
        ({"MASTER_PORT": "70000"}, "MASTER_PORT"),
        ({**MPI, "OMPI_COMM_WORLD_LOCAL_RANK": "4"}, "OMPI_COMM_WORLD_LOCAL_RANK=4"),
        ({**STEP, "SLURM_NTASKS": "11"}, "SLURM_STEP_TASKS_PER_NODE"),
        ({**STEP, "SLURM_STEP_TASKS_PER_NODE": "4(x"}, "SLURM_STEP_TASKS_PER_NODE"),
        ({**STEP, "SLURM_STEP_NODELIST": "gpu[07"}, "SLURM_STEP_NODELIST"),
        ({**STEP, "SLURM_NODEID": "3"}, "SLURM_NODEID=3"),
    ],
)
def test_a_bad_variable_is_named(env, variable):
    with pytest.raises(PydistError, match=variable):
        DistSetting.from_env(env)


def test_jobs_of_open_mpi_get_ports_of_their_own():
    ports = [DistSetting.from_env(MPI | {"PMIX_NAMESPACE": job}).master_port for job in "aab"]
    assert ports[0] == ports[1] != ports[2]


def test_local_ranks_that_are_left_out_add_up():
    one_node = [DistSetting(rank=rank, world_size=4) for rank in range(4)]
    assert [(s.local_rank, s.local_world_size, s.num_nodes) for s in one_node] == [
        (rank, 4, 1) for rank in range(4)
    ]
    last = DistSetting(rank=3, world_size=4, local_world_size=2)
    assert (last.local_rank, last.node_rank, last.num_nodes) == (1, 1, 2)


def test_a_live_group_wins():
    assert with_live_group(DistSetting(), 2, 3) == DistSetting(
        rank=2, world_size=3, local_rank=2, local_world_size=3
    )
    assert with_live_group(DistSetting.from_env(MPI), 1, 4).local_rank == 1


def test_devices():
    assert [devices.device_index(3, visible) for visible in (0, 1, 4)] == [0, 0, 3]
    with pytest.raises(PydistError, match="2 are visible"):
        devices.device_index(3, 2)
    assert [devices.backend_for(kind) for kind in ("cuda", "npu", "mps", "cpu")] == [
        "nccl",
        "hccl",
        "gloo",
        "gloo",
    ]
    listing = "GPU 0: A100 (UUID: a)\n  MIG 1g.5gb Device 0: (UUID: b)\nGPU 1: A100 (UUID: c)\n"
    assert (devices.count_nvidia_gpus(listing), devices.count_nvidia_gpus("No devices found.")) == (
        2,
        0,
    )
    assert (
        devices.count_kfd_gpus(
            ["cpu_cores_count 8\nsimd_count 0\n", "cpu_cores_count 0\nsimd_count 440\n"]
        )
        == 1
    )


@pytest.mark.parametrize(("size", "world"), [(7, 3), (2, 4), (0, 2), (1, 5), (12, 4)])
def test_samples(size, world):
    shares = [sampling.evaluation_samples(size, rank, world) for rank in range(world)]
    assert sorted(i for share in shares for i in share) == list(range(size))
    shares = [
        sampling.training_samples(size, r, world, seed=1, epoch=2, drop_last=False)
        for r in range(world)
    ]
    assert {len(share) for share in shares} == {-(-size // world)}
    assert {i for share in shares for i in share} == set(range(size))
