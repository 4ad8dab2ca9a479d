"""JSON Lines: an object a line."""

import functools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from input_pipeline.errors import InputError
from input_pipeline.sources import batch, columns
from input_pipeline.sources.batch import Batch, Record
from input_pipeline.sources.cell_text import JSON_AS_TEXT, flatten
from input_pipeline.sources.options import Options
from input_pipeline.sources.tables import Table
from input_pipeline.text.tokenizer import MAX_CHARACTERS

MAX_LINE = 1 << 24  # characters: more than a caption may have, since other fields may hold embeddings or masks

_DECODER = json.JSONDecoder(**JSON_AS_TEXT)

Numbered = tuple[int, dict[str, Any]]


def table(path: Path) -> Table:
    return Table(path, lambda options: batches(_objects(path), options), "line")


def batches(objects: Iterable[Numbered], options: Options) -> Iterator[Batch]:
    return batch.of_records(_with_one_set_of_keys(objects, options), options)


def _objects(path: Path) -> Iterator[Numbered]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            line = line.removeprefix("\ufeff")  # each of several joined files may bring its own
            if line.strip():
                yield number, _parse(path, number, line)


def _parse(path: Path, number: int, line: str) -> dict[str, Any]:
    if len(line) > MAX_LINE:
        raise InputError(
            f"{path}, line {number} is over the limit of {MAX_LINE:,} characters. "
            f"A caption may have {MAX_CHARACTERS:,}."
        )
    try:
        value = _DECODER.decode(line)
    except RecursionError:
        raise InputError(f"{path}, line {number} is nested too deeply to be a pair.") from None
    except ValueError:
        value = None
    if isinstance(value, dict):
        return value
    message = f"{path}, line {number} is not a JSON object. JSON Lines has one whole object on each line."
    if number == 1 and line.startswith("["):
        message += " If the file is one JSON list, add --config.data.format=json."
    raise InputError(message)


def _with_one_set_of_keys(objects: Iterable[Numbered], options: Options) -> Iterator[tuple[int, Record]]:
    """One object may say `caption` and the next `captions`. A column needs one name, so all get the first one's."""
    first_keys: dict[str, str] = {}

    @functools.lru_cache(256)
    def renamings(keys: tuple[str, ...]) -> list[tuple[list[str], str]]:
        found = []
        keeps_texts = options.yfcc or options.only == "image" or options.caption_templates
        for role in ("image",) if keeps_texts else ("image", "caption"):
            own = [keys[place] for place in columns.candidates(keys, role, options)]
            names = {columns.without_number(key) for key in own}
            if len(names) == 1 and columns.without_number(first_keys.setdefault(role, own[0])) not in names:
                found.append((own, first_keys[role]))
        return found

    for number, value in objects:
        fields = flatten(value)
        for own, key in renamings(tuple(fields)):
            fields = {name: cell for name, cell in fields.items() if name not in own} | {key: [fields[x] for x in own]}
        yield number, Record(fields)
