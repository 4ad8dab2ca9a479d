"""Fills the embedding store: each image or caption goes through a locked tower once (`_embed`), on one of the hosts."""

import dataclasses
import functools
import hashlib
import logging
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from input_pipeline.embeddings import external
from input_pipeline.embeddings.captions import Captions
from input_pipeline.embeddings.store import CAPTIONS, Provenance, Share, Store
from input_pipeline.errors import InputError
from input_pipeline.images.augment import Augmentation
from input_pipeline.io import files
from input_pipeline.io.disk_cache import DiskCache
from input_pipeline.lanes import Lanes
from input_pipeline.pairs import ImageSet, Indices, strings
from lit_jax import sharding
from lit_jax.config import AugmentConfig, Config, DataConfig
from lit_jax.evaluation.images import run_tower
from lit_jax.formats import ImageTower, TextTower, bundle
from lit_jax.inference import encoders
from lit_jax.model import ImageEncoder
from lit_jax.models.layers import Compute
from lit_jax.runtime import hosts, progress
from lit_jax.training.resuming import fingerprint
from lit_jax.workdir import Workdir

log = logging.getLogger(__name__)

FEW_MISSING = 0.05  # of a host's images: these are embedded sooner than they are looked for in all other lanes
SHARD_ROWS, SHARD_BYTES = 65_536, 1 << 27
SHARD_SECONDS = 10.0  # what a kill may cost at first. It grows with the job, or slow machines would write many shards.
CAPTIONS_AT_ONCE = 1024  # on a device. They are packed together.

Embedded = Iterator[tuple[Indices, np.ndarray, np.ndarray]]  # batches of numbers, their features, and which were read
Embed = Callable[[Any, Indices], Embedded]


def obstacle(data: DataConfig, augment: AugmentConfig, locking: str) -> str | None:
    """The reason why a run's image embeddings cannot be precomputed, or None if they can."""
    if external.is_external(data.train):
        return "data.train holds the embeddings"
    if data.store == "off":
        return "data.store is off"
    if Augmentation(**dataclasses.asdict(augment)):
        return "augmentation changes the images"
    return None if locking[0] == "L" else f"locking={locking} trains the image tower"


def stores_captions(config: Config) -> bool:
    """True if a run's text embeddings can be precomputed."""
    return config.locking[1] == "L" and config.data.store != "off" and not config.text.random_windows


def folder(data: DataConfig, workdir: Path) -> Path:
    return files.path(data.store or Workdir(workdir).store)


def open_store(
    data: DataConfig, augment: AugmentConfig, locking: str, workdir: Path, tower: ImageTower, share: Share | None = None
) -> Store | None:
    """Opens the run's store, or returns None if it can use none. Naming one in vain is an `InputError`."""
    if reason := obstacle(data, augment, locking):
        if data.store not in (None, "off") and locking[1] != "L":
            raise InputError(f"The embedding store {data.store} cannot serve this run: {reason}.")
        return None
    return store_at(folder(data, workdir), tower, data.store_dtype, share)


def store_at(path: Path, tower: ImageTower, dtype: str, share: Share | None = None) -> Store:
    """Opens the store of `tower`'s embeddings at `path`. One that another tower made is an `InputError`."""
    settings = (dataclasses.asdict(tower.spec), dataclasses.asdict(tower.preprocessing))
    defaults = {"tower": _defaults(tower.spec), "preprocessing": _defaults(tower.preprocessing)}
    return Store(path, Provenance(bundle.digest(tower.weights), *settings, tower.spec.width, dtype), defaults, share)


def caption_store_in(path: Path, tower: TextTower, dtype: str, share: Share | None = None) -> Store:
    """Opens the store of a text tower's embeddings. Each tower has its own, within the image store at `path`."""
    weights, tokenizer = bundle.digest(tower.weights), tower.tokenizer
    vocabulary = hashlib.sha256(tokenizer.vocabulary.to_bytes()).hexdigest()
    settings = (dataclasses.asdict(tower.spec), dataclasses.asdict(tokenizer.framing) | {"vocabulary": vocabulary})
    provenance = Provenance(weights, *settings, tower.spec.width, dtype)
    return Store(path / f"{CAPTIONS}{fingerprint(provenance)[:12]}", provenance, share=share)


def _defaults(settings: Any) -> dict[str, Any]:
    """The defaults of a dataclass's fields, and of those of the dataclasses in it."""
    plain = {field.name: field.default for field in dataclasses.fields(settings)}
    nested = {name: _defaults(value) for name, value in vars(settings).items() if dataclasses.is_dataclass(value)}
    return {name: default for name, default in plain.items() if default is not dataclasses.MISSING} | nested


