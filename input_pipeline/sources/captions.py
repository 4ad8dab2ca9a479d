"""What is done to every source's captions: lists written as text are taken apart, and misfits are refused."""

import ast
import dataclasses
import json
import logging
import re
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline.errors import InputError
from input_pipeline.io import columns
from input_pipeline.pairs import Pairs, strings
from input_pipeline.sources.options import Options
from input_pipeline.text.tokenizer import MAX_CHARACTERS

log = logging.getLogger(__name__)

_STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_ITEMS = rf"\s*+(?:(?:{_STRING}|null|None|nan)(?:\s*+,\s*+|\s++|(?=[\])}}])))*+"
# As JSON, Python, NumPy (no commas) and PostgreSQL (braces) write one.
_LIST = re.compile(rf"\[{_ITEMS}\]|\((?=.*,){_ITEMS}\)|\{{{_ITEMS}\}}|array\(\[{_ITEMS}\][^()]*\)", re.DOTALL)
_LIST_START = r"""^(array\()?[\[({]\s*(["'\]]|null|None|nan)"""
_SERIALIZED = r"""(?s)^(\[?\s*\{\s*["'][^"']*["']\s*:.*[\]}]|b'.*'|b".*")$"""


def tidy(source: object, pairs: Pairs, options: Options) -> Pairs:
    """Gives each item of a list its own pair. Refuses a caption over the limit, and class numbers."""
    if options.only == "image":
        return pairs
    for row in np.flatnonzero(pc.binary_length(pairs.captions).to_numpy() > MAX_CHARACTERS):
        if (length := pc.utf8_length(pairs.captions[row]).as_py()) > MAX_CHARACTERS:
            raise InputError(
                f"{source}: a caption of {pairs.pictures.name(pairs.picture[row])} has {length:,} characters, which is "
                f"over the limit of {MAX_CHARACTERS:,}. Shorten it, or take it out."
            )
    _check_numbers(source, pairs.captions, options.caption_column)
    sample = pairs.captions[:100]
    if 2 * len(sample.filter(pc.match_substring_regex(sample, _SERIALIZED))) > len(sample):
        log.warning(
            "%s: its captions are objects or bytes written as text, and are read as they stand: %.80s. "
            "To take the words out, save them as plain text, or keep the objects in Parquet or JSON Lines.",
            source,
            sample[0].as_py(),
        )
    if pairs.kinds is not None:  # YFCC's tags are one caption, even as a list
        return pairs
    return _lists_apart(source, pairs)


def parse_list(text: str) -> list[str] | None:
    """Returns the items of a list of quoted strings, or None for any other text, such as `[sic]` or `[1920]`."""
    if not _LIST.fullmatch(text):
        return None
    if text.startswith("array"):  # what follows the items, such as dtype='<U5', is none of them
        text = text[: text.rfind("]")]
    try:
        items = [_unquote(literal) for literal in re.findall(_STRING, text, re.DOTALL)]
    except (ValueError, SyntaxError):
        return None
    trimmed = (item.encode(errors="ignore").decode().strip() for item in items)
    return [item for item in trimmed if item]


def _unquote(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    try:
        return json.loads(literal, strict=False)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            return ast.literal_eval(literal.replace("\n", "\\n"))


def _lists_apart(source: object, pairs: Pairs) -> Pairs:
    rows = np.flatnonzero(pc.match_substring_regex(pairs.captions, _LIST_START))
    parsed = zip(rows.tolist(), map(parse_list, strings(pairs.captions.take(rows))), strict=True)
    lists = {row: items for row, items in parsed if items is not None}
    if 2 * len(lists) < len(pairs):  # among plain captions, [] and ["Untitled"] are what someone wrote
        lists = {row: items for row, items in lists.items() if len(items) > 1}
    return _replace(source, pairs, lists)


def _replace(source: object, pairs: Pairs, lists: Mapping[int, Sequence[str]]) -> Pairs:
    """Replaces some pairs, in rising order, by a pair for each caption in their list."""
    if not lists:
        return pairs
    counts, replaced = np.ones(len(pairs), int), np.zeros(len(pairs), bool)
    counts[list(lists)], replaced[list(lists)] = list(map(len, lists.values())), True
    if not counts.any():
        raise InputError(f"{source} has only empty lists of captions.")
    if not counts.all():
        first = pairs.pictures.name(pairs.picture[counts.argmin()])
        log.warning(
            "%s: leaving out %d empty list(s) of captions, such as that of %s.", source, sum(counts == 0), first
        )
    rows = np.repeat(np.arange(len(pairs)), counts)
    items = columns.as_text(item for each in lists.values() for item in each)
    place = np.where(replaced[rows], len(pairs) + replaced[rows].cumsum() - 1, rows)
    return dataclasses.replace(pairs.take(rows), captions=columns.take(columns.gather([pairs.captions, items]), place))


def _check_numbers(source: object, captions: pa.Array, column: str | None) -> None:
    """Numbers may be meant, as for images of digits, but not in a column of labels."""
    if not all(pc.all(pc.match_substring_regex(part, r"^-?\d+(\.0)?$")).as_py() for part in (captions[:9], captions)):
        return
    if column and re.search(r"(?i)label|cls|class|categor|target|^y$|idx?$|index", column):
        raise InputError(
            f"The column {column} of {source} holds class numbers, and the source does not name the classes. "
            "Write a column of names or sentences, and name it with --config.data.caption_column."
        )
    log.warning("%s: every caption is a number. If they stand for classes, give the classes' names instead.", source)
