"""A lock between processes, on a local disk or in a bucket. It ends with its holder, however that dies."""

import contextlib
import fcntl
import os
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path
from time import sleep
from typing import IO

from input_pipeline.errors import InputError
from input_pipeline.io import files

HEARTBEAT = 5.0  # seconds between two renewals of a lease


@contextlib.contextmanager
def take(path: Path) -> Iterator[bool]:
    """Tries to take the lock called `path`, and holds it until the block ends. No file is left behind.

    Yields:
        Whether this process got the lock. It does not wait for another holder to finish.

    Raises:
        StorageError: if the lock's file cannot be written.
    """
    with contextlib.ExitStack() as on_release:
        if files.is_remote(path):
            yield _take_lease(path, on_release)
        else:
            yield _take_local(path, on_release)


def _take_local(path: Path, on_release: contextlib.ExitStack) -> bool:
    while True:
        with files.writing("to", path.parent):
            file = on_release.enter_context(path.open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # some cluster file systems have no locks
            _remove_if_empty(path)
            return _take_lease(path, on_release)
        # The last holder may have removed the file after we opened it. A lock on that file excludes nobody.
        if _is_at(file, path):
            on_release.callback(_remove_if_empty, path)  # this runs before the file is closed
            return True


def _is_at(file: IO[bytes], path: Path) -> bool:
    """Whether `path` still names the open file."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _remove_if_empty(path: Path) -> None:
    """Removes a lock's file. We write nothing into it, so one with content is somebody else's."""
    with contextlib.suppress(OSError):
        if path.stat().st_size == 0:
            path.unlink()


def _take_lease(path: Path, on_release: contextlib.ExitStack) -> bool:
    """A living holder keeps rewriting its lease. Watching for that needs no agreement between clocks."""
    lease = path.with_name(f"{path.name}.lease")
    before = _read(lease)
    if before:
        sleep(3 * HEARTBEAT)
        if _read(lease) not in (before, None):
            return False
    _renew(lease)
    released = threading.Event()
    keeper = threading.Thread(target=_keep_renewing, args=(lease, released), daemon=True)
    keeper.start()
    on_release.callback(lease.unlink, missing_ok=True)
    on_release.callback(keeper.join)
    on_release.callback(released.set)
    return True


def _read(lease: Path) -> bytes | None:
    try:
        return lease.read_bytes()
    except FileNotFoundError:
        return None


def _renew(lease: Path) -> None:
    with files.atomic_write(lease) as file:
        file.write(secrets.token_hex().encode())


def _keep_renewing(lease: Path, released: threading.Event) -> None:
    while not released.wait(HEARTBEAT):
        with contextlib.suppress(InputError, OSError):  # the next renewal may get through
            _renew(lease)
