"""A killed job's lock is tested with its workers, in data/test_loading_processes.py."""

import errno
import fcntl
import os

import pytest

from gencore import UserError, locks
from gencore.locks import folder_lock


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(locks, "_PATIENCE_SECONDS", 0.1)


def test_a_fork_that_leaves_the_block_does_not_release_its_parents_lock(tmp_path):
    with folder_lock(tmp_path):
        if child := os.fork():
            os.waitpid(child, 0)
            with pytest.raises(UserError, match="in use"), folder_lock(tmp_path):
                pass
    if not child:
        os._exit(0)
    with folder_lock(tmp_path):
        assert os.listdir(tmp_path) == [locks.LOCK_NAME]


def killed_within(block):
    """Enters `block` in a fork that then dies without leaving it."""
    if not (child := os.fork()):
        try:
            block.__enter__()
        finally:
            os._exit(0)
    os.waitpid(child, 0)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_still_has_one_writer(number, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1.5)
    monkeypatch.setattr(locks, "_PATIENCE_SECONDS", 1)
    killed_within(folder_lock(tmp_path))
    assert len(os.listdir(tmp_path)) > 1
    with folder_lock(tmp_path), pytest.raises(UserError, match="in use"), folder_lock(tmp_path):
        pass
    assert os.listdir(tmp_path) == [locks.LOCK_NAME]


def test_a_killed_jobs_scratch_folder_goes_and_a_live_ones_stays(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (mine := tmp_path / "gencore-scratch-mine").mkdir()
    with locks.scratch_folder() as live:
        killed_within(locks.scratch_folder())
        assert len(os.listdir(tmp_path)) == 3
        for lock in tmp_path.glob(f"*/{locks.LOCK_NAME}"):
            os.utime(lock, (0, 0))
        with locks.scratch_folder() as new:
            assert set(tmp_path.iterdir()) == {mine, live, new}
    assert list(tmp_path.iterdir()) == [mine]


def test_a_folder_that_cannot_be_made_is_bad_input(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write"), folder_lock(tmp_path / "file" / "run"):
        pass
