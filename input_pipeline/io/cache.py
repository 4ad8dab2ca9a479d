"""Pieces of shards, fetched or unpacked, on local disk. Past a limit, those unused for longest make room."""

import collections
import contextlib
import functools
import hashlib
import logging
import os
import shutil
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from input_pipeline.errors import InputError
from input_pipeline.io import files

log = logging.getLogger(__name__)

GIGABYTES = 32


class Cache:
    """For many threads. Processes may share the folder: a piece that another removed is made again."""

    def __init__(self, folder: Path, limit: int) -> None:
        found = sorted(files.listing(folder).items(), key=lambda entry: entry[1].modified)
        self._sizes = collections.OrderedDict((name, stamp.size) for name, stamp in found if name[0] != ".")
        self._held = sum(self._sizes.values())
        self.folder, self.limit = folder, min(limit, (self._held + shutil.disk_usage(folder).free) // 2)
        self._lock = threading.Lock()
        self._making: weakref.WeakValueDictionary[str, threading.Semaphore] = weakref.WeakValueDictionary()
        self._made = self._served = 0
        self._warned = False

    def path(self, key: object) -> Path:
        return self.folder / hashlib.blake2b(repr(key).encode(), digest_size=16).hexdigest()

    @contextlib.contextmanager
    def open(self, key: object, make: Callable[[IO[bytes]], object]) -> Iterator[IO[bytes]]:
        """The piece, which stays readable even if it is removed meanwhile. One thread makes it while others wait."""
        name = self.path(key).name
        with self._lock:
            making = self._making.setdefault(name, threading.Semaphore())
        with contextlib.ExitStack() as stack:
            with making:
                try:
                    file = stack.enter_context((self.folder / name).open("rb"))
                except FileNotFoundError:
                    with files.atomic_write(self.folder / name, "the cached data") as partial:
                        make(partial)
                        file = stack.enter_context(open(partial.name, "rb"))
                        self._made += partial.tell()
                self._note(name, os.fstat(file.fileno()).st_size)
            yield file

    def read(self, key: object, make: Callable[[IO[bytes]], object], start: int, size: int) -> bytes:
        with self.open(key, make) as file:
            return os.pread(file.fileno(), size, start)

    def count_image(self, size: int) -> None:
        """Tells the user, once, when pieces are dropped before most of their images were used."""
        if not self._served:
            self._made = 0  # indexing serves no images
        self._served += size
        if self._made > max(2 * self.limit, 20 * self._served) and not self._warned:
            self._warned = True
            log.warning(
                "The %.3g GB cache in %s is too small for these shards, so they are read over and over. "
                "Raise LIT_JAX_CACHE_GB, or set LIT_JAX_CACHE to a larger disk.",
                self.limit / 1e9,
                self.folder,
            )

    def _note(self, name: str, size: int) -> None:
        with self._lock:
            self._held += size - self._sizes.pop(name, 0)
            self._sizes[name] = size
            while self._held > self.limit and len(self._sizes) > 1:
                oldest, freed = self._sizes.popitem(last=False)
                (self.folder / oldest).unlink(missing_ok=True)
                self._held -= freed


def shared() -> Cache:
    try:
        limit = int(float(os.environ.get("LIT_JAX_CACHE_GB", GIGABYTES)) * 1e9)
    except (ValueError, OverflowError):
        raise InputError(f"LIT_JAX_CACHE_GB must be a number of gigabytes, such as {GIGABYTES}.") from None
    with _opening:
        return _cache(files.cache_folder("pieces"), limit)


_cache, _opening = functools.cache(Cache), threading.Lock()
