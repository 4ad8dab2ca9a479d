"""Finding images by their identity, in time that grows as their number does."""

import numpy as np
from jaxtyping import Int, UInt64

from input_pipeline.io.columns import chunks, index_type

Identities = UInt64[np.ndarray, "images 2"]

_SCATTER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio


class Index:
    """A hash table with linear probing, in which a chunk of identities takes each step together."""

    def __init__(self, identities: Identities) -> None:
        self._identities, self._bits = identities, len(identities).bit_length() + 1
        self._free = np.iinfo(index := index_type(len(identities))).max
        self._slots = np.full(1 << self._bits, self._free, index)
        for chunk in chunks(len(identities)):
            rows, slot = np.arange(chunk.start, chunk.stop, dtype=index), self._home(identities[chunk])
            while len(rows):
                free = self._slots[slot] == self._free
                np.minimum.at(self._slots, slot[free], rows[free])
                held = self._slots[slot]
                moving = np.flatnonzero(held != rows)
                moving = moving[~self._holds(held[moving], identities.take(rows[moving], 0))]
                rows, slot = rows[moving], self._next(slot[moving])

    def find(self, wanted: Identities) -> Int[np.ndarray, " images"]:
        """The first row that has each identity, or -1."""
        found = np.full(len(wanted), -1, self._slots.dtype)
        for chunk in chunks(len(wanted)):
            asking, slot = np.arange(chunk.start, chunk.stop), self._home(wanted[chunk])
            while len(asking):
                held = self._slots[slot]
                asking, slot, held = (column[held != self._free] for column in (asking, slot, held))
                hit = self._holds(held, wanted.take(asking, 0))
                found[asking[hit]] = held[hit]
                asking, slot = asking[~hit], self._next(slot[~hit])
        return found

    def _home(self, identities: Identities) -> Int[np.ndarray, " n"]:
        return (((identities[:, 0] ^ identities[:, 1]) * _SCATTER) >> np.uint64(64 - self._bits)).astype(np.int64)

    def _next(self, slot: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        return (slot + 1) & (len(self._slots) - 1)

    def _holds(self, rows: Int[np.ndarray, " n"], identities: Identities) -> np.ndarray:
        there = self._identities.take(rows, 0)
        return (there[:, 0] == identities[:, 0]) & (there[:, 1] == identities[:, 1])
