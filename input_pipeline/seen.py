"""What a model remembers of its training images, so that no later score takes them for unseen data.

It is 64 bits of each image's content hash. No image or caption can be read from that, but whoever has an image's file
can tell whether it is among them. Of a large data set only the lowest hashes are kept, which are a uniform sample.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, UInt8, UInt64

from input_pipeline.contents import Contents
from input_pipeline.errors import InputError

FORMAT_VERSION = 1
MOST = 1 << 18  # hashes, which take 2 MB
HIGHEST = 2**64 - 1


@dataclasses.dataclass(frozen=True, eq=False)
class Seen:
    """A set of images. The default is the empty set.

    Attributes:
        hashes: Distinct and ascending.
        limit: Every image of the set whose hash is at most this is in `hashes`, and no other is.
    """

    hashes: UInt64[np.ndarray, " remembered"] = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))
    limit: int = HIGHEST

    @classmethod
    def of(cls, contents: Contents, total: int = 0) -> "Seen":
        """Remembers these images. Of one part of a set of `total`, it keeps only what the whole has room for."""
        limit = HIGHEST * MOST // max(total, MOST)
        return _sample(_hashes(contents[contents.any(axis=1)]), limit)

    @classmethod
    def union(cls, sets: Iterable["Seen"]) -> "Seen":
        every = [cls(), *sets]
        return _sample(np.concatenate([each.hashes for each in every]), min(each.limit for each in every))

    def __len__(self) -> int:
        return len(self.hashes)

    @property
    def is_complete(self) -> bool:
        return self.limit == HIGHEST

    @property
    def fraction(self) -> float:
        """The fraction of the set that is remembered."""
        return self.limit / HIGHEST

    def holds(self, contents: Contents) -> Bool[np.ndarray, " images"]:
        """Which images are known to be in the set. A sample finds about `fraction` of those that are."""
        return np.isin(_hashes(contents), self.hashes) & contents.any(axis=1)

    def to_bytes(self) -> UInt8[np.ndarray, " bytes"]:
        """Little-endian 64-bit words: the format version, the limit, and the hashes."""
        header = np.array([FORMAT_VERSION, self.limit], np.uint64)
        return np.concatenate([header, self.hashes]).astype("<u8").view(np.uint8)

    @classmethod
    def from_bytes(cls, stored: UInt8[np.ndarray, " bytes"] | None, owner: object) -> "Seen":
        """Reads what `to_bytes` gave. None, as in a model that has no record, is the empty set.

        Raises:
            InputError: if it is damaged or in a newer format. The message names `owner`.
        """
        if stored is None:
            return cls()
        if stored.size < 16 or stored.size % 8:
            raise InputError(f"The record of the training images of {owner} is damaged.")
        words = np.frombuffer(stored.tobytes(), "<u8")
        if words[0] != FORMAT_VERSION:
            raise InputError(f"The record of the training images of {owner} needs a newer lit_jax.")
        return _sample(words[2:], int(words[1]))


def _hashes(contents: Contents) -> UInt64[np.ndarray, " images"]:
    """The second word, because the first decides the held-out split, and the sample must not depend on that."""
    return contents[:, 1]


def _sample(hashes: UInt64[np.ndarray, " images"], limit: int) -> Seen:
    distinct = np.unique(hashes[hashes <= np.uint64(limit)])
    if len(distinct) > MOST:
        return Seen(distinct[:MOST].copy(), int(distinct[MOST - 1]))
    return Seen(distinct, limit)
