"""The values that a column's texts spell: numbers, dates, and true or false."""

import datetime
import decimal
import functools
import re
import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float, Int

from lit_jax.search import local_numbers
from lit_jax.search.layout import Mask

BLANKS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NaT", "NULL", "null", "None")
TRUE = ("true", "t", "yes", "y", "1", "1.0")
FALSE = ("false", "f", "no", "n", "0", "0.0")
# No part can match in two ways, so a long text takes no backtracking.
NUMBER = r"^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?$"
CODE = r"^[-+]?0[0-9]"  # such as 007, which is not 7
DATE = r"^[0-9]{4}(-[0-9]{2}|(-[0-9]{2}-|/[0-9]{2}/)[0-9]{2}([ T].*)?)$"
# What may be a number or a date, but means different things in different countries: 1,234 and 01/02/2024.
UNCLEAR_NUMBER = r"^[-+]?(\p{Sc} ?[0-9.,]+|[0-9.,]+ ?\p{Sc}|[0-9.]+,[0-9.,]+)$"
UNCLEAR_DATE = r"^([0-9]{1,2}|\pL{3,9})[-/. ]+([0-9]{1,2}|\pL{3,9})[-/., ]+([0-9]{2}|[0-9]{4})\b"

# Other programs' spellings of a time, and how each becomes one that Python reads.
_RESPELLINGS = {
    r"^([0-9]{4})/([0-9]{2})/": r"\1-\2-",
    r"^([0-9]{4}-[0-9]{2})$": r"\1-01",
    r"[ T]([0-9]):": r" 0\1:",
    r" ?(UTC|GMT)$": "Z",
    r" ([-+][0-9])": r"\1",
}
_EPOCH = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)
_FLOAT32_CHARACTERS = 12  # no float32 needs more


class Times(NamedTuple):
    """Microseconds since 1970, or NaN for a text that is no date."""

    local: Float[np.ndarray, " texts"]  # by the clock, as written
    utc: Float[np.ndarray, " texts"]  # a time without a zone is taken to be in UTC


class Column:
    """A column's distinct texts, each of which is parsed at most once. Masks are over those texts, not over rows."""

    def __init__(self, cells: pa.ChunkedArray) -> None:
        encoded = cells.cast(pa.large_string()).fill_null("").combine_chunks().dictionary_encode()
        self.texts = _composed(encoded.dictionary)
        self.text_of_row: Int[np.ndarray, " rows"] = encoded.indices.to_numpy()
        self.containing = functools.lru_cache(32)(self._containing)

    @classmethod
    def of(cls, text: str) -> "Column":
        """Makes a column of one cell, so that a filter's value is read just as the cells are."""
        return cls(pa.chunked_array([[text]]))

    def among(self, texts: tuple[str, ...]) -> Mask:
        return _among(self.texts, texts)

    def _containing(self, part: str) -> Mask:
        return np.asarray(pc.match_substring(self.texts, part, ignore_case=True))

    def _matching(self, pattern: str) -> Mask:
        return np.asarray(pc.match_substring_regex(self.texts, pattern))

    @functools.cached_property
    def is_blank(self) -> Mask:
        return self.among(BLANKS)

    @functools.cached_property
    def is_code(self) -> Mask:
        return self._matching(CODE)

    @functools.cached_property
    def unclear_numbers(self) -> pa.Array:
        looks_like_one = self._matching(UNCLEAR_NUMBER) | self._matching(local_numbers.AMOUNT)
        is_dotted_code = self._matching(r"^[0-9]+(\.[0-9]*){2,}$")  # such as the version 1.2.3
        return self.texts.filter(looks_like_one & ~is_dotted_code & np.isnan(self.numbers))

    @functools.cached_property
    def unclear_dates(self) -> pa.Array:
        return self.texts.filter(self._matching(UNCLEAR_DATE))

    @functools.cached_property
    def is_true(self) -> Mask:
        return _among(pc.ascii_lower(self.texts), TRUE)

    @functools.cached_property
    def is_false(self) -> Mask:
        return _among(pc.ascii_lower(self.texts), FALSE)

    @functools.cached_property
    def _number_texts(self) -> pa.Array:
        """The texts that are numbers, and null for the others.

        A float32 19.99 is often written out as the float64 that equals it, 19.989999771118164. It gets back the
        spelling that it was meant to have.
        """
        texts = local_numbers.respelled(self.texts)
        texts = pc.if_else(pc.match_substring_regex(texts, NUMBER), texts, None)
        wide = _as_floats(texts)
        with np.errstate(over="ignore"):
            narrow = wide.astype(np.float32)
        is_long = np.asarray(pc.binary_length(self.texts)) > _FLOAT32_CHARACTERS
        widened = is_long & (narrow == wide) & (wide != np.floor(wide))
        return pc.replace_with_mask(texts, widened, pa.array(narrow[widened]).cast(texts.type))

    @functools.cached_property
    def numbers(self) -> Float[np.ndarray, " texts"]:
        """Each text's number, or NaN."""
        return _as_floats(self._number_texts)

    def compare_numbers(self, value: "Column") -> Float[np.ndarray, " texts"]:
        """Returns -1, 0 or 1 for each text that is less than, equal to or more than a one-cell column, or else NaN."""
        number = value.numbers[0]
        signs = np.select([self.numbers < number, self.numbers > number], [-1, 1], np.nan)
        # Long numbers, such as ids, can differ and still round to one float.
        ties = np.flatnonzero(self.numbers == number)
        exact = decimal.Decimal(value._number_texts[0].as_py())
        signs[ties] = [
            float(decimal.Decimal(text).compare(exact)) for text in self._number_texts.take(ties).to_pylist()
        ]
        return signs

    @functools.cached_property
    def times(self) -> Times:
        """Each text's moment."""
        places = np.flatnonzero(self._matching(DATE))
        texts = self.texts.take(places)
        for pattern, replacement in _RESPELLINGS.items():
            texts = pc.replace_substring_regex(texts, pattern, replacement)
        moments = np.full((len(self.texts), 2), np.nan)
        moments[places] = np.reshape([_moment(text) for text in texts.to_pylist()], (-1, 2))
        return Times(local=moments[:, 0], utc=moments[:, 1])

    @functools.cached_property
    def is_date(self) -> Mask:
        return ~np.isnan(self.times.local)

    @property
    def has_dates(self) -> bool:
        return bool(self.is_date.any())

    def compare_times(self, period: "Period") -> Float[np.ndarray, " texts"]:
        """Returns -1, 0 or 1 for each text that is before, in or after a period, or else NaN."""
        times = self.times.utc if period.has_zone else self.times.local
        return np.select([times < period.start, times < period.end, times >= period.end], [-1, 0, 1], np.nan)


