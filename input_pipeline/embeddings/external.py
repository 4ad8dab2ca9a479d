"""Embeddings that the user computed elsewhere, in place of images. They are read where they lie, as a store."""

import hashlib
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int

from input_pipeline.embeddings.identities import Identities
from input_pipeline.embeddings.store import Provenance, Store
from input_pipeline.errors import InputError, StorageError
from input_pipeline.images.decoding import ImageLike
from input_pipeline.io import files
from input_pipeline.pairs import ImageSet, NamedImages, sources_in

Matrix = Float[np.ndarray, "rows width"]


def is_external(source: str | None) -> bool:
    """True if a source names embeddings, and not images."""
    return _last_array(source) is not None


def width_of(source: str | None) -> int | None:
    """Returns the width of the embeddings that a source names, or None if it has images."""
    name = _last_array(source)
    if name is None:
        return None
    return open_matrix(files.path(name)).shape[1]


def _last_array(source: str | None) -> str | None:
    """Returns the .npy file that a mixture's last source names, without any @SPLIT."""
    last = (source or "").split("::")[-1].strip()
    match = re.fullmatch(r"(.*\.npy)(@[^/]+)?", last, re.IGNORECASE)
    if match is None:
        return None
    return match[1]


def open_matrix(path: Path) -> Matrix:
    """Maps an .npy file of floats [rows, width]. Anything else is an `InputError`."""
    try:
        matrix = np.lib.format.open_memmap(files.local(path), "r")  # which never unpickles
    except StorageError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
    except Exception as error:  # NumPy parses a header as Python, which can fail in many ways
        raise InputError(f"{path} is not a whole array of numbers, as numpy.save writes one: {error}") from None
    if matrix.ndim != 2 or matrix.dtype.kind != "f" or not matrix.size:
        raise InputError(
            f"{path} holds {matrix.dtype} {list(matrix.shape)}. Embeddings are floats, with a row for each image."
        )
    return np.asarray(matrix)


def checksum(path: Path, matrix: Matrix) -> bytes:
    """Returns the CRC-32 of the embeddings. A value that is not finite is an `InputError`."""
    crc = 0
    step = max(1, (1 << 22) // matrix.shape[1])
    for first in range(0, len(matrix), step):
        rows = np.ascontiguousarray(matrix[first : first + step])
        as_read = rows
        if rows.itemsize > 4:  # a run reads float32, in which a larger value overflows
            with np.errstate(over="ignore"):
                as_read = rows.astype(np.float32)
        finite = np.isfinite(as_read).all(axis=1)
        if not finite.all():
            raise InputError(
                f"{path}, row {first + finite.argmin():,} (from 0) has a value that is not finite. "
                "Embed that image again, or drop its row from the array and from the table."
            )
        crc = zlib.crc32(rows.data, crc)
    return crc.to_bytes(4, "little")


class ExternalEmbeddings(NamedImages):
    """An image set that holds embeddings and no pixels.

    An identity is a digest of the array and a row's number, so it leads to the embedding through any subset or mixture.
    """

    def __init__(self, path: Path, matrix: Matrix, names: pa.Array, rows: Int[np.ndarray, " images"]) -> None:
        super().__init__(str(path), names, max_unreadable=0)
        self.matrix = matrix
        self.checksum = checksum(path, matrix)
        content = self.checksum + repr(matrix.shape).encode() + matrix[0].tobytes()  # a copy has the same images
        self.number = np.frombuffer(hashlib.blake2b(content, digest_size=8).digest(), "<u8")[0]
        self.identities = np.stack([np.full(len(rows), self.number), rows.astype(np.uint64)], axis=1)

    def open(self, index: int) -> ImageLike:
        raise InputError(f"{self.unreadable.source} holds embeddings, and no images")

    def content(self, index: int) -> bytes:
        """Returns the bytes by which copies of an embedding are known, in any array and dtype."""
        row = self.identities[index, 1]
        return self.matrix[row].astype("<f4").tobytes()


def arrays_in(images: ImageSet) -> list[ExternalEmbeddings]:
    """Returns the arrays of embeddings behind a selection or mixture. One of real images has none."""
    return [source for source in sources_in(images) if isinstance(source, ExternalEmbeddings)]


def describe(images: ImageSet) -> str:
    """Says what a source holds: "images", or "embeddings of width 768"."""
    arrays = arrays_in(images)
    if not arrays:
        return "images"
    return f"embeddings of width {arrays[0].matrix.shape[1]}"


def store_of(images: ImageSet) -> Store:
    """Returns a read-only store of the embeddings that stand in for these images."""
    return _ExternalStore(arrays_in(images))


class _ExternalStore(Store):
    """A store in which each array is a shard."""

    def __init__(self, arrays: Sequence[ExternalEmbeddings]) -> None:
        self._arrays = arrays
        self._starts = np.cumsum([0, *(len(array.matrix) for array in arrays)])
        dtype = "float16" if all(array.matrix.itemsize == 2 for array in arrays) else "float32"
        self.provenance = Provenance("given", {}, {}, arrays[0].matrix.shape[1], dtype)

    def find(self, ids: Identities) -> Int[np.ndarray, " images"]:
        rows = np.full(len(ids), -1)
        for array, start in zip(self._arrays, self._starts, strict=False):
            here = ids[:, 0] == array.number
            rows[here] = start + ids[here, 1].astype(np.int64)
        return rows

    def _embeddings(self, number: int, rows: Int[np.ndarray, " n"]) -> Matrix:
        return self._arrays[number].matrix[rows]
