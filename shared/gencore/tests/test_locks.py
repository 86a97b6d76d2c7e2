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


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_gives_a_warning(number, tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with folder_lock(tmp_path), folder_lock(tmp_path):
        assert capsys.readouterr().err.count(f"cannot be locked ({os.strerror(number)})") == 2


def test_a_folder_that_cannot_be_made_is_bad_input(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write"), folder_lock(tmp_path / "file" / "run"):
        pass
