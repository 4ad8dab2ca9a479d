"""`NAME.npy`, an array of embeddings, with its captions in a table of the same name."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline.embeddings.external import ExternalEmbeddings, open_matrix
from input_pipeline.errors import InputError
from input_pipeline.io import columns, files
from input_pipeline.pairs import Pairs
from input_pipeline.sources import splits
from input_pipeline.sources.formats import delimited, json_lines
from input_pipeline.sources.table import Collected, Options, find_columns, spread

log = logging.getLogger(__name__)


def read(path: Path, options: Options) -> Pairs:
    """The array has a row for each row of the table or, if that names its images, for each image."""
    matrix, table = open_matrix(path), _table_beside(path)
    asked, options = options, dataclasses.replace(options, only="caption")
    names = columns.Strings()

    def named(chunks: Iterator[pa.Table]) -> Iterator[pa.Table]:
        """Notes every row's image before those without a caption are left out, so that none slides."""
        last = -1
        for chunk in chunks:
            lines = chunk["line"].to_numpy()
            starts = np.diff(lines, prepend=last) != 0  # a row may have several captions, even in two chunks
            last = lines[-1] if len(lines) else last
            numbers = columns.as_text(map(str, len(names) + starts.cumsum() - 1))
            image = pc.if_else(
                pc.equal(chunk["image"], ""), pc.utf8_replace_slice(numbers, 0, 0, "row "), chunk["image"]
            )
            names.add(image.filter(starts))
            yield chunk.set_column(1, "image", image)

    try:
        found = Collected(table, named(_TABLES[table.suffix.lower()](table, options)), options)
    except UnicodeError:
        raise InputError(f"{table} is not UTF-8 text. Save it as UTF-8.") from None
    images, image = columns.distinct(names.finish())
    if len(matrix) == len(image):
        rows = np.unique(image, return_index=True)[1]
    elif len(matrix) == len(images):
        log.info("%s: its rows are taken for the images of %s, in order of first appearance.", path, table)
        rows = np.arange(len(images))
    else:
        distinct = f", of {len(images):,} images" if len(images) < len(image) else ""
        raise InputError(
            f"{path} has {len(matrix):,} rows, but {table} has {len(image):,} that are not blank{distinct}. "
            "The array needs a row for each row of the table, or for each image that it names."
        )
    if not found.names.equals(images):
        rows = rows[pc.index_in(found.names, images).to_numpy()]
    return splits.select(path, found.pairs(ExternalEmbeddings(path, matrix, found.names, rows)), asked)


def _parquet_chunks(path: Path, options: Options) -> Iterator[pa.Table]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(files.local(path)) as file:
            header = file.schema_arrow.names
            found = find_columns(path, header, options)
            roles = (found.image, *found.captions, found.group, found.id, found.language, found.split, *found.kept)
            used = {header[column] for column in roles if column is not None}
            lines = itertools.count(1)
            for batch in file.iter_batches(columns=sorted(used)):
                cells = [_text(batch[name]) if name in used else None for name in header]
                yield spread(np.fromiter(lines, int, len(batch)), cells, found)
    except pa.ArrowException as error:
        raise InputError(f"{path} cannot be read as a table of text: {error}") from None


def _text(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(cells.cast(pa.large_string()).fill_null(""))


_TABLES = {".tsv": delimited.chunks, ".csv": delimited.chunks, ".jsonl": json_lines.chunks, ".parquet": _parquet_chunks}


def _table_beside(path: Path) -> Path:
    found = [file for file in path.parent.iterdir() if file.stem == path.stem and file.suffix.lower() in _TABLES]
    if len(found) != 1:
        has = " and ".join(sorted(file.name for file in found)) or "none"
        raise InputError(
            f"{path} needs one table of captions beside it, {path.stem}{', '.join(_TABLES)}. It has {has}."
        )
    return found[0]
