"""CSV and TSV, as programs, spreadsheets and people write them.

Arrow parses the regular lines: those that are one whole record under any reading. Python takes the others.
"""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from input_pipeline.errors import InputError
from input_pipeline.images.decoding import SUFFIXES
from input_pipeline.io.columns import as_text, buffers
from input_pipeline.pairs import Pairs
from input_pipeline.sources.table import (
    Columns,
    Options,
    candidates,
    collect,
    find_columns,
    names_image,
    spread,
    urls_error,
)
from input_pipeline.text.tokenizer import MAX_CHARACTERS

SEPARATORS = "\t,;|"
HEADER_WITHIN = 30  # lines: titles and notes may stand above it
MAX_LINE = MAX_CHARACTERS
MAX_RECORD = 200  # lines
BLOCK = 1 << 23  # characters that are read at once

Line = tuple[int, str]


def read(path: Path, options: Options) -> Pairs:
    return collect(path, chunks(path, options), options)


def chunks(path: Path, options: Options) -> Iterator[pa.Table]:
    with path.open(encoding="utf-8-sig") as file:
        lines, done, table, ended = as_text([]), 0, None, False
        while not ended:
            block = _read_lines(path, file, done + len(lines))
            lines, ended = pa.concat_arrays([lines, block]), not len(block)
            if len(lines) <= HEADER_WITHIN + MAX_RECORD and not ended:
                continue
            if table is None:
                top = [(number, _line(lines, number - 1)) for number in range(1, min(HEADER_WITHIN, len(lines)) + 1)]
                done, separator, header = _find_header(path, top, options)
                table, lines = _Table(path, separator, header, find_columns(path, header, options)), lines[done:]
            rows, used = table.parse(lines, done + 1, len(lines) if ended else len(lines) - MAX_RECORD)
            lines, done = lines[used:], done + used
            yield rows


def _read_lines(path: Path, file: IO[str], done: int) -> pa.Array:
    text = file.read(BLOCK) + file.readline(MAX_LINE + 1)
    if not text:
        return as_text([])
    # Each of several joined files may bring its own byte order mark.
    text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n").removesuffix("\n")
    lines = pc.split_pattern(as_text([text]), "\n").flatten()
    if "\0" in text:
        number = done + 1 + text.count("\n", 0, text.index("\0"))
        raise InputError(f"{path}, line {number} has a NUL byte, as UTF-16 or a damaged file does. Save it as UTF-8.")
    if (long := pc.utf8_length(lines).to_numpy() > MAX_LINE).any():
        raise InputError(f"{path}, line {done + 1 + long.argmax()} is over the limit of {MAX_LINE:,} characters.")
    return lines


def _line(lines: pa.Array, index: int) -> str:
    line = lines[index].as_py()
    return (line.rstrip() if line.rstrip(" ").endswith('"') else line) + "\n"  # no space after a last quote


def _find_header(path: Path, top: list[Line], options: Options) -> tuple[int, str, list[str]]:
    """The first line and separator that give both columns. Failing that, the likeliest, for the error to list."""

    def promise(reading: tuple[int, str, list[str]]) -> tuple[int, int]:
        roles = sum(bool(candidates(reading[2], role, options)) for role in ("image", "caption"))
        return roles, min(2, sum(map(bool, reading[2])))

    readings = [
        (number, separator, [name.strip() for name in next(csv.reader([line], delimiter=separator))])
        for number, line in top
        for separator in SEPARATORS
        if line.strip()
    ]
    if not readings:
        raise InputError(f"{path} has no header in its first {HEADER_WITHIN} lines.")
    number, separator, header = max(readings, key=promise)
    if (roles := promise((number, separator, header))[0]) and not any(map(names_image, header)):
        return number, separator, header
    first = [reading for reading in readings if reading[0] == readings[0][0]]
    for _, between, cells in sorted(first, key=lambda reading: len(reading[2]) < 2):
        if any(re.match("https?://", cell) for cell in cells) and not any(map(_names_file, cells)) and len(cells) > 1:
            raise urls_error(path)
        images = list(map(_names_file, cells))
        plain_pair = sorted(images) == [False, True] and any(map(str.isalpha, cells[images.index(False)]))
        if (plain_pair or (images == [True] and options.only == "image")) and not options.caption_column:
            return first[0][0] - 1, between, [options.image_column or "image" if x else "caption" for x in images]
    if any(map(names_image, header)) or any(
        names_image(word) for word in re.split(r"[\s,;|]", top[first[0][0] - 1][1])
    ):
        raise InputError(
            f"{path} has no header. Add a first line that names the columns, such as filepath and caption."
        )
    try:
        find_columns(path, header, options)
    except InputError as error:
        raise InputError(f"{error}{' If those are a row, add a header line above it.' * (not roles)}") from None
    return number, separator, header


