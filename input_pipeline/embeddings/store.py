"""The embedding store: an image's identity -> the locked tower's output, before any head.

    store.json                  the format version, and the weights and preprocessing that made the store
    <shard>.embeddings.npy      [rows, width]
    <shard>.ids.npy             uint64 [rows, 2]; it appears last, so a shard that has it is whole

Shards are only ever added, under names that sort by age, so hosts and runs can share a store without locks.
A store in a bucket is read from local copies of its shards, each fetched when it is first needed.
"""

import dataclasses
import functools
import json
import resource
import shutil
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from input_pipeline.embeddings.identities import Identities, Index
from input_pipeline.errors import BucketError, InputError
from input_pipeline.io import files
from input_pipeline.io.columns import Numbers
from input_pipeline.io.files import atomic_write, read_versioned, write_json

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What decides an embedding. A store serves only runs that agree with it on all of this."""

    weights: str  # a digest
    tower: dict[str, Any]
    preprocessing: dict[str, Any]
    width: int
    dtype: str


class Store:
    def __init__(self, path: Path, provenance: Provenance) -> None:
        """Opens the store at `path`, which need not exist yet. Nothing is written before `append`."""
        self.path, self.provenance = path, provenance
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
            found = read_versioned(self.path / "store.json", FORMAT_VERSION)
            for name, wanted in json.loads(json.dumps(dataclasses.asdict(self.provenance))).items():
                if changes := _changes(name, found.get(name), wanted):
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
            ids, counts = Numbers(np.uint64), [0]
            for shard in shards:
                ids.add(self._map(shard, "ids"))
                counts.append(ids.count // 2)
            self._shards, self._starts, self._index = shards, np.array(counts), Index(ids.finish().reshape(-1, 2))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def find(self, ids: Identities) -> Int[np.ndarray, " images"]:
        """Each image's row until the next `refresh`, or -1."""
        return self._index.find(ids)

    def read(self, rows: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n width"]:
        """The embeddings at `rows`, and zeros for -1."""
        embeddings = np.zeros((len(rows), self.provenance.width), self.provenance.dtype)
        ascending = np.argsort(rows)
        bounds = np.searchsorted(rows[ascending], self._starts)
        for shard in np.flatnonzero(np.diff(bounds)).tolist():
            wanted = ascending[bounds[shard] : bounds[shard + 1]]
            embeddings[wanted] = self._embeddings(shard)[rows[wanted] - self._starts[shard]]
        return embeddings

    def _embeddings(self, shard: int) -> Float[np.ndarray, "rows width"]:
        return self._open(self._shards[shard], "embeddings")

    def check_space(self, images: int) -> None:
        needed = images * (self.provenance.width * np.dtype(self.provenance.dtype).itemsize + 16)
        remote = files.is_remote(self.path)
        folder = files.cache_folder("copies") if remote else self.path
        free = shutil.disk_usage(next(p for p in (folder, *folder.absolute().parents) if p.exists())).free
        if needed > free:
            raise InputError(
                f"Embedding {images:,} pictures needs {needed / 1e9:.1f} GB at {folder}, where {free / 1e9:.1f} "
                f"GB are free. Name another folder with {'LIT_JAX_CACHE' if remote else '--config.data.store'}."
            )

    def append(self, ids: Identities, embeddings: Float[np.ndarray, "images width"]) -> None:
        with np.errstate(over="ignore"):
            stored = embeddings.astype(self.provenance.dtype)
        if not np.isfinite(stored).all():
            raise InputError(
                f"The image tower's output is not finite in {self.provenance.dtype}. "
                "If its weights are sound, use a new store with --config.data.store_dtype=float32."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        self._check()
        if not (self.path / "store.json").exists():
            write_json(self.path / "store.json", {"format_version": FORMAT_VERSION, **vars(self.provenance)})
        shard = f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}"
        for name, array in ((f"{shard}.embeddings.npy", stored), (f"{shard}.ids.npy", ids)):
            with atomic_write(self.path / name) as file:
                np.save(file, array, allow_pickle=False)

    def _map(self, shard: str, part: str) -> np.ndarray:
        name = f"{shard}.{part}.npy"
        try:
            return np.asarray(np.load(files.local(self.path / name, self._stamps.get(name)), "r", allow_pickle=False))
        except BucketError:
            raise
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"A shard is damaged: {error}. Delete {self.path / shard}.* to embed it again.") from None


def _changes(name: str, found: Any, wanted: Any) -> str:
    """How a record differs. Fields that it lacks are newer than the store, and so cannot have affected it."""
    if isinstance(found, dict) and isinstance(wanted, dict):
        return ", ".join(filter(None, (_changes(key, found[key], wanted.get(key)) for key in found)))
    return "" if found == wanted else f"{name} {found} there, {wanted} here"
