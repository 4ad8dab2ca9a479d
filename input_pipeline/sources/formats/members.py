"""Files with the same stem are one sample: 17.jpg, 17.txt and 17.json, in a tar or in a folder."""

import collections
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from input_pipeline.images.decoding import PLUGIN_SUFFIXES, SUFFIXES
from input_pipeline.sources import batch, columns
from input_pipeline.sources.batch import NO_IMAGE, Record
from input_pipeline.sources.cell_text import JSON_AS_TEXT, flatten
from input_pipeline.sources.options import Options

MAX_TEXT = 1 << 20  # bytes
TEXT_SUFFIXES = ("txt", "text", "caption", "cls", "json")
_OR_APART = ", or give each its own text, as in 1.jpg.txt"

Handle = TypeVar("Handle")  # what the format needs to read a member


class Member(NamedTuple, Generic[Handle]):
    stem: str
    suffix: str
    name: str
    handle: Handle


class Members(Generic[Handle]):
    """Sorts files into samples, and makes a record of each."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.named = sorted({name.lower() for name in options.named_columns()}, key=len, reverse=True)
        self._split_in_json: bool | None = None  # told by the first

    def split(self, name: str) -> tuple[str, str]:
        """Cuts at the last dot, so that photo.v2.jpg goes with photo.v2.txt, unless a column like en.txt is named."""
        for suffix in self.named:
            if name.lower().endswith(f".{suffix}"):
                return name[: -len(suffix) - 1], suffix
        stem, _, suffix = name.rpartition(".")
        return stem, suffix.lower()

    def is_image(self, suffix: str) -> bool:
        if self.options.image_column:
            return suffix == self.options.image_column.lower()
        return f".{suffix}" in SUFFIXES

    def is_text(self, suffix: str) -> bool:
        return (suffix in TEXT_SUFFIXES or suffix in self.named) and not self.is_image(suffix)

    def samples(self, files: Iterable[tuple[str, Handle]]) -> Iterator[list[Member[Handle]]]:
        """Yields the members of each stem. A stem may be used again, if each time they are complete and adjacent."""
        members = (Member(*self.split(name), name, handle) for name, handle in files)
        wanted = [member for member in members if self.is_image(member.suffix) or self.is_text(member.suffix)]
        runs_by_stem: dict[str, list[list[Member[Handle]]]] = {}
        for stem, run in itertools.groupby(self._by_whole_names(wanted), lambda member: member.stem):
            runs_by_stem.setdefault(stem, []).append(list(run))
        for runs in runs_by_stem.values():
            joined = [member for run in runs for member in run]
            suffixes = sorted({member.suffix for member in joined})
            if len(runs) > 1 and all(sorted(member.suffix for member in run) == suffixes for run in runs):
                yield from runs
            else:
                yield joined

    def _by_whole_names(self, members: list[Member[Handle]]) -> list[Member[Handle]]:
        """Gives red.jpg.txt the stem of red.jpg. If there is a red.png too, each image's name becomes its stem."""
        if not any(member.stem.lower().endswith(SUFFIXES) for member in members):
            return members
        images = {f"{x.stem}.{x.suffix}": x for x in members if self.is_image(x.suffix)}
        images_of_stem = collections.Counter(image.stem for image in images.values())
        present = {(member.stem, member.suffix) for member in members}
        stems = {}
        for text in members:
            image = images.get(".".join(self.split(text.stem)))
            if image is None or text.stem in images_of_stem:
                continue
            if images_of_stem[image.stem] > 1:
                stems[image.name] = text.stem
            elif (image.stem, text.suffix) not in present:
                stems[text.name] = image.stem
        return [member._replace(stem=stems.get(member.name, member.stem)) for member in members]

    def record(
        self, sample: list[Member[Handle]], read: Callable[[Handle], bytes], place: Callable[[Handle], bytes]
    ) -> Record:
        """Makes a sample's record. `read` gives the content of a text member, and `place` says where an image lies."""
        stem, by_suffix = sample[0].stem, {member.suffix: member for member in sample}
        if len(by_suffix) < len(sample):
            return Record({}, stem, fault="repeated names leave unclear which caption is which image's")
        images = [member for member in sample if self.is_image(member.suffix)]
        # Beside a phone's HEIC photo, a JPEG of the same name is its copy.
        images = [image for image in images if f".{image.suffix}" not in PLUGIN_SUFFIXES] or images
        if len(images) > 1:
            return Record({}, images[0].name, fault=batch.several_images([x.suffix for x in images]) + _OR_APART)
        if not images:
            named = self.options.image_column
            return Record({}, sample[0].name, fault=f"no .{named}, the image column" if named else NO_IMAGE)
        fields, fault = self._fields(by_suffix, read)
        if fault:
            return Record({}, images[0].name, fault=fault)
        return Record({"key": stem, "__key__": stem} | fields, images[0].name, place(images[0].handle))

    def _fields(self, sample: dict[str, Member[Handle]], read: Callable[[Handle], bytes]) -> tuple[dict[str, Any], str]:
        """Returns the fields of the .json and then the other texts by suffix, or else a fault."""
        # img2dataset repeats the caption in the JSON, which then need not be read.
        named_elsewhere = set(self.named) - set(sample) - {"key", "__key__"}
        needs_json = "txt" not in sample or self.options.yfcc or named_elsewhere
        fields: dict[str, Any] = {}
        for suffix in sorted(filter(self.is_text, sample), key=lambda suffix: suffix != "json"):
            if suffix == "json" and not needs_json:
                fields |= self._split_field(sample[suffix].handle, read)
                continue
            text = read(sample[suffix].handle)
            if len(text) > MAX_TEXT:
                return {}, f"its .{suffix} is over the limit of {MAX_TEXT:,} bytes"
            try:
                fields |= _json_fields(text) if suffix == "json" else {suffix: text}
            except (ValueError, RecursionError):
                return {}, "its .json is not JSON"
        return fields, ""

    def _split_field(self, handle: Handle, read: Callable[[Handle], bytes]) -> dict[str, Any]:
        """Takes the split from a JSON that is otherwise not needed. Such files are read only if the first has one."""
        if self._split_in_json is False:
            return {}
        try:
            fields = _json_fields(read(handle))
        except (json.JSONDecodeError, UnicodeError, RecursionError):
            return {}
        names = list(fields)
        place = columns.split_column(names)
        self._split_in_json = self._split_in_json or place is not None
        return {} if place is None else {names[place]: fields[names[place]]}


def _json_fields(text: bytes) -> dict[str, Any]:
    value = json.loads(text, **JSON_AS_TEXT)
    return dict(flatten(value if isinstance(value, dict) else {"json": value}))
