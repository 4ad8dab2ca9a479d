"""The files of an index, and how they are written.

    NAME.parquet                    id, filepath, [caption,] [the user's columns,] fingerprint, [hub_bias,] embedding
    NAME.npy, NAME.ids.parquet      float32 [rows, d], and the same table without the embeddings

The table's metadata holds the format version, the side, and a digest of the weights that embedded that side.
Another key holds checksums, which a search verifies as it reads: one of all embeddings, and one of each row group's
other columns. Files of the first release, and tables that a user has saved anew, have none.
Format 1 had no columns beyond id, filepath, caption and embedding.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float

from input_pipeline.errors import InputError
from input_pipeline.io import checksums, columns, files

FORMAT_VERSION = 2
CHECKSUMS = b"lit_jax.checksums"
NAMES = ("id", "filepath", "caption")
INTERNAL = ("fingerprint", "hub_bias", "embedding")

Embeddings = Float[np.ndarray, "n d"]


def files_of(path: Path) -> list[Path]:
    """The files of the index at `path`. The last is its table."""
    if path.suffix.lower() not in (".npy", ".parquet"):
        raise InputError(f"{path} must end in .parquet or .npy.")
    return [path, path.with_suffix(".ids.parquet")] if path.suffix.lower() == ".npy" else [path]


def write(path: Path, chunks: Iterable[tuple[pa.Table, Embeddings]], about: dict[str, Any]) -> int:
    """Writes each chunk as it comes, and returns the number of rows. Nothing changes at `path` before the end."""
    *matrix, table_path = files_of(path)
    metadata = {"lit_jax": json.dumps({"format_version": FORMAT_VERSION, **about})}
    count, writer, of_embeddings, of_groups = 0, None, 0, []
    with contextlib.ExitStack() as stack:
        array = stack.enter_context(files.atomic_write(path, "the embeddings")) if matrix else None
        file = stack.enter_context(files.atomic_write(table_path, "the embeddings"))
        for table, embeddings in chunks:
            embeddings = np.asarray(embeddings, "<f4")
            of_embeddings = zlib.crc32(checksums.of_rows(embeddings).data, of_embeddings)
            of_groups.append(group_checksum(table, count))
            count += len(embeddings)
            if array:
                _append(array, embeddings, count)
            else:
                lists = pa.FixedSizeListArray.from_arrays(embeddings.ravel(), embeddings.shape[1])
                table = table.append_column("embedding", lists)
            schema = table.schema.with_metadata(metadata)
            writer = writer or stack.enter_context(
                pq.ParquetWriter(file, schema, use_dictionary=False, write_page_checksum=True)
            )
            writer.write_table(table, row_group_size=len(table) or 1)
        if writer:  # outside the schema, so that it does not follow the rows into a filtered copy
            writer.add_key_value_metadata({CHECKSUMS: " ".join(map(str, [of_embeddings, *of_groups]))})
    return count


def group_checksum(table: pa.Table, first: int) -> int:
    """A checksum of a row group without its embeddings, and of the number of its first row."""
    crc = zlib.crc32(str(first).encode())
    for name, column in zip(table.column_names, table.columns, strict=True):
        for part in (name.encode(), *([column.to_numpy()] if name == "hub_bias" else columns.buffers(column))):
            crc = zlib.crc32(part, crc)  # type: ignore[arg-type]
    return crc


def _append(file: IO[bytes], embeddings: Embeddings, total: int) -> None:
    """Adds rows to an .npy file. NumPy pads a header so that its length does not change with the number of rows."""
    file.seek(0)
    header = {"descr": "<f4", "fortran_order": False, "shape": (total, embeddings.shape[1])}
    np.lib.format.write_array_header_1_0(file, header)
    file.seek(0, os.SEEK_END)
    file.write(embeddings.tobytes())
