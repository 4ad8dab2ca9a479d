"""Fills the embedding store: each image goes through a locked tower once."""

import dataclasses
import logging
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from input_pipeline.augment import Augmentation
from input_pipeline.dataset import ImageSet
from input_pipeline.embeddings import external
from input_pipeline.embeddings.store import Provenance, Store
from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax.config import AugmentConfig, DataConfig
from lit_jax.evaluation.images import Indices, run_tower
from lit_jax.formats import ImageTower, bundle
from lit_jax.inference import ImageEncoder
from lit_jax.models.layers import Compute
from lit_jax.runtime import hosts, progress
from lit_jax.training.workdir import check_shared

log = logging.getLogger(__name__)

SHARD_ROWS = 65_536
SHARD_SECONDS = 10.0  # what a kill may cost at first. It grows with the job, or slow machines would write many shards.


def obstacle(data: DataConfig, augment: AugmentConfig, locking: str) -> str | None:
    """The reason why a run's image embeddings cannot be precomputed, or None if they can."""
    if external.is_external(data.train):
        return "data.train holds the embeddings"
    if data.store == "off":
        return "data.store is off"
    if Augmentation(**dataclasses.asdict(augment)):
        return "augmentation changes the pictures"
    return None if locking[0] == "L" else f"locking={locking} trains the image tower"


def open_store(
    data: DataConfig, augment: AugmentConfig, locking: str, workdir: Path, tower: ImageTower
) -> Store | None:
    """Opens the run's store, or returns None if it can use none. Naming one in vain is an `InputError`."""
    if reason := obstacle(data, augment, locking):
        if data.store not in (None, "off"):
            raise InputError(f"The embedding store {data.store} cannot serve this run: {reason}.")
        return None
    return store_at(files.path(data.store or workdir / "store"), tower, data.store_dtype)


def open_teacher_store(
    data: DataConfig, augment: AugmentConfig, workdir: Path, tower: ImageTower, student: Store | None
) -> Store | None:
    """Opens the teacher's store, which is the student's if both have the same image tower."""
    if data.store == "off" or Augmentation(**dataclasses.asdict(augment)):
        return None
    store = store_at(workdir / "teacher_store", tower, data.store_dtype)
    return student if student is not None and student.provenance == store.provenance else store


def store_at(path: Path, tower: ImageTower, dtype: str) -> Store:
    """Opens the store of `tower`'s embeddings at `path`. One that another tower made is an `InputError`."""
    settings = (dataclasses.asdict(tower.spec), dataclasses.asdict(tower.preprocessing))
    defaults = {"tower": _defaults(tower.spec), "preprocessing": _defaults(tower.preprocessing)}
    return Store(path, Provenance(bundle.digest(tower.weights), *settings, tower.spec.width, dtype), defaults)


def _defaults(settings: Any) -> dict[str, Any]:
    """The defaults of a dataclass's fields, and of those of the dataclasses in it."""
    plain = {field.name: field.default for field in dataclasses.fields(settings)}
    nested = {name: _defaults(value) for name, value in vars(settings).items() if dataclasses.is_dataclass(value)}
    return {name: default for name, default in plain.items() if default is not dataclasses.MISSING} | nested


def fill(
    store: Store,
    tower: ImageTower,
    sources: Sequence[tuple[ImageSet, Indices]],
    precision: str,
    mesh: Mesh,
    kernels: str = "auto",
) -> None:
    """Embeds those of the given images that the store lacks. Each host takes a share, on its own devices."""
    encoder = ImageEncoder(tower, Compute.choose(precision, kernels=kernels), mesh)
    store.check_space(sum(len(_missing(store, *source)) for source in sources))
    if jax.process_count() > 1:
        check_shared(store.path)
    for images, wanted in sources:
        missing = _missing(store, images, wanted)
        if np.ptp(hosts.from_all_hosts(np.uint32(zlib.crc32(images.identities[missing])))):
            raise InputError(
                f"The hosts disagree on which pictures of {images.unreadable.source} to embed. "
                "They must all see the same files, at the same path."
            )
        if len(mine := hosts.my_share(missing)):
            _embed(store, encoder, images, mine)
        hosts.wait_for_all_hosts("embedded")
        store.refresh()
        failed = _missing(store, images, missing)
        for image in failed:
            images.unreadable.add(int(image), f"{images.name(image)}: unreadable")
        new = len(missing) - len(failed)
        present = int(np.sum(store.find(images.identities[wanted]) >= 0))
        log.info("%s: %d pictures embedded, %d already in the store.", images.unreadable.source, new, present - new)


def _missing(store: Store, images: ImageSet, wanted: Indices) -> Indices:
    identities = images.identities[wanted]
    return wanted[(store.find(identities) < 0) & identities.any(axis=1)]


def _embed(store: Store, encoder: ImageEncoder, images: ImageSet, chosen: Indices) -> None:
    held: list[tuple[np.ndarray, np.ndarray]] = []
    began = written = time.monotonic()

    def write() -> None:
        ids, features = map(np.concatenate, zip(*held, strict=True))
        held.clear()
        if len(ids):
            store.append(ids, features)

    try:
        with progress.bar("Embedding", len(chosen), "pictures") as bar:
            for batch, features, readable in run_tower(encoder, images, chosen):
                held.append((images.identities[batch[readable]], features[readable]))
                bar.update(len(batch))
                now = time.monotonic()
                if len(held) * len(batch) >= SHARD_ROWS or now - written > max(SHARD_SECONDS, (now - began) / 10):
                    write()
                    written = now
    finally:  # keep what is done, even on Ctrl-C
        if held:
            write()