def fill(
    store: Store,
    tower: ImageTower | TextTower,
    sources: Sequence[tuple[ImageSet, Indices]],
    precision: str,
    mesh: Mesh,
    kernels: str = "auto",
    lanes: Lanes | None = None,
) -> None:
    """Embeds those of the given images or `Captions` that the store lacks. Each host takes a share, on its own devices.

    With `lanes`, the first sources are this host's lanes. All hosts must have the others.
    """
    compute, host = Compute.choose(precision, kernels=kernels), hosts.this()
    if isinstance(tower, ImageTower):
        encoder: Embed = functools.partial(run_tower, ImageEncoder(tower, compute, mesh))
    else:
        encoder = functools.partial(_run_text_tower, tower, compute, sharding.local_mesh(mesh))
    own = len(lanes.mine) if lanes else 0
    rounds = [(sources[:own], lanes)] if lanes else []
    rounds += [([source], Lanes(host=host)) for source in sources[own:]]
    missing = sum(len(_missing(store, *source)) for source in sources)
    if lanes and lanes.count > 1 and missing > FEW_MISSING * sum(len(wanted) for _, wanted in sources):
        store.refresh(all_lanes=True)
    everywhere = sum(sum(each.gather([len(_missing(store, *x)) for x in some])) for some, each in rounds)
    store.check_space(everywhere, "pictures" if isinstance(tower, ImageTower) else "captions")
    if host.count > 1:
        hosts.check_shared(store.path)
    for some, each in rounds:
        _fill_lanes(store, encoder, some, each)


def _run_text_tower(tower: TextTower, compute: Compute, mesh: Mesh, captions: Captions, chosen: Indices) -> Embedded:
    tower, size = (
        dataclasses.replace(tower, weights=sharding.replicate(tower.weights, mesh)),
        CAPTIONS_AT_ONCE * mesh.size,
    )
    for batch in (chosen[first : first + size] for first in range(0, len(chosen), size)):
        texts = list(strings(captions.names.take(batch)))
        yield batch, encoders.encode_texts(tower, texts, compute, mesh), np.ones(len(batch), bool)


def _unit(inputs: ImageSet) -> str:
    return "captions" if isinstance(inputs, Captions) else "pictures"


def _fill_lanes(store: Store, encoder: Embed, sources: Sequence[tuple[ImageSet, Indices]], lanes: Lanes) -> None:
    source, kept = sources[0][0].unreadable.source, DiskCache(lanes.kept)
    missing = _missing_on_any_host(store, sources, lanes)
    for lane, (images, _), chosen in zip(lanes.mine, sources, missing, strict=True):
        mine = np.array_split(chosen, len(lane.hosts))[lane.hosts.index(lanes.host.index)]
        if len(mine) and not (lanes.unchanged and kept.find(_key(images, chosen))):  # these very ones failed before
            _embed(store, encoder, images, mine, lane.tag)
    lanes.host.gather("embedded")
    store.refresh()

    counts = []
    for (images, wanted), chosen in zip(sources, missing, strict=True):
        if len(failed := _missing(store, images, chosen)):
            for image in failed:
                images.unreadable.add(int(image), f"{images.name(image)}: unreadable")
            kept.arrays(_key(images, failed), lambda: [np.zeros(0)])
        new = len(chosen) - len(failed)
        counts.append((new, int(np.sum(store.find(images.identities[wanted]) >= 0)) - new))
    new, old = np.sum(lanes.gather(counts), axis=0)
    log.info("%s: %d %s embedded, %d already in the store.", source, new, _unit(sources[0][0]), old)


def _missing_on_any_host(store: Store, sources: Sequence[tuple[ImageSet, Indices]], lanes: Lanes) -> list[Indices]:
    """For each lane, the images that one of its hosts cannot find. Each sees only some of the store's shards."""
    lacking = [np.packbits(np.isin(wanted, _missing(store, images, wanted))) for images, wanted in sources]
    told = zip(lanes.mine, sources, lacking, strict=True)
    answers = lanes.host.gather({x.tag: (_key(*source), zlib.compress(bits.data).hex()) for x, source, bits in told})
    found = []
    for lane, (images, wanted) in zip(lanes.mine, sources, strict=True):
        keys, texts = zip(*(answers[host][lane.tag] for host in lane.hosts), strict=True)
        if len(set(keys)) > 1:
            raise InputError(
                f"The hosts disagree on which images of {images.unreadable.source} to embed. "
                "They must all see the same files, at the same path."
            )
        bits = np.bitwise_or.reduce([np.frombuffer(zlib.decompress(bytes.fromhex(x)), np.uint8) for x in texts])
        found.append(wanted[np.unpackbits(bits, count=len(wanted)).astype(bool)])
    return found


def _key(images: ImageSet, chosen: Indices) -> str:
    return hashlib.sha256(images.identities[chosen]).hexdigest()


def _missing(store: Store, images: ImageSet, wanted: Indices) -> Indices:
    identities = images.identities[wanted]
    return wanted[(store.find(identities) < 0) & identities.any(axis=1)]


def _embed(store: Store, encoder: Embed, images: ImageSet, chosen: Indices, lane: str) -> None:
    held: list[tuple[np.ndarray, np.ndarray]] = []
    most = min(SHARD_ROWS, SHARD_BYTES // store.provenance.row_bytes)
    began = written = time.monotonic()

    def write() -> None:
        ids, features = map(np.concatenate, zip(*held, strict=True))
        held.clear()
        if len(ids):
            store.append(ids, features, lane)

    try:
        with progress.bar("Embedding", len(chosen), _unit(images)) as bar:
            for batch, features, readable in encoder(images, chosen):
                held.append((images.identities[batch[readable]], features[readable]))
                bar.update(len(batch))
                now = time.monotonic()
                if len(held) * len(batch) >= most or now - written > max(SHARD_SECONDS, (now - began) / 10):
                    write()
                    written = now
    finally:  # keep what is done, even on Ctrl-C
        if held:
            write()
