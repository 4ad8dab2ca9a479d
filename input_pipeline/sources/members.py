"""Files that share a stem are one sample: 17.jpg, 17.txt and 17.json, in a tar or in a folder."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from input_pipeline.images.decoding import SUFFIXES
from input_pipeline.sources import records
from input_pipeline.sources.records import Place, Record
from input_pipeline.sources.table import Options, split_column

MAX_TEXT = 1 << 20  # bytes
TEXT_SUFFIXES = ("txt", "text", "caption", "cls", "json")

T = TypeVar("T")


class Members(Generic[T]):
    """Sorts members, each a name and a handle, into samples."""

    def __init__(self, options: Options) -> None:
        self.options = options
        roles = ("image", "caption", "group", "id", "language")
        self.named = [name.lower() for role in roles if (name := getattr(options, f"{role}_column"))]
        self._split_in_json: bool | None = None  # told by the first

    def split(self, name: str) -> tuple[str, str]:
        """At the last dot, so that photo.v2.jpg goes with photo.v2.txt, unless a column such as en.txt is named."""
        for suffix in sorted(self.named, key=len, reverse=True):
            if name.lower().endswith(f".{suffix}"):
                return name[: -len(suffix) - 1], suffix
        stem, _, suffix = name.rpartition(".")
        return stem, suffix.lower()

    def is_image(self, suffix: str) -> bool:
        return suffix == self.options.image_column.lower() if self.options.image_column else f".{suffix}" in SUFFIXES

    def is_text(self, suffix: str) -> bool:
        return (suffix in TEXT_SUFFIXES or suffix in self.named) and not self.is_image(suffix)

    def samples(self, members: Iterable[tuple[str, T]]) -> Iterator[tuple[str, dict[str, tuple[str, T]] | None]]:
        """Each stem with its members by suffix, or with None where it is unclear which belong together."""
        runs: dict[str, list[list[tuple[str, tuple[str, T]]]]] = {}
        split = ((*self.split(name), (name, handle)) for name, handle in members)
        wanted = (member for member in split if self.is_image(member[1]) or self.is_text(member[1]))
        for stem, run in itertools.groupby(wanted, lambda member: member[0]):
            runs.setdefault(stem, []).append([member[1:] for member in run])
        for stem, found in runs.items():
            joined = [member for run in found for member in run]
            if len(dict(joined)) == len(joined):
                yield stem, dict(joined)
            elif all(len(dict(run)) == len(run) == len(dict(joined)) for run in found):  # a stem that is used again
                yield from ((stem, dict(run)) for run in found)
            else:
                yield stem, None

    def record(
        self,
        stem: str,
        sample: dict[str, tuple[str, T]] | None,
        place: Callable[[T], Place],
        content: Callable[[T], bytes],
    ) -> Record:
        if sample is None:
            return Record(stem, None, {}, "repeated names leave unclear which caption is which image's")
        images = [suffix for suffix in sample if self.is_image(suffix)]
        if len(images) > 1:
            return Record(sample[images[0]][0], None, {}, records.several_images(images))
        if not images:
            named = self.options.image_column
            return Record(next(iter(sample.values()))[0], None, {}, f"no .{named}, the image column" if named else "")
        name, handle = sample[images[0]]
        # img2dataset repeats the caption in the JSON, which then need not be read.
        needs_json = "txt" not in sample or self.options.yfcc or set(self.named) - set(sample) - {"key", "__key__"}
        fields: dict[str, Any] = {"key": stem, "__key__": stem}
        for suffix in sorted(filter(self.is_text, sample), key=lambda suffix: suffix != "json"):
            if suffix == "json" and not needs_json:
                fields |= self._split_field(functools.partial(content, sample[suffix][1]))
                continue
            text = content(sample[suffix][1])
            if len(text) > MAX_TEXT:
                return Record(name, None, {}, f"its .{suffix} is over the limit of {MAX_TEXT:,} bytes")
            try:
                fields |= _json_fields(text) if suffix == "json" else {suffix: text}
            except (ValueError, RecursionError):
                return Record(name, None, {}, "its .json is not JSON")
        return Record(name, place(handle), fields)

    def _split_field(self, read: Callable[[], bytes]) -> dict[str, Any]:
        """The split, from a JSON that is otherwise not needed. Such files are read only if the first has one."""
        if self._split_in_json is False:
            return {}
        try:
            fields = _json_fields(read())
        except (json.JSONDecodeError, UnicodeError, RecursionError):
            return {}
        column = split_column(list(fields))
        self._split_in_json = self._split_in_json or column is not None
        return {} if column is None else {"split": list(fields.values())[column]}


def _json_fields(text: bytes) -> dict[str, Any]:
    value = json.loads(text, **records.JSON_AS_TEXT)
    return records.flatten(value if isinstance(value, dict) else {"json": value})
