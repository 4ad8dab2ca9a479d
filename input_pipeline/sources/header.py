"""A table's column names, for readers that choose columns other than an image and its caption."""

import contextlib
import csv
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from input_pipeline.errors import InputError, StorageError
from input_pipeline.sources import records
from input_pipeline.sources.formats import delimited, json_lines

Choice = TypeVar("Choice")

DELIMITED, JSON_LINES, PARQUET = (".csv", ".tsv", ".txt"), (".jsonl", ".ndjson"), (".parquet",)
SUFFIXES = DELIMITED + JSON_LINES + PARQUET


def choose(path: Path, among: Callable[[list[str]], Choice]) -> Choice:
    """What `among` makes of the column names.

    In a CSV, where titles may stand above them, they are the first line that it accepts. If it raises `InputError` for
    every line, that of the likeliest is raised.
    """
    with reading(path):
        if path.suffix.lower() in DELIMITED:
            headers = list(_lines(path))
        else:
            top = itertools.islice(objects(path), json_lines.KEYS_WITHIN)
            headers = [list({name: None for _, row in top for name in records.flatten(row)})]
    if not any(headers):
        raise InputError(f"{path} is empty.")
    for header in headers:
        with contextlib.suppress(InputError):
            return among(header)
    return among(max(headers, key=lambda header: min(2, sum(map(bool, header)))))


def objects(path: Path) -> Iterator[json_lines.Numbered]:
    """The rows of JSON Lines or Parquet, numbered from 1."""
    if path.suffix.lower() in JSON_LINES:
        with path.open(encoding="utf-8-sig") as text:
            yield from json_lines._objects(path, text)
    else:
        with path.open("rb") as file:
            batches = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(128)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a fault in reading the table into an `InputError`."""
    try:
        yield
    except StorageError:
        raise
    except UnicodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).') from None
    except (OSError, csv.Error, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _lines(path: Path) -> Iterator[list[str]]:
    with path.open(encoding="utf-8-sig") as file:
        top = [file.readline(delimited.MAX_LINE) for _ in range(delimited.HEADER_WITHIN)]
    if any("\0" in line for line in top):
        raise InputError(f"{path} has a NUL byte, as UTF-16 or a damaged file does. Save it as UTF-8.")
    for line, separator in itertools.product(filter(str.strip, top), delimited.SEPARATORS):
        yield [name.strip() for name in next(csv.reader([line], delimiter=separator))]
