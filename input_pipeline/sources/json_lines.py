"""JSON Lines: an object a line, whose caption is a string or a list of strings."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from input_pipeline.dataset import Pairs
from input_pipeline.errors import InputError
from input_pipeline.sources.common.table import (
    Columns,
    Options,
    Row,
    collect_chunks,
    find_columns,
    in_chunks,
    yfcc_columns,
)

KEYS_WITHIN = 30  # objects: any one of them may lack a key

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)

Record = tuple[int, dict[str, Any]]


def read(path: Path, options: Options) -> Pairs:
    return collect_chunks(path, chunks(path, options), options)


def chunks(path: Path, options: Options) -> Iterator[pa.Table]:
    with path.open(encoding="utf-8-sig") as file:
        yield from in_chunks(_rows(path, _records(path, file), options))


def _records(path: Path, lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        line = line.removeprefix("\ufeff")  # each of several joined files may bring its own
        if not line.strip():
            continue
        try:
            record = _DECODER.decode(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f"{path}, line {number} is not a JSON object. JSON Lines has one whole object on each line."
            )
        yield number, record


def _rows(path: Path, records: Iterator[Record], options: Options) -> Iterator[Row]:
    @functools.lru_cache(64)
    def columns_of(keys: tuple[str, ...]) -> Columns:
        return find_columns(path, keys, options)

    top = list(itertools.islice(records, KEYS_WITHIN))
    fullest = max((tuple(record) for _, record in top), key=len, default=())
    yfcc = yfcc_columns(fullest, options)  # a photo without tags must not pass for an ordinary pair
    for number, record in itertools.chain(top, records):
        where, keys = f"{path}, line {number}", tuple(record)
        if yfcc:
            keys = fullest
        try:
            columns = columns_of(keys)
        except InputError:
            keys = fullest
            columns = columns_of(keys)
        values: list[Any] = [record.get(key) for key in keys]
        image, group, id, language = (
            "" if column is None else _text(values[column], where)
            for column in (columns.image, columns.group, columns.id, columns.language)
        )
        listed = [
            values[column] if isinstance(values[column], list) else [values[column]] for column in columns.captions
        ]
        if columns.yfcc:
            texts = [(",".join(_text(part, where) for part in parts), kind) for kind, parts in enumerate(listed)]
        else:
            texts = [(_text(caption, where), -1) for column in listed for caption in column]
        for text, kind in [each for each in texts if each[0]] or [("", -1)]:
            yield Row(number, image, text, group, id, language, kind)


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str | None):
        raise InputError(f"{where} has {json.dumps(value)[:80]} where text is expected.")
    # Half an emoji, left by a program that cut the caption short, is legal JSON but not text.
    return (value or "").encode(errors="ignore").decode().strip()
