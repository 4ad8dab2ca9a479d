"""Local writes that fail well: a full disk gives one clear line, and a killed process leaves no file for good."""

import contextlib
import errno
import fcntl
import os
import re
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from input_pipeline.errors import StorageError

IDLE_SECONDS = 3600  # after which a partial file counts as abandoned where its lock cannot tell

_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"
_PARTIAL = re.compile(r"\..*\.(?P<host>[0-9a-f]{8})-[0-9a-f]{8}\.partial")
_sweeps_to_skip: dict[Path, int] = {}


@contextlib.contextmanager
def writing(what: str, path: Path | str, variable: str | None = None) -> Iterator[None]:
    """Turns a full disk, a full quota or a file size limit within the block into a one-line error.

    Args:
        what: what is being written, such as "the checkpoint".
        path: where it goes.
        variable: the environment variable that moves it to another disk, if one does.

    Raises:
        StorageError: with what, where, why and how to go on. Other errors pass unchanged.
    """
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        if not (reason := _lack_of_room(error)):
            raise
        advice = f"Make room, or set {variable} to another disk" if variable else "Make room"
        raise StorageError(f"Cannot write {what} {path}: {reason}. {advice}. The same command then resumes.") from error


def _lack_of_room(error: BaseException | None) -> str | None:
    """Goes by the text and the causes, because Arrow, safetensors and TensorStore wrap the errno in their own types."""
    if error is None:
        return None
    return next((reason for reason in _NO_ROOM if reason in str(error)), None) or _lack_of_room(error.__cause__)


@contextlib.contextmanager
def partial_file(path: Path) -> Iterator[IO[bytes]]:
    """A hidden file beside `path`, which is removed at the end unless it has been renamed.

    It stays locked while open, which is how later writers in the folder tell it from one that a killed process left.
    """
    _sweep(path.parent)
    while True:
        partial = path.with_name(f".{path.name[:48]}.{_HOST}-{uuid.uuid4().hex[:8]}.partial")
        try:
            file = partial.open("wb")
        except OSError as error:
            if _lack_of_room(error):
                raise
            raise StorageError(f"Cannot write {path}: {error.strerror}.") from error
        try:
            with contextlib.suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            if partial.exists():  # else a sweep took it before it was locked
                yield file
                return
        finally:
            partial.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # flushing what nobody wants must not hide the first error
                file.close()


def _sweep(folder: Path) -> None:
    """Removes abandoned partial files. A large folder is listed less often, so that the cost of a write stays level."""
    if skips := _sweeps_to_skip.pop(folder, 0):
        _sweeps_to_skip[folder] = skips - 1
        return
    with contextlib.suppress(OSError):
        names = os.listdir(folder)
        _sweeps_to_skip[folder] = len(names) // 100
        for match in filter(None, map(_PARTIAL.fullmatch, names)):
            with contextlib.suppress(OSError), (folder / match.string).open("r+b") as file:
                if _is_abandoned(file, match["host"]):
                    os.unlink(file.name)


def _is_abandoned(file: IO[bytes], host: str) -> bool:
    idle = time.time() - os.fstat(file.fileno()).st_mtime > IDLE_SECONDS
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return idle and not isinstance(error, BlockingIOError)
    return idle or host == _HOST  # on some file systems a lock holds only on its own host