class Period(NamedTuple):
    """The time that a date stands for, in microseconds: all of 2024-01-31, or the whole minute of 10:30."""

    start: float
    end: float
    has_zone: bool

    @classmethod
    def parse(cls, text: str) -> "Period | None":
        """Reads a year, a month, a day or a time. Returns None for anything else, such as 2024-31-01."""
        if re.fullmatch(r"[0-9]{4}(-(0[1-9]|1[0-2]))?", text):
            year_or_month = np.datetime64(text)
            start, end = np.array([year_or_month, year_or_month + 1]).astype("datetime64[us]").astype(float)
            return cls(start, end, has_zone=False)
        start = Column.of(text).times.utc[0]
        if np.isnan(start):
            return None
        time = text[len("2024-01-31 ") :]
        clock = re.split(r"[^0-9:.,]", time)[0]
        return cls(start, start + _precision(clock), has_zone=clock != time)


def _precision(clock: str) -> float:
    """Returns the microseconds in the last unit that a time of day gives. An empty one is a whole day."""
    whole, _, fraction = clock.replace(",", ".").partition(".")
    if fraction:
        return max(1, 10 ** (6 - len(fraction)))
    units = (len(whole.replace(":", "")) + 1) // 2
    return 1e6 * (86_400, 3600, 60, 1)[min(units, 3)]


def _moment(text: str) -> tuple[float, float]:
    """Returns the microseconds since 1970 by the clock as written, and in UTC."""
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        return np.nan, np.nan
    offset = moment.utcoffset()
    if offset is None:
        local = (moment - _EPOCH) / _MICROSECOND
        return local, local
    local = (moment.replace(tzinfo=None) - _EPOCH) / _MICROSECOND
    return local, local - offset / _MICROSECOND


def composed(text: str) -> str:
    """Gives an accented letter its one usual encoding. Texts from macOS often have the accent as a second character."""
    return unicodedata.normalize("NFC", text)


def _composed(texts: pa.Array) -> pa.Array:
    is_wide = pc.invert(pc.string_is_ascii(texts))
    wide = [composed(text) for text in texts.filter(is_wide).to_pylist()]
    return pc.replace_with_mask(texts, is_wide, pa.array(wide, texts.type))


def _among(cells: pa.Array, texts: tuple[str, ...]) -> Mask:
    return np.asarray(pc.is_in(cells, pa.array(texts, cells.type)))


def _as_floats(texts: pa.Array) -> Float[np.ndarray, " texts"]:
    return texts.cast(pa.float64()).to_numpy(zero_copy_only=False)
