"""Background saves have one owner: nothing overtakes them, and no failure goes unseen."""

import errno
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import pydist
from pydist import PydistError, load_state, save_state
from pydist.checkpoint.converting import convert
from pydist.checkpoint.state import saving, staging
from pydist.checkpoint.storage.pending import BackgroundSave
from pydist.integrations.torch.dtensor import local_tensor
from tests import ranks
from tests.checkpoint.helpers import save, stored
from tests.checkpoint.state.small_runs import assert_is, loaded, trained
from tests.flat_trainers import DENSE, SPARSE
from tests.models import assert_same, transformers_model

FULL_DISK = OSError(errno.ENOSPC, "No space left on device")


@contextmanager
def writing_only_when_awaited():
    """A background save then makes no progress until somebody waits for it."""
    is_awaited = threading.Event()
    write, exception = saving._write_state, BackgroundSave.exception

    def late_write(*arguments):
        if threading.current_thread() is not threading.main_thread():
            assert is_awaited.wait(60)
        write(*arguments)

    def noting_the_wait(self, timeout=None):
        if not self.done():
            is_awaited.set()
        return exception(self, timeout)

    with (
        mock.patch.object(saving, "_write_state", late_write),
        mock.patch.object(BackgroundSave, "exception", noting_the_wait),
    ):
        yield


@pytest.mark.filterwarnings("ignore:.*will not be carried")
def test_every_reader_and_every_later_save_waits(tmp_path):
    state = trained(1)
    model = state["model"]
    layout = pydist.layout_of(model)
    calls = [
        lambda folder: assert_is(loaded(folder), state),
        lambda folder: assert_same(pydist.load_checkpoint(folder, layout), model.state_dict()),
        pydist.read_model,
        lambda folder: convert(folder, tmp_path / "converted", None, None),
        lambda _: save(tmp_path / "plain", model),
        lambda _: save_state(tmp_path / "values", {"step": 1}),
    ]
    for number, call in enumerate(calls):
        with writing_only_when_awaited():
            started = save_state(tmp_path / str(number), state, background=True)
            call(tmp_path / str(number))
            assert started.done()
    assert_same(stored(tmp_path / "converted"), model.state_dict())


def test_saves_of_a_state_with_no_module_do_not_queue(tmp_path):
    with writing_only_when_awaited():
        first = save_state(tmp_path, {"step": 1}, background=True)
        second = save_state(tmp_path, {"step": 2}, background=True)
        assert first.done()
        second.wait()
    assert load_state(tmp_path, {}) == {"step": 2}


def test_a_failure_is_raised_once_by_whoever_depends_on_it(tmp_path):
    folder, other = tmp_path / "run", tmp_path / "other"
    save_state(folder, trained(1))
    save_state(other, trained(1))
    for call in (lambda: loaded(folder), lambda: save_state(other, trained(1))):
        with mock.patch("os.pwrite", side_effect=FULL_DISK):
            started = save_state(folder, trained(2), background=True)
            assert loaded(other)["step"] == 1
        with pytest.raises((PydistError, OSError), match="No space"):
            call()
        call()
        with pytest.raises(OSError, match="No space"):
            started.wait()


@pytest.mark.parametrize("has_begun", [False, True])
def test_an_interrupt_as_the_thread_starts_commits_no_other_steps_tensors(tmp_path, has_begun):
    state = trained(1)
    start, is_running = threading.Thread.start, BackgroundSave.running

    def interrupted(thread):
        patch.stop()
        if has_begun:
            start(thread)
            background_save = thread._target.__self__
            while not is_running(background_save):
                os.sched_yield()
        raise KeyboardInterrupt

    patch = mock.patch.object(threading.Thread, "start", interrupted)
    with writing_only_when_awaited():
        patch.start()
        with pytest.raises(KeyboardInterrupt):
            save_state(tmp_path / "first", state, background=True)
        with torch.no_grad():
            state["model"][0].weight.add_(1)
        save_state(tmp_path / "second", state, background=True).wait()
    assert_is(loaded(tmp_path / "second"), state)
    assert (tmp_path / "first").exists() == has_begun
    if has_begun:
        assert_is(loaded(tmp_path / "first"), trained(1))


@ranks.on_ranks(2)
def test_an_interrupt_on_one_rank_fails_the_save_on_the_others(rank, tmp_path):
    if rank == 0:
        with pytest.raises(pydist.RankError, match="rank 1"):
            save_state(tmp_path, {"step": 1}, background=True).wait()
    else:
        interrupt = mock.Mock(side_effect=KeyboardInterrupt)
        with (
            mock.patch("pydist.checkpoint.storage.pending._saves.add", interrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            save_state(tmp_path, {"step": 1}, background=True)
    save_state(tmp_path, {"step": 2}, background=True)
    assert load_state(tmp_path, {}) == {"step": 2}


def fail_in_the_background(pipe, folder, waits):
    os.pwrite = mock.Mock(side_effect=FULL_DISK)
    started = save_state(folder, trained(0), background=True)
    if waits:
        with suppress(OSError):
            started.wait()


@pytest.mark.parametrize(("waits", "status"), [(False, 1), (True, 0)])
def test_a_failure_that_nobody_saw_fails_a_child_process(tmp_path, waits, status):
    process, pipe = ranks.start(fail_in_the_background, tmp_path, waits)
    process.join(60)
    pipe.close()
    assert process.exitcode == status


SCRIPT = """
import atexit, sys
atexit.register(print, "other hooks have run")
import pydist
pydist.save_state(sys.argv[1], {"step": 1}, background=True)
"""


@pytest.mark.slow
def test_a_failure_that_nobody_saw_fails_a_script(tmp_path):
    (tmp_path / "file").touch()
    command = [sys.executable, "-c", SCRIPT, str(tmp_path / "file" / "run")]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout) == (1, "other hooks have run\n")
    assert "the exit status is 1, because the background save to" in ended.stderr


@ranks.on_ranks(4)
def test_replicas_share_the_copying(rank, tmp_path):
    mesh = torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "fsdp"))
    wrappers = {"ddp": (lambda model: model, 0.45), "hsdp": (partial(fully_shard, mesh=mesh), 0.8)}
    for name, (wrap, most_share) in wrappers.items():
        for values in (DENSE, SPARSE):
            model = wrap(transformers_model(values))
            optimizer = torch.optim.AdamW(model.parameters())
            for parameter in model.parameters():
                parameter.grad = parameter.detach().clone()
            optimizer.step()
            state = {"model": model, "optimizer": optimizer}
            now, later = (tmp_path / name / values["model_type"] / x for x in ("now", "later"))
            save_state(now, state)

            with mock.patch.object(staging, "_copy_to_host", wraps=staging._copy_to_host) as copy:
                save_state(later, state, background=True).wait()
            copied_bytes = sum(live.nbytes for live, _ in copy.call_args.args[0])
            held_bytes = 3 * sum(local_tensor(weight).nbytes for weight in model.parameters())
            (share,) = pydist.average([copied_bytes / held_bytes])
            assert share < most_share, (name, share)

            def shards_in(folder):
                return sorted(file.read_bytes() for file in folder.rglob("*.safetensors"))

            assert len(shards_in(now)) > 3
            assert shards_in(later) == shards_in(now)
