"""Fills an embedding store: each image or caption that it lacks is embedded once, on one of the hosts."""

import hashlib
import logging
import time
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Float

from input_pipeline.embeddings.store import Store
from input_pipeline.embeddings.wanted import Part, Wanted
from input_pipeline.errors import InputError
from input_pipeline.io.disk_cache import DiskCache
from input_pipeline.pairs import ImageSet, Indices

log = logging.getLogger(__name__)

FEW_MISSING = 0.05  # of a host's inputs: so few are embedded sooner than they are looked for in all other lanes
SHARD_ROWS = 65_536
SHARD_BYTES = 1 << 27
SHARD_SECONDS = 10.0  # what a kill may cost at first. It grows with the job, or slow machines would write many shards.

# Batches of the inputs' numbers, their features, and which of them could be read.
Batches = Iterator[tuple[Indices, Float[np.ndarray, "n width"], Bool[np.ndarray, " n"]]]
Embed = Callable[[ImageSet, Indices], Batches]


class OutOfTime(Exception):
    """The deadline passed before everything was embedded. What was done is in the store."""


def count_missing(store: Store, sources: Sequence[Wanted]) -> int:
    """Returns how many inputs the store lacks, over all hosts."""
    store.refresh()
    parts = [part for source in sources for part in source.parts]
    missing_here = sum(len(_missing(store, part)) for part in parts)
    wanted_here = sum(len(part.chosen) for part in parts)
    if missing_here > FEW_MISSING * wanted_here:
        store.refresh(all_lanes=True)  # a run with other lanes may have embedded them
    return sum(source.total([len(_missing(store, part)) for part in source.parts]) for source in sources)


def fill(store: Store, embed: Embed, source: Wanted, unit: str, deadline: float | None = None) -> None:
    """Embeds those of a source's inputs that the store lacks. All hosts must call this, and each does a part.

    Args:
        store: The store to add to.
        embed: Runs the tower on some of a set of inputs.
        source: The inputs.
        unit: What to call them in the log.
        deadline: When to give up, by `time.monotonic`.

    Raises:
        OutOfTime: The deadline passed on one of the hosts.
    """
    failures = DiskCache(source.lanes.cache)
    missing = _missing_on_any_host(store, source)
    in_time = True
    for lane, part in zip(source.lanes.mine, missing, strict=True):
        failed_before = source.lanes.unchanged and failures.find(_digest(part))
        mine = lane.my_part(part.chosen)
        if in_time and len(mine) and not failed_before:
            in_time = _embed(store, embed, Part(part.inputs, mine), lane.tag, deadline)
    all_in_time = all(source.lanes.host.gather(in_time))  # which also waits for the other hosts' shards
    store.refresh()
    if not all_in_time:
        raise OutOfTime

    new_counts = []
    for part in missing:
        failed = _missing(store, part)
        _record_failures(Part(part.inputs, failed), failures)
        new_counts.append(len(part.chosen) - len(failed))
    new = source.total(new_counts)
    stored = source.total([_count_stored(store, part) for part in source.parts])
    log.info("%s: %d %s embedded, %d already in the store.", source.source, new, unit, stored - new)


def _missing(store: Store, part: Part) -> Indices:
    """Returns the chosen inputs that the store lacks. A file that does not exist has no identity, and is left out."""
    identities = part.inputs.identities[part.chosen]
    return part.chosen[(store.find(identities) < 0) & identities.any(axis=1)]


def _count_stored(store: Store, part: Part) -> int:
    rows = store.find(part.inputs.identities[part.chosen])
    return int(np.count_nonzero(rows >= 0))


def _missing_on_any_host(store: Store, source: Wanted) -> list[Part]:
    """Returns the inputs of each lane that one of its hosts cannot find. Each sees only some of the store's shards."""
    lanes = list(zip(source.lanes.mine, source.parts, strict=True))
    message = {}
    for lane, part in lanes:
        lacking = np.isin(part.chosen, _missing(store, part))
        message[lane.tag] = {"inputs": _digest(part), "lacking": _mask_to_text(lacking)}
    messages = source.lanes.host.gather(message)

    missing = []
    for lane, part in lanes:
        lacking = np.zeros(len(part.chosen), bool)
        for host in lane.hosts:
            theirs = messages[host][lane.tag]
            if theirs["inputs"] != message[lane.tag]["inputs"]:
                raise InputError(
                    f"The hosts disagree on which images of {source.source} to embed. "
                    "They must all see the same files, at the same path."
                )
            lacking |= _mask_from_text(theirs["lacking"], len(lacking))
        missing.append(Part(part.inputs, part.chosen[lacking]))
    return missing


def _mask_to_text(mask: Bool[np.ndarray, " n"]) -> str:
    return zlib.compress(np.packbits(mask).data).hex()


def _mask_from_text(text: str, length: int) -> Bool[np.ndarray, " n"]:
    bits = np.frombuffer(zlib.decompress(bytes.fromhex(text)), np.uint8)
    return np.unpackbits(bits, count=length).astype(bool)


def _digest(part: Part) -> str:
    return hashlib.sha256(part.inputs.identities[part.chosen]).hexdigest()


def _record_failures(failed: Part, cache: DiskCache) -> None:
    """Counts the images that some host could not read, and notes them for a restart under `data.unchanged`."""
    if not len(failed.chosen):
        return
    images = failed.inputs
    for image in failed.chosen.tolist():
        images.unreadable.add(image, f"{images.name(image)}: unreadable")
    cache.arrays(_digest(failed), lambda: [np.zeros(0)])


def _embed(store: Store, embed: Embed, part: Part, tag: str, deadline: float | None) -> bool:
    """Embeds a part into new shards. Returns False if the deadline passed first."""
    writer = _ShardWriter(store, tag)
    remaining = len(part.chosen)
    try:
        for numbers, features, readable in embed(part.inputs, part.chosen):
            writer.add(part.inputs.identities[numbers[readable]], features[readable])
            remaining -= len(numbers)
            if remaining and deadline is not None and time.monotonic() > deadline:
                return False
    finally:  # keep what is done, even on Ctrl-C
        writer.flush()
    return True


class _ShardWriter:
    """Collects embeddings, and writes them as a shard when they are many or have waited long."""

    def __init__(self, store: Store, tag: str) -> None:
        self._store = store
        self._tag = tag
        self._most_rows = min(SHARD_ROWS, SHARD_BYTES // store.provenance.row_bytes)
        self._identities: list[np.ndarray] = []
        self._features: list[np.ndarray] = []
        self._rows = 0
        self._began = self._last_written = time.monotonic()

    def add(self, identities: np.ndarray, features: Float[np.ndarray, "n width"]) -> None:
        self._identities.append(identities)
        self._features.append(features)
        self._rows += len(identities)
        now = time.monotonic()
        longest_wait = max(SHARD_SECONDS, (now - self._began) / 10)
        if self._rows >= self._most_rows or now - self._last_written > longest_wait:
            self.flush()

    def flush(self) -> None:
        identities, features, rows = self._identities, self._features, self._rows
        self._identities, self._features, self._rows = [], [], 0  # first, so that a failed write is not made again
        if rows:
            self._store.append(np.concatenate(identities), np.concatenate(features), self._tag)
        self._last_written = time.monotonic()
