"""Saves on file systems that lack what a local disk has. Each lack is the error that they give."""

import errno
import fcntl
import os
import stat
from unittest import mock

import pytest

from pydist import (
    PydistError,
    TorchLayout,
    load_checkpoint,
    load_state,
    save_checkpoint,
    save_state,
)
from pydist.checkpoint.writers.states import TEMP_DIR_PREFIX
from pydist.checkpoint.writers.temp_dir import open_temp_dir
from tests.checkpoint.state.small_runs import assert_is, loaded, trained
from tests.models import assert_same, spec, weights

LAYOUT = TorchLayout(model=spec())


def refuse(monkeypatch, owner, name, code):
    monkeypatch.setattr(owner, name, mock.Mock(side_effect=OSError(code, os.strerror(code))))


def round_trip(folder, first):
    save_checkpoint(folder, LAYOUT, weights(spec(), first), max_file_bytes=9000)
    assert_same(load_checkpoint(folder, LAYOUT), weights(spec(), first))


def test_a_second_save_leaves_the_first_ones_draft_alone(tmp_path):
    with open_temp_dir(tmp_path) as temp_dir:
        with pytest.raises(PydistError, match="another process is saving"):
            round_trip(tmp_path, 1)
        assert temp_dir.path.exists()
    round_trip(tmp_path, 1)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP])
def test_with_no_locks_only_old_drafts_are_removed(monkeypatch, tmp_path, code):
    refuse(monkeypatch, fcntl, "flock", code)
    for name in ("old", "live"):
        (tmp_path / f"{TEMP_DIR_PREFIX}{name}").mkdir()
    os.utime(tmp_path / f"{TEMP_DIR_PREFIX}old", (0, 0))
    round_trip(tmp_path, 1)
    assert [path.name for path in tmp_path.glob(".*")] == [f"{TEMP_DIR_PREFIX}live"]


def test_folders_that_cannot_be_flushed(monkeypatch, tmp_path):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    for first in (1, 6):
        round_trip(tmp_path, first)


def test_with_no_rename_a_new_folder_works_and_an_old_one_is_kept(monkeypatch, tmp_path):
    for name in ("rename", "replace"):
        refuse(monkeypatch, os, name, errno.ENOSYS)
    round_trip(folder := tmp_path / "new", 1)
    with pytest.raises(PydistError, match=f"{folder} cannot be renamed.*a new folder"):
        round_trip(folder, 6)
    assert_same(load_checkpoint(folder, LAYOUT), weights(spec(), 1))
    refuse(monkeypatch, os, "fsync", errno.ENOSPC)
    with pytest.raises(OSError, match="No space"):
        round_trip(tmp_path / "full", 1)
    assert os.listdir(tmp_path) == ["new"]


def test_a_mount_that_renames_files_but_no_folders(monkeypatch, tmp_path):
    def replace(source, target, real=os.replace):
        if os.path.isdir(source):
            raise OSError(errno.ENOTSUP, "Operation not supported")
        real(source, target)

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, replace)
    for steps in (1, 2):
        save_state(tmp_path, trained(steps))
        assert_is(loaded(tmp_path), trained(steps))
    save_state(tmp_path, {"step": 3}, overwrite=True)
    assert load_state(tmp_path, {}) == {"step": 3}
    assert len(os.listdir(tmp_path)) == 2
