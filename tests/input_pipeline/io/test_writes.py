import errno
import os
import subprocess
import sys

import numpy as np
import pytest

from input_pipeline.io import cache, columns, files, writes
from tests import damage, toys


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EFBIG])
def test_lack_of_room_is_one_line_however_a_library_wraps_it(code):
    reason, wrapped = os.strerror(code), RuntimeError("saving failed")
    wrapped.__cause__ = OSError(code, reason)
    for error in (OSError(code, reason), ValueError(f"RESOURCE_EXHAUSTED:\n[OS error: {reason}]\n..."), wrapped):
        with pytest.raises(writes.StorageError) as caught, writes.writing("the checkpoint", "/run/7"):
            raise error
        assert (
            str(caught.value)
            == f"Cannot write the checkpoint /run/7: {reason}. Make room. The same command then resumes."
        )
    with pytest.raises(FileNotFoundError), writes.writing("the checkpoint", "/run/7"):
        raise FileNotFoundError


def test_the_cache_and_temporary_columns_name_the_variable_that_moves_them(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(columns, "IN_MEMORY", 10)
    with pytest.raises(writes.StorageError, match="set LIT_JAX_CACHE"), damage.file_size_limit(100):
        cache.shared().read("key", lambda file: file.write(bytes(200)), 0, 1)
    with pytest.raises(writes.StorageError, match="set TMPDIR"), damage.file_size_limit(100):
        columns.Numbers(np.uint8).add(np.zeros(200))
    assert not files.listing(tmp_path)


def test_the_next_write_clears_a_killed_writers_file_and_spares_a_living_ones(tmp_path):
    program = "import sys; from input_pipeline.io import files\n"
    program += "with files.atomic_write(files.path(sys.argv[1])): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": toys.ROOT}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path / "a"], **pipes) as writer:
        writer.stdout.readline()
        [partial] = tmp_path.iterdir()
        os.utime(partial, (0, 0))
        files.write_json(tmp_path / "b", 1)
        assert partial.exists()
        os.utime(partial)
        writer.kill()
    with files.atomic_write(tmp_path / "a"):
        files.write_json(tmp_path / "b", 2)
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_another_hosts_file_goes_only_once_it_is_idle(tmp_path):
    (partial := tmp_path / ".a.00000000-12345678.partial").touch()
    (users := tmp_path / ".a.partial").touch()
    files.write_json(tmp_path / "b", 1)
    assert partial.exists()
    for file in (partial, users):
        os.utime(file, (0, 0))
    files.write_json(tmp_path / "b", 1)
    assert users.exists() and not partial.exists()
