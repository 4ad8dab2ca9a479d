"""Files that take long to make and are the same each time: indexes, tokens and identities. Any may be deleted."""

import contextlib
import hashlib
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from input_pipeline.io import files


class DiskCache:
    """Files by key, in each of several folders. What one of them has is copied to the others."""

    def __init__(self, *folders: Path | None) -> None:
        self.folders = [folder for folder in folders if folder is not None]

    @classmethod
    def indexes(cls, also: Path | None) -> "DiskCache":
        """The machine's folder serves its later runs, and a workdir's serves a restart on fresh machines."""
        return cls(files.path(os.environ.get("LIT_JAX_INDEX") or files.cache_folder("index")), also)

    def find(self, key: object) -> Path | None:
        """A local path of the file, if it has been made."""
        paths = [folder / _name(key) for folder in self.folders]
        if not (found := [path for path in paths if path.exists()]):
            return None
        for path in paths[1:]:
            if path not in found:
                files.make_folder(path.parent)
                files.copy_file(found[0], path)
        return files.local(found[0])

    @contextlib.contextmanager
    def writing(self, key: object) -> Iterator[IO[bytes]]:
        files.make_folder(self.folders[0])
        with files.atomic_write(self.folders[0] / _name(key), "the index") as file:
            yield file

    def arrays(self, key: object, make: Callable[[], Sequence[np.ndarray]], reuse: bool = True) -> Sequence[np.ndarray]:
        """Flat arrays, mapped from their file. They are made anew if it is missing or damaged, or without `reuse`."""
        if reuse and (path := self.find(key)) and (found := _read(path)):
            return found
        made = make()
        if self.folders:
            lists = [pa.LargeListArray.from_arrays([0, len(array)], array) for array in made]
            batch = pa.record_batch(lists, [str(number) for number in range(len(made))])
            with self.writing(key) as file:
                with pa.ipc.new_file(file, batch.schema) as writer:
                    writer.write_batch(batch)
                file.flush()
                file.write(_checksum(np.memmap(file.name, mode="r")))
        return made

    def replace(self, key: object, arrays: Sequence[np.ndarray]) -> None:
        """Writes arrays over those of `key`, in every folder."""
        for folder in self.folders:
            DiskCache(folder).arrays(key, lambda: arrays, reuse=False)


def _name(key: object) -> str:
    return f"{hashlib.blake2b(repr(key).encode(errors='replace'), digest_size=16).hexdigest()}.arrow"


def _read(path: Path) -> list[np.ndarray] | None:
    content = pa.memory_map(str(path)).read_buffer()
    if len(content) < 4 or _checksum(content[:-4]) != content[-4:].to_pybytes():
        return None
    return [column.values.to_numpy() for column in pa.ipc.open_file(content[:-4]).get_batch(0).columns]


def _checksum(content: pa.Buffer | np.ndarray) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")  # type: ignore[arg-type]
