"""JSON Lines: an object a line, whose caption is a string or a list of strings."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from input_pipeline.errors import InputError
from input_pipeline.pairs import Pairs
from input_pipeline.sources import records
from input_pipeline.sources.table import Columns, Options, Row, collect, find_columns, in_chunks, yfcc_columns
from input_pipeline.text.tokenizer import MAX_CHARACTERS

KEYS_WITHIN = 30  # objects: any one of them may lack a key
MAX_LINE = 1 << 24  # characters: more than a caption may have, since other fields may hold embeddings or masks

_DECODER = json.JSONDecoder(**records.JSON_AS_TEXT)

Numbered = tuple[int, dict[str, Any]]


def read(path: Path, options: Options) -> Pairs:
    return collect(path, chunks(path, options), options)


def chunks(path: Path, options: Options) -> Iterator[pa.Table]:
    with path.open(encoding="utf-8-sig") as file:
        yield from in_chunks(rows(path, _objects(path, file), options))


def _objects(path: Path, file: IO[str]) -> Iterator[Numbered]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise InputError(
                f"{path}, line {number} is over the limit of {MAX_LINE:,} characters. "
                f"A caption may have {MAX_CHARACTERS:,}."
            )
        line = line.removeprefix("\ufeff")  # each of several joined files may bring its own
        if not line.strip():
            continue
        try:
            record = _DECODER.decode(line)
        except RecursionError:
            raise InputError(f"{path}, line {number} is nested too deeply to be a pair.") from None
        except ValueError:
            record = None
        if not isinstance(record, dict):
            advice = " If the file is one JSON list, add --config.data.format=json." * (number == 1 and line[0] == "[")
            raise InputError(
                f"{path}, line {number} is not a JSON object. JSON Lines has one whole object on each line.{advice}"
            )
        yield number, record


def rows(path: Path, objects: Iterable[Numbered], options: Options, unit: str = "line") -> Iterator[Row]:
    """A row for each caption. Nested fields are columns such as `captions/text`."""

    @functools.lru_cache(64)
    def columns_of(keys: tuple[str, ...]) -> Columns:
        return find_columns(path, keys, options)

    flat = ((number, _flatten(record, options)) for number, record in objects)
    top = list(itertools.islice(flat, KEYS_WITHIN))
    fullest = max((tuple(record) for _, record in top), key=len, default=())
    yfcc = yfcc_columns(fullest, options)  # a photo without tags must not pass for an ordinary pair
    for number, record in itertools.chain(top, flat):
        keys = fullest if yfcc else tuple(record)
        try:
            columns = columns_of(keys)
        except InputError:
            keys = fullest
            columns = columns_of(keys)
        try:
            yield from _rows_of(number, [record.get(key) for key in keys], columns)
        except InputError as error:
            raise InputError(f"{path}, {unit} {number} has {error}.") from None


def _flatten(record: dict[str, Any], options: Options) -> dict[str, Any]:
    if not any(isinstance(value, dict | list) for value in record.values()):
        return record
    whole = {key: value for key, value in record.items() if records.holds_image(key, options) and _is_struct(value)}
    return records.flatten(record | {key: value["path"] for key, value in whole.items()})


def _is_struct(value: Any) -> bool:
    """Hugging Face's form of an image."""
    return isinstance(value, dict) and "path" in value and value.keys() <= {"bytes", "path"}


def _rows_of(number: int, values: list[Any], columns: Columns) -> Iterator[Row]:
    image = "" if columns.image is None else _text(records.one_image(values[columns.image]))
    group, id, language = (
        "" if at is None else _text(values[at]) for at in (columns.group, columns.id, columns.language)
    )
    cell = None if columns.split is None else values[columns.split]
    split = _text(cell) if isinstance(cell, str) else ""
    if columns.answers:
        split = columns.answers.get(str(cell).strip().lower(), "")
    listed = [values[column] if isinstance(values[column], list) else [values[column]] for column in columns.captions]
    if columns.yfcc:
        texts = [(",".join(map(_text, parts)), kind) for kind, parts in enumerate(listed)]
    else:
        texts = [(_text(caption), -1) for column in listed for caption in column]
    kept = records.kept_cells(values[column] for column in columns.kept) if columns.kept else ""
    for text, kind in [each for each in texts if each[0]] or [("", -1)]:
        yield Row(number, image, text, group, id, language, split, kind, kept)


def _text(value: Any) -> str:
    if not isinstance(value, str | None):
        raise InputError(f"a {type(value).__name__} where text is expected")
    if value and len(value) > MAX_CHARACTERS:
        raise InputError(f"a text of {len(value):,} characters, which is over the limit of {MAX_CHARACTERS:,}")
    # Half an emoji, left by a program that cut the caption short, is legal JSON but not text.
    return (value or "").encode(errors="ignore").decode().strip()
