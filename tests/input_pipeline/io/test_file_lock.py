import errno
import fcntl
import threading

import pytest

from input_pipeline.io import files, lock


def test_a_lock_has_one_holder_and_leaves_no_file(tmp_path):
    with lock.take(tmp_path / "a") as first:
        with lock.take(tmp_path / "a") as second, lock.take(tmp_path / "b") as other:
            assert (first, second, other) == (True, False, True)
        with lock.take(tmp_path / "a") as third:
            assert not third
    assert not list(tmp_path.iterdir())


def test_a_lock_on_a_file_that_its_holder_has_removed_does_not_count(tmp_path, monkeypatch):
    path, real = tmp_path / "a", fcntl.flock

    def after_a_release(*arguments):
        monkeypatch.setattr(fcntl, "flock", real)
        path.unlink()
        real(*arguments)

    monkeypatch.setattr(fcntl, "flock", after_a_release)
    with lock.take(path) as first, lock.take(path) as second:
        assert (first, second) == (True, False)


def test_a_users_file_of_the_same_name_stays(tmp_path):
    (tmp_path / "a").write_text("mine")
    with lock.take(tmp_path / "a") as taken:
        assert taken
    assert (tmp_path / "a").read_text() == "mine"


@pytest.mark.parametrize("remote", [True, False])
def test_without_locks_a_living_holder_keeps_its_lease_and_a_dead_ones_lapses(request, tmp_path, monkeypatch, remote):
    folder = files.path(request.getfixturevalue("bucket").url) / "run" if remote else tmp_path
    lease = folder / "a.lease"

    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def until_renewed(_):
        before = files.read_bytes(lease)
        while files.read_bytes(lease) == before:
            threading.Event().wait(0.01)

    monkeypatch.setattr(fcntl, "flock", unsupported if not remote else fcntl.flock)
    monkeypatch.setattr(lock, "HEARTBEAT", 0.01)
    lease.write_bytes(b"of a run that was killed")
    with lock.take(folder / "a") as first, lock.take(folder / "b") as other:
        monkeypatch.setattr(lock, "sleep", until_renewed)
        with lock.take(folder / "a") as second:
            assert (first, second, other) == (True, False, True)
    assert not files.listing(folder)
