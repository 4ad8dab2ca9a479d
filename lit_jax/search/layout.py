"""The files of an index.

    NAME.parquet                    id, filepath, [caption,] [data.keep_columns,] fingerprint, [hub_bias,]
                                    [columns that the user added,] embedding
    NAME.npy, NAME.ids.parquet      float32 [rows, d], and the same table without the embeddings

The table's metadata holds the format version, the side, a digest of the weights that embedded that side, and the
command that made the file. Another key holds checksums, which are verified as the file is read: one of all embeddings,
and one of each row group's texts and hub biases. Tables that a user has saved anew have none.

Format 1 had no columns beyond id, filepath, caption and embedding, and no checksums. Format 2 had one row for each
image, only the source's columns, and only a part of the command.
"""

import zlib
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Float

from input_pipeline.errors import InputError
from input_pipeline.io import checksums, columns

FORMAT_VERSION = 3
ABOUT = b"lit_jax"
CHECKSUMS = b"lit_jax.checksums"
NAMES = ("id", "filepath", "caption")
INTERNAL = ("fingerprint", "hub_bias", "embedding")
CHUNK = 8192  # rows that are read or written at once

Side = Literal["image", "text"]
Embeddings = Float[np.ndarray, "n d"]
Lengths = Float[np.ndarray, " n"]
Mask = Bool[np.ndarray, " n"]

OTHER_SIDE: dict[str, Side] = {"image": "text", "text": "image"}
SIDE_FLAGS = {"image": "images", "text": "captions"}  # what --side calls each


def is_array(path: Path) -> bool:
    """Tells whether the index at `path` has its embeddings in an .npy file, and not in its table."""
    if path.suffix.lower() not in (".npy", ".parquet"):
        raise InputError(f"{path} must end in .parquet or .npy.")
    return path.suffix.lower() == ".npy"


def table_of(path: Path) -> Path:
    """Returns the Parquet file of the index at `path`."""
    if is_array(path):
        return path.with_suffix(".ids.parquet")
    return path


def own_columns(side: str | None) -> tuple[str, ...]:
    """Names the columns that an index of `side` fills itself."""
    if side == "text":
        return ("id", "filepath", "caption", *INTERNAL)
    return ("id", "filepath", *INTERNAL)


def is_text(field: pa.Field) -> bool:
    return field.type in (pa.string(), pa.large_string())


def checksummed(schema: pa.Schema) -> list[str]:
    """Names the columns that a row group's checksum covers."""
    return [field.name for field in schema if is_text(field) or field.name == "hub_bias"]


def group_checksum(table: pa.Table, first: int) -> int:
    """Returns a checksum of a row group without its embeddings, and of the number of its first row."""
    crc = zlib.crc32(str(first).encode())
    for name in checksummed(table.schema):
        crc = zlib.crc32(name.encode(), crc)
        if name == "hub_bias":
            crc = zlib.crc32(table[name].to_numpy().data, crc)
        else:
            content, offsets = columns.buffers(table[name].fill_null(""))
            crc = zlib.crc32(content.data, crc)
            crc = zlib.crc32(offsets.data, crc)
    return crc


def embeddings_checksum(embeddings: Embeddings, so_far: int) -> int:
    """Extends the checksum of all embeddings by some more."""
    return zlib.crc32(checksums.of_rows(embeddings).data, so_far)
