"""Every model folder and export is written to a folder of its own first, and then moved to where it belongs."""

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from input_pipeline.errors import InputError, StorageError
from input_pipeline.io import files


@contextlib.contextmanager
def folder_for(target: Path, what: str) -> Iterator[Path]:
    """Yields an empty local folder in which to prepare `target`, and removes what is left of it afterwards.

    It lies beside a local target, so that its files can be renamed into place.

    Raises:
        StorageError: if the disk is full. Its message calls the target `what`.
    """
    if files.is_remote(target):
        with temporary_folder(what) as staged:
            yield staged
        return
    real = target.resolve()
    staged = real.with_name(f".{real.name}.partial")
    with files.writing(what, target):
        files.remove_folder(staged)  # what a killed process left
        staged.mkdir(parents=True)
        try:
            yield staged
        except StorageError as error:  # the user knows the target, not the staged file
            raise (error.__cause__ or error) from None
        finally:
            files.remove_folder(staged)


@contextlib.contextmanager
def temporary_folder(what: str) -> Iterator[Path]:
    """Yields an empty folder in which to prepare an upload."""
    with tempfile.TemporaryDirectory() as private, files.writing(what, private, "TMPDIR"):
        staged = Path(private) / "staged"
        staged.mkdir()
        yield staged


def deliver(staged: Path, target: Path, last: str) -> None:
    """Moves all that is staged to `target`, and replaces nothing there.

    A new local folder appears in one step. A folder that exists keeps its own mode and owner, and so is filled entry by
    entry, as a bucket is. There the file `last`, which marks the result as whole, comes after the others.
    """
    if not files.is_remote(target) and not target.exists():
        _follow_umask(staged)
        staged.rename(target.resolve())
        return
    names = sorted(entry.name for entry in staged.iterdir() if entry.name != last)
    names.append(last)
    for name in names:
        if (target / name).exists():
            raise InputError(f"{target / name} already exists. Name a new or empty folder.")
    for name in names:
        move(staged, target, name)


def move(staged: Path, target: Path, name: str) -> None:
    """Moves one staged file or folder into `target`. Readers see the old file of that name or the whole new one."""
    source = staged / name
    if not files.is_remote(target):
        _follow_umask(staged)
        try:
            os.replace(source, target / name)
            return
        except OSError as error:
            if error.errno != errno.EXDEV:  # a target that is a mount point takes only copies
                raise
    if source.is_dir():
        files.copy_folder(source, target / name)
    else:
        files.copy_file(source, target / name)


def _follow_umask(staged: Path) -> None:
    """Gives all in `staged` the mode of a plain new file or folder. safetensors and ONNX make theirs private."""
    folder_mode = stat.S_IMODE(staged.stat().st_mode)  # mkdir made it, so it shows the umask or the default ACL
    file_mode = folder_mode & 0o666
    for path in staged.rglob("*"):
        with contextlib.suppress(PermissionError):  # some file systems have no modes
            path.chmod(folder_mode if path.is_dir() else file_mode)
