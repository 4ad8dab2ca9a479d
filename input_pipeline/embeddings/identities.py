"""Finding images by their identity, in time that grows as their number does."""

import numpy as np
from jaxtyping import Int, UInt64

from input_pipeline.io.columns import chunks, index_type

Identities = UInt64[np.ndarray, "images 2"]

_SCATTER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio


class Index:
    """A hash table with linear probing, in which a chunk of identities takes each step together."""

    def __init__(self, identities: Identities) -> None:
        self._identities = identities
        self._bits = len(identities).bit_length() + 1  # which leaves over half of the slots free
        index = index_type(len(identities))
        self._free = np.iinfo(index).max
        self._slots = np.full(1 << self._bits, self._free, index)  # each holds a row of `identities`, or is free
        for chunk in chunks(len(identities)):
            rows = np.arange(chunk.start, chunk.stop, dtype=index)
            slot = self._home(identities[chunk])
            while len(rows):
                free = self._slots[slot] == self._free
                np.minimum.at(self._slots, slot[free], rows[free])  # of several rows, the first gets the slot
                held = self._slots[slot]
                # A row tries the next slot, unless it got this one or an earlier row of its identity did.
                moving = np.flatnonzero(held != rows)
                is_repeat = self._holds(held[moving], identities.take(rows[moving], 0))
                moving = moving[~is_repeat]
                rows = rows[moving]
                slot = self._next(slot[moving])

    def find(self, wanted: Identities) -> Int[np.ndarray, " images"]:
        """Returns the first row that has each identity, or -1."""
        found = np.full(len(wanted), -1, self._slots.dtype)
        for chunk in chunks(len(wanted)):
            asking = np.arange(chunk.start, chunk.stop)
            slot = self._home(wanted[chunk])
            while len(asking):
                held = self._slots[slot]
                occupied = held != self._free  # a free slot ends the search
                asking, slot, held = asking[occupied], slot[occupied], held[occupied]
                hit = self._holds(held, wanted.take(asking, 0))
                found[asking[hit]] = held[hit]
                asking = asking[~hit]
                slot = self._next(slot[~hit])
        return found

    def _home(self, identities: Identities) -> Int[np.ndarray, " n"]:
        """Returns the slot that each identity tries first, by Fibonacci hashing."""
        scattered = (identities[:, 0] ^ identities[:, 1]) * _SCATTER
        return (scattered >> np.uint64(64 - self._bits)).astype(np.int64)

    def _next(self, slot: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        return (slot + 1) & (len(self._slots) - 1)

    def _holds(self, rows: Int[np.ndarray, " n"], identities: Identities) -> np.ndarray:
        """Says whether each of the rows has the identity beside it."""
        there = self._identities.take(rows, 0)
        return (there[:, 0] == identities[:, 0]) & (there[:, 1] == identities[:, 1])
