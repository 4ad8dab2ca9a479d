"""One run at a time in a workdir, which all its hosts must see."""

import contextlib
import fcntl
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path
from time import sleep

import numpy as np

from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax.runtime import hosts

HEARTBEAT = 5.0  # seconds


@contextlib.contextmanager
def exclusive(workdir: Path) -> Iterator[None]:
    """The lead host holds the workdir until the block ends, or until it dies."""
    with contextlib.ExitStack() as stack:
        free = not hosts.is_lead() or _take(workdir / ".lock", stack)
        if not hosts.from_all_hosts(np.bool_(free)).all():
            raise InputError(f"Another run is at work in {workdir}. Wait for it to end, or choose another --workdir.")
        yield


def _take(path: Path, stack: contextlib.ExitStack) -> bool:
    if not files.is_remote(path):
        with files.writing("to", path.parent):
            file = stack.enter_context(path.open("a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            return False
        except OSError:  # some cluster file systems have no locks
            pass
    return _lease(path.with_name(".lease"), stack)


def _lease(path: Path, stack: contextlib.ExitStack) -> bool:
    """A living holder keeps rewriting the file. Watching for that needs no agreement between clocks."""

    def content() -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return path.read_bytes()
        return None

    def renew() -> None:
        with files.atomic_write(path) as file:
            file.write(secrets.token_hex().encode())

    def keep() -> None:
        while not released.wait(HEARTBEAT):
            with contextlib.suppress(InputError, OSError):  # the next beat may get through
                renew()

    if before := content():
        sleep(3 * HEARTBEAT)
        if content() not in (before, None):
            return False
    renew()
    released, keeper = threading.Event(), threading.Thread(target=keep, daemon=True)
    keeper.start()
    stack.callback(path.unlink, missing_ok=True)
    stack.callback(keeper.join)
    stack.callback(released.set)
    return True