def _names_file(cell: str) -> bool:
    return names_image(cell) and not re.match("https?://", cell)


class _Table:
    def __init__(self, path: Path, separator: str, header: list[str], columns: Columns) -> None:
        self.path, self.separator, self.header, self.columns = path, separator, header, columns
        self.width = max(index for index, name in enumerate(header) if name) + 1
        between = separator.replace("|", r"\|")
        cell = f'(?: *(?:[^ "{separator}][^{separator}]*)?|"(?:[^"]|"")*")'
        self._regular = f"^{between.join([cell] * self.width)}{between * (len(header) - self.width)}$"

    def parse(self, lines: pa.Array, number: int, count: int) -> tuple[pa.Table, int]:
        """The records that start within `count` lines, the first being line `number`; and how many lines they take."""
        regular = pc.match_substring_regex(lines[:count], self._regular).to_numpy(zero_copy_only=False)
        regular &= pc.binary_length(lines[:count]).to_numpy() > 0
        starts, records, used = [], [], 0
        for index in np.flatnonzero(~regular).tolist():
            if index >= used:
                record, length = self._record(lines, index)
                if any(cell.strip() for cell in record[self.width :]):
                    raise InputError(
                        f"{self.path}, line {number + index} has more cells than the header's {self.width}. "
                        f"Put double quotes round a caption that holds {self.separator!r}."
                    )
                starts.append(index)
                records.append(record + [""] * self.width)
                used = index + length
                regular[index:used] = False

        place = np.concatenate([np.flatnonzero(regular), np.array(starts, int)])
        cells = [
            pc.utf8_trim_whitespace(pa.concat_arrays([parsed, as_text(record[column] for record in records)]))
            for column, parsed in enumerate(self._split(lines[:count].filter(regular)))
        ]
        filled = np.any([pc.binary_length(column).to_numpy() > 0 for column in cells], axis=0)
        telling = range(self.width) if self.columns.image is None else [self.columns.image]
        repeated = np.all([np.asarray(pc.equal(cells[c], self.header[c])) for c in telling], axis=0)  # in joined files
        order = np.argsort(place, kind="stable")
        order = order[(filled & ~repeated)[order]]
        return spread(number + place[order], [column.take(order) for column in cells], self.columns), max(count, used)

    def _split(self, regular: pa.Array) -> list[pa.Array]:
        if not len(regular):
            return [regular] * self.width
        names = list(map(str, range(len(self.header))))
        text, _ = buffers(pc.binary_join_element_wise(regular, *as_text(["", "\n"])))
        table = pyarrow.csv.read_csv(
            pa.py_buffer(text),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=self.separator),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
        )
        return [column.combine_chunks() for column in table.columns[: self.width]]

    def _record(self, lines: pa.Array, index: int) -> tuple[list[str], int]:
        """Quotes count where they are well formed, and are text elsewhere: many tables are written with none."""
        first = _line(lines, index)
        below = (_line(lines, further) for further in range(index + 1, min(len(lines), index + 1 + MAX_RECORD)))
        return ('"' in first and self._unquote(first, below)) or (first.split(self.separator), 1)

    def _unquote(self, first: str, below: Iterator[str]) -> tuple[list[str], int] | None:
        """The quoted record that starts at `first`, if there is one, and its number of lines."""
        # A lone quote must not swallow the rows below it.
        record = itertools.chain([first], itertools.takewhile(lambda line: not self._is_row(line, first), below))
        spaced = self.separator != "\t"
        reader = csv.reader(record, delimiter=self.separator, strict=True, skipinitialspace=spaced)
        try:
            cells = next(reader)
        except csv.Error:
            return None
        if self.separator == "\t" and not self._names_image(first) and any("\t" in c and "\n" in c for c in cells):
            return None  # rows between two lone quotes, where no suffix gives them away
        return cells, reader.line_num

    def _is_row(self, line: str, first: str) -> bool:
        """Whether `line` holds a pair of its own although the record that began at `first` already has an image."""
        whole = line.count(self.separator) >= max([self.columns.image or 0, *self.columns.captions[:1]])
        return whole and self._names_image(first) and self._names_image(line)

    def _names_image(self, line: str) -> bool:
        """Only the image column counts: another may hold a web address or a thumbnail."""
        if self.columns.image is None:
            return False
        cells = line.split(self.separator)
        surplus = max(0, len(cells) - self.width)  # separators in a caption push the column to the right
        return any(cell.strip(' "\n').lower().endswith(SUFFIXES) for cell in cells[self.columns.image :][: surplus + 1])
