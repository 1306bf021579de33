"""In a launched job with no process group, a call never passes one rank off as the whole job."""

import pytest
import torch

import pydist
from pydist import PydistError

LAYOUT = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (2,)}))
LAUNCHERS = {
    "torchrun": {"RANK": "0", "WORLD_SIZE": "2"},
    "variables that clash": {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "5"},
    "mpirun": {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"},
    "srun": {"SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"},
}


def calls_of_a_whole_job(folder, **options):
    weights = {"w": torch.ones(2)}

    def publish():
        with pydist.Publisher(folder / "published", weights, **options) as publisher:
            publisher.publish(1)

    def update():
        with pydist.connect_engines([], weights, **options) as engines:
            engines.update()

    def save_state_in_the_background():
        state = {"model": torch.nn.Linear(1, 1)}
        pydist.save_state(folder / "later", state, background=True, **options).wait()

    return [
        lambda: pydist.barrier(**options),
        lambda: pydist.share(1, **options),
        lambda: pydist.average([1], **options),
        lambda: pydist.is_shared_disk(folder, **options),
        lambda: pydist.save_checkpoint(folder / "checkpoint", LAYOUT, weights, **options),
        lambda: pydist.save_state(folder / "state", {"step": 1}, **options),
        lambda: pydist.load_state(folder / "state", {"step": 0}, **options),
        save_state_in_the_background,
        publish,
        update,
    ]


def launch(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_call_of_the_whole_job_is_refused(monkeypatch, tmp_path, launcher):
    launch(monkeypatch, LAUNCHERS[launcher])
    for call in calls_of_a_whole_job(tmp_path):
        with pytest.raises(PydistError, match="2 ranks but no process group.*group='alone'"):
            call()
    assert not list(tmp_path.iterdir())


def test_a_rank_may_say_that_it_acts_alone(monkeypatch, tmp_path):
    launch(monkeypatch, LAUNCHERS["mpirun"])
    for call in calls_of_a_whole_job(tmp_path, group="alone"):
        call()

    # These touch only this process's tensors, and need not be told.
    loaded, copy = {"w": torch.zeros(2)}, {"w": torch.zeros(2)}
    pydist.load_checkpoint(tmp_path / "checkpoint", LAYOUT, into=loaded, rank=0)
    layout = pydist.layout_of(loaded)
    pydist.Resharder(pydist.plan_reshard(layout, layout)).run(loaded, copy)
    assert copy["w"].tolist() == [1, 1]


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": "8"},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"},
        {"SLURM_STEP_ID": str(0xFFFFFFFB), "SLURM_PROCID": "0", "SLURM_NTASKS": "8"},
    ],
    ids=["only a size", "an allocation", "a batch step"],
)
def test_a_process_that_no_launcher_has_started_is_alone(monkeypatch, variables):
    launch(monkeypatch, variables)
    assert pydist.average([3]) == [3]
