"""Columns of millions of rows. Large ones live in mapped temporary files, which the system can page out."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from jaxtyping import Int, UInt8

from input_pipeline.io.writes import writing

CHUNK = 1 << 17  # rows that are worked on at once
IN_MEMORY = 1 << 24  # bytes


def chunks(count: int) -> Iterator[slice]:
    return (slice(first, min(first + CHUNK, count)) for first in range(0, count, CHUNK))


def index_type(count: int) -> type[np.signedinteger]:
    """The narrower of int32 and int64 that holds `count` and more."""
    return np.int32 if count < 2**31 - 1 else np.int64


class Numbers:
    """An array that is written once, piece by piece."""

    def __init__(self, dtype: npt.DTypeLike) -> None:
        self.dtype, self.count = np.dtype(dtype), 0
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115

    def __del__(self) -> None:
        with contextlib.suppress(OSError):  # a full disk, which `add` has reported
            self._file.close()

    def add(self, values: npt.ArrayLike) -> None:
        array = np.ascontiguousarray(values, self.dtype)
        with writing("a temporary file in", tempfile.gettempdir(), "TMPDIR"):
            self._file.write(array.data)
            self._file.flush()
        self.count += array.size

    def finish(self) -> np.ndarray:
        with self._file as file:
            if file.tell() > IN_MEMORY:
                return np.asarray(np.memmap(file, self.dtype, "r"))
            file.seek(0)
            return np.frombuffer(file.read(), self.dtype)


class Strings:
    """The same for text, which holds no nulls."""

    def __init__(self) -> None:
        self._bytes, self._offsets = Numbers(np.uint8), Numbers(np.int64)
        self._offsets.add([0])

    def __len__(self) -> int:
        return self._offsets.count - 1

    def add(self, texts: pa.Array | pa.ChunkedArray | Sequence[str]) -> None:
        content, offsets = buffers(texts if isinstance(texts, pa.Array | pa.ChunkedArray) else as_text(texts))
        self._offsets.add(offsets[1:] + self._bytes.count)
        self._bytes.add(content)

    def is_blank(self) -> bool:
        """True if every text so far is empty."""
        return not self._bytes.count

    def finish(self) -> pa.Array:
        return pa.LargeStringArray.from_buffers(
            len(self), pa.py_buffer(self._offsets.finish()), pa.py_buffer(self._bytes.finish())
        )


def as_text(texts: Iterable[str]) -> pa.Array:
    return pa.array(texts, pa.large_string())


def buffers(texts: pa.Array | pa.ChunkedArray) -> tuple[UInt8[np.ndarray, " bytes"], Int[np.ndarray, " texts+1"]]:
    """The texts end to end in UTF-8, and where each starts."""
    if not len(texts):
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    texts = texts.cast(pa.large_string())
    texts = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
    _, starts, content = texts.buffers()
    offsets = np.frombuffer(starts, np.int64, len(texts) + 1, 8 * texts.offset)
    return np.frombuffer(content or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def gather(parts: Iterable[pa.Array]) -> pa.Array:
    gathered = Strings()
    for part in parts:
        for rows in chunks(len(part)):
            gathered.add(part[rows])
    return gathered.finish()


def take(texts: pa.Array, rows: Int[np.ndarray, " n"]) -> pa.Array:
    return gather(texts.take(rows[chunk]) for chunk in chunks(len(rows)))


def distinct(texts: pa.Array) -> tuple[pa.Array, Int[np.ndarray, " texts"]]:
    """The different texts in order of first appearance, and which of them each text is."""
    encoded = texts.dictionary_encode()
    values, index = gather([encoded.dictionary]), encoded.indices.to_numpy()
    del encoded
    pa.default_memory_pool().release_unused()
    return values, index


def ranges(first: Int[np.ndarray, " n"], counts: Int[np.ndarray, " n"]) -> Int[np.ndarray, " total"]:
    """`arange(first[i], first[i] + counts[i])` for every i, end to end."""
    return np.repeat(first - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
