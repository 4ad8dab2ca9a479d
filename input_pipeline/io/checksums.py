"""Checksums of arrays. They detect accidental damage, not tampering. Their values are stored, so they never change."""

import functools
import hashlib
import math
import zlib
from collections.abc import Mapping

import numpy as np
from jaxtyping import Shaped, UInt64


def of_rows(rows: Shaped[np.ndarray, "n width"]) -> UInt64[np.ndarray, " n"]:
    """A checksum for each row: 1 plus the sum of its words, each times a fixed odd number, modulo 2^64.

    Odd numbers are invertible, so any change within one word shows. The 1 makes a zeroed row disagree with a zeroed
    checksum. NumPy does this several times as fast as a CRC of each row, and outside the interpreter's lock.
    """
    size = math.gcd(rows.shape[1] * rows.itemsize, 8)
    words = np.ascontiguousarray(rows).view(np.uint8).view(f"<u{size}")
    return np.einsum("nw,w->n", words, _multipliers(words.shape[1])) + np.uint64(1)


def of_arrays(arrays: Mapping[str, np.ndarray]) -> str:
    """The CRC-32 of named arrays, with their names, types and shapes."""
    crc = 0
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name} {array.dtype.str} {array.shape}".encode(), crc)
        crc = zlib.crc32(array.ravel().view(np.uint8).data, crc)
    return f"{crc:08x}"


def of_bytes(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"


@functools.cache
def _multipliers(count: int) -> UInt64[np.ndarray, " count"]:
    return np.frombuffer(hashlib.shake_128(b"lit_jax").digest(8 * count), "<u8") | np.uint64(1)
