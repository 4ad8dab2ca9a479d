"""Conditions on an index's columns, such as `price<20`. They are parsed, and never run as code."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool

from input_pipeline.errors import InputError

_ORDERS = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
_BLANKS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NaT", "NULL", "null", "None")
_NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"
_DATE = r"^[0-9]{4}-[0-9]{2}(-[0-9]{2}([ T].*)?)?$"
_CONDITION = re.compile(r"([^<>=!~]+)(<=|>=|==|!=|[<>=~])(?![<>=])(.*)", re.DOTALL)


class Condition(NamedTuple):
    column: str
    operator: str
    value: str

    @classmethod
    def parse(cls, text: str, columns: Sequence[str]) -> "Condition":
        if not (isinstance(text, str) and (match := _CONDITION.fullmatch(text))):
            raise InputError(f"The filter {text!r:.100} must be a column, one of = != < <= > >= ~, and a value.")
        column, operator, value = (part.strip() for part in match.groups())
        if column not in columns:
            raise InputError(
                f"The index has no column {column!r:.100} to filter on. It has: {', '.join(columns) or 'none'}. "
                "Add one with --mode=encode --update --config.data.keep_columns=NAME."
            )
        if quoted := re.fullmatch(r"""'([^']*)'|"([^"]*)\"""", value):
            value = quoted[0][1:-1]
        elif any(re.search(rf"(?i)(\b(and|or)\b|[,&|])\s*{re.escape(name)}\s*(!=|[<>=~])", value) for name in columns):
            raise InputError(f"The filter {text!r:.100} has several conditions. Give each as a filter of its own.")
        if operator in _ORDERS and not re.match(f"{_NUMBER}|{_DATE}", value):
            raise InputError(f"The filter {text!r:.100} needs a number such as 19.5, or a date such as 2024-01-31.")
        return cls(column, operator, value)

    def holds(self, column: pa.ChunkedArray) -> Bool[np.ndarray, " rows"]:
        """True for the rows that meet the condition."""
        cells = column.cast(pa.large_string()).fill_null("")
        if self.operator in _ORDERS:
            found = self._compare(cells)
        elif self.operator == "~":
            found = pc.match_substring(cells, self.value, ignore_case=True)
        else:
            values = [self.value, *map(str.strip, self.value.split("|"))]
            values += [f"{value}.0" for value in values if value.isdigit()]  # as pandas writes integers among blanks
            found = pc.is_in(cells, pa.array(values, pa.large_string()))
            found = pc.invert(found) if self.operator == "!=" else found
        return found.fill_null(False).to_numpy()

    def _compare(self, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        """A blank cell meets no comparison. Any other that is not of the value's kind is an error, and no guess."""
        cells = pc.if_else(pc.is_in(cells, pa.array(_BLANKS, pa.large_string())), None, cells)
        is_number = bool(re.match(_NUMBER, self.value))
        if len(odd := cells.filter(pc.invert(pc.match_substring_regex(cells, _NUMBER if is_number else _DATE)))):
            kind = "numbers such as 1234.5" if is_number else "dates such as 2024-01-31"
            raise InputError(f"The filter {''.join(self)} needs {kind}, but a row has {odd[0].as_py()!r:.100}.")
        if is_number:
            return getattr(pc, _ORDERS[self.operator])(cells.cast(pa.float64()), float(self.value))
        # To the value's precision, so that noon on a day is not after that day.
        cells = pc.utf8_slice_codeunits(pc.replace_substring(cells, "T", " "), 0, len(self.value))
        return getattr(pc, _ORDERS[self.operator])(cells, self.value.replace("T", " "))
