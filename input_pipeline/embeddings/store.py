"""The embedding store: an image's identity -> the locked tower's output, before any head.

    store.json                  the format version, and the weights and preprocessing that made the store
    <shard>.embeddings.npy      [rows, width]
    <shard>.ids.npy             uint64 [rows, 2], and then a second array: a checksum of each row of embeddings

The ids appear last, so a shard that has them is whole. A shard's name ends in the checksum of that file, which is
verified on opening. A row is verified whenever it is read. Shards of the first release have no checksums.

Shards are only ever added, under names that sort by age, so hosts and runs can share a store without locks.
A store in a bucket is read from local copies of its shards, each fetched when it is first needed.
"""

import contextlib
import dataclasses
import functools
import io
import json
import resource
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int, UInt64

from input_pipeline.embeddings.identities import Identities, Index
from input_pipeline.errors import InputError, StorageError
from input_pipeline.io import checksums, files
from input_pipeline.io.columns import Numbers

FORMAT_VERSION = 1
_UNCHECKED = 0  # in place of a row's checksum


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What decides an embedding. A store serves only runs that agree with it on all of this."""

    weights: str  # a digest
    tower: dict[str, Any]
    preprocessing: dict[str, Any]
    width: int
    dtype: str


class Store:
    """An append-only folder of embeddings, which are looked up by their images' identities."""

    _checksums: UInt64[np.ndarray, " rows"] | None = None

    def __init__(self, path: Path, provenance: Provenance, defaults: dict[str, Any] | None = None) -> None:
        """Opens the store at `path`, which need not exist yet. Nothing is written before `append`.

        Args:
            path: a local or gs:// folder.
            provenance: what the store must have been made with.
            defaults: nested like `provenance`. A store that is older than a setting was made with its default.

        Raises:
            InputError: if `path` is something else, was made otherwise, or has damaged ids.
        """
        self.path, self.provenance, self._defaults = path, provenance, defaults or {}
        self._check()
        # Each map holds a file descriptor.
        self._open = functools.lru_cache(min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3, 8192))(self._map)
        self._shards: list[str] = []
        self._starts, self._index = np.zeros(1, int), Index(np.zeros((0, 2), np.uint64))
        self.refresh()

    def _check(self) -> None:
        # Listed first, because another host may be making the store just now.
        occupied = self.path.is_file() or any(not file.name.startswith(".") for file in self.path.glob("*"))
        if (self.path / "store.json").exists():
            found = files.read_versioned(self.path / "store.json", FORMAT_VERSION)
            wanted, defaults = json.loads(json.dumps([dataclasses.asdict(self.provenance), self._defaults]))
            for name in wanted:
                if changes := _changes(name, found.get(name), wanted[name], defaults.get(name)):
                    raise InputError(
                        f"The embedding store {self.path} was made with other {name}: {changes}. "
                        "Name another folder with --config.data.store, or delete this one."
                    )
        elif occupied:
            raise InputError(f"{self.path} is not an embedding store. Name a new folder with --config.data.store.")

    def refresh(self) -> None:
        """Takes in the shards that have been added since opening."""
        self._stamps = files.listing(self.path, recursive=False)
        shards = sorted(name.removesuffix(".ids.npy") for name in self._stamps if name.endswith(".ids.npy"))
        if shards != self._shards:
            ids, sums, counts = Numbers(np.uint64), Numbers(np.uint64), [0]
            for shard in shards:
                for column, values in zip((ids, sums), self._read_ids(shard), strict=True):
                    column.add(values)
                counts.append(sums.count)
            self._shards, self._starts, self._checksums = shards, np.array(counts), sums.finish()
            self._index = Index(ids.finish().reshape(-1, 2))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def find(self, ids: Identities) -> Int[np.ndarray, " images"]:
        """Each image's row until the next `refresh`, or -1."""
        return self._index.find(ids)

    def read(self, rows: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n width"]:
        """The embeddings at `rows`, and zeros for -1. A damaged row is an `InputError` that names its shard."""
        embeddings = np.zeros((len(rows), self.provenance.width), self.provenance.dtype)
        ascending = np.argsort(rows)
        bounds = np.searchsorted(rows[ascending], self._starts)
        for shard in np.flatnonzero(np.diff(bounds)).tolist():
            wanted = ascending[bounds[shard] : bounds[shard + 1]]
            embeddings[wanted] = self._embeddings(shard)[rows[wanted] - self._starts[shard]]
        if self._checksums is not None:
            expected = self._checksums[rows]
            wrong = (checksums.of_rows(embeddings) != expected) & (expected != _UNCHECKED) & (rows >= 0)
            if wrong.any():
                shard = int(self._starts.searchsorted(rows[wrong][0], "right")) - 1
                raise self._damaged(self._shards[shard], "an embedding does not match its checksum")
        return embeddings

    def _embeddings(self, shard: int) -> Float[np.ndarray, "rows width"]:
        return self._open(self._shards[shard], int(self._starts[shard + 1] - self._starts[shard]))

    def check_space(self, images: int) -> None:
        """Refuses at once if the disk cannot take this many more images."""
        needed = images * (self.provenance.width * np.dtype(self.provenance.dtype).itemsize + 24)
        remote = files.is_remote(self.path)
        folder = files.cache_folder("copies") if remote else self.path
        free = shutil.disk_usage(next(p for p in (folder, *folder.absolute().parents) if p.exists())).free
        if needed > free:
            raise InputError(
                f"Embedding {images:,} pictures needs {needed / 1e9:.1f} GB at {folder}, where {free / 1e9:.1f} "
                f"GB are free. Name another folder with {'LIT_JAX_CACHE' if remote else '--config.data.store'}."
            )

    def append(self, ids: Identities, embeddings: Float[np.ndarray, "images width"]) -> None:
        """Writes a new shard, which `find` knows after the next `refresh`."""
        with np.errstate(over="ignore"):
            stored = embeddings.astype(self.provenance.dtype, order="C")
        if not np.isfinite(stored).all():
            raise InputError(
                f"The image tower's output is not finite in {self.provenance.dtype}. "
                "If its weights are sound, use a new store with --config.data.store_dtype=float32."
            )
        files.make_folder(self.path)
        self._check()
        if not (self.path / "store.json").exists():
            files.write_json(self.path / "store.json", {"format_version": FORMAT_VERSION, **vars(self.provenance)})
        table = _npy(ids, checksums.of_rows(stored))
        shard = f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}-{checksums.of_bytes(table)}"
        for part, content in (("embeddings", _npy(stored)), ("ids", table)):
            with files.atomic_write(self.path / f"{shard}.{part}.npy", "the embedding store's shard") as file:
                file.write(content)

    def _read_ids(self, shard: str) -> tuple[Identities, UInt64[np.ndarray, " rows"]]:
        with self._reading(shard, "ids") as path:
            file, checksum = io.BytesIO(path.read_bytes()), shard.split("-")[2:]
            if checksum not in ([], [checksums.of_bytes(file.getvalue())]):
                raise ValueError("its ids do not match their checksum")
            ids = np.load(file, allow_pickle=False)
            return ids, np.load(file, allow_pickle=False) if checksum else np.full(len(ids), _UNCHECKED, np.uint64)

    def _map(self, shard: str, rows: int) -> Float[np.ndarray, "rows width"]:
        with self._reading(shard, "embeddings") as path:
            embeddings = np.asarray(np.lib.format.open_memmap(path, "r"))
            if (embeddings.shape, embeddings.dtype) != ((rows, self.provenance.width), self.provenance.dtype):
                raise ValueError(f"it holds {embeddings.dtype} {list(embeddings.shape)} for {rows} images")
            return embeddings

    @contextlib.contextmanager
    def _reading(self, shard: str, part: str) -> Iterator[Path]:
        name = f"{shard}.{part}.npy"
        try:
            yield files.local(self.path / name, self._stamps.get(name))
        except (StorageError, PermissionError):
            raise
        except Exception as error:  # NumPy parses a header as Python, which can fail in many ways
            raise self._damaged(shard, error) from None

    def _damaged(self, shard: str, reason: object) -> InputError:
        advice = f"Delete {self.path / shard}.* and run the same command, which embeds its images again."
        if files.is_remote(self.path):
            advice += f" If only the local copy is at fault, deleting {files.cache_folder('copies')} is enough."
        return InputError(f"A shard of the embedding store is damaged: {reason}. {advice}")


def _npy(*arrays: np.ndarray) -> bytes:
    """Arrays as NumPy saves them. Saving straight into a file would lose the reason for a failed write."""
    file = io.BytesIO()
    for array in arrays:
        np.save(file, array, allow_pickle=False)
    return file.getvalue()


def _changes(name: str, found: Any, wanted: Any, defaults: Any) -> str:
    """The differences between two records, in words."""
    if isinstance(found, dict) and isinstance(wanted, dict):
        defaults = defaults if isinstance(defaults, dict) else {}
        found = {key: defaults.get(key) for key in wanted} | found
        return ", ".join(filter(None, (_changes(key, found[key], wanted.get(key), defaults.get(key)) for key in found)))
    return "" if found == wanted else f"{name} {found} there, {wanted} here"
