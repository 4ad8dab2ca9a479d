"""Writes an index, chunk by chunk and in one step."""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from input_pipeline.io import files
from lit_jax.search import layout
from lit_jax.search.layout import Embeddings


def write(path: Path, chunks: Iterable[tuple[pa.Table, Embeddings]], about: dict[str, Any]) -> int:
    """Writes each chunk as it comes, and returns the number of rows. Nothing changes at `path` before the end."""
    metadata = {layout.ABOUT: json.dumps({"format_version": layout.FORMAT_VERSION, **about})}
    count = 0
    embeddings_checksum = 0
    group_checksums = []
    with contextlib.ExitStack() as stack:
        array_file = None
        if layout.is_array(path):
            array_file = stack.enter_context(files.atomic_write(path, "the embeddings"))
        table_file = stack.enter_context(files.atomic_write(layout.table_of(path), "the embeddings"))

        writer = None
        for table, embeddings in chunks:
            embeddings = np.asarray(embeddings, "<f4")
            embeddings_checksum = layout.embeddings_checksum(embeddings, embeddings_checksum)
            group_checksums.append(layout.group_checksum(table, first=count))
            count += len(embeddings)
            if array_file:
                _append(array_file, embeddings, count)
            else:
                lists = pa.FixedSizeListArray.from_arrays(embeddings.ravel(), embeddings.shape[1])
                table = table.append_column("embedding", lists)
            if writer is None:
                schema = table.schema.with_metadata(metadata)
                writer = pq.ParquetWriter(table_file, schema, use_dictionary=False, write_page_checksum=True)
                stack.enter_context(writer)
            writer.write_table(table, row_group_size=max(1, len(table)))

        if writer is not None:
            # They stay outside the schema, so that they do not follow the rows into a user's filtered copy.
            checksums = " ".join(map(str, [embeddings_checksum, *group_checksums]))
            writer.add_key_value_metadata({layout.CHECKSUMS: checksums})
    return count


def _append(file: IO[bytes], embeddings: Embeddings, total: int) -> None:
    """Adds rows to an .npy file. NumPy pads a header so that its length does not change with the number of rows."""
    file.seek(0)
    header = {"descr": "<f4", "fortran_order": False, "shape": (total, embeddings.shape[1])}
    np.lib.format.write_array_header_1_0(file, header)
    file.seek(0, os.SEEK_END)
    file.write(embeddings.tobytes())
