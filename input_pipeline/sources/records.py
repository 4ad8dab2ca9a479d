"""What formats without rows of paths share: records become an index, and indexes become pairs."""

import contextlib
import dataclasses
import datetime
import hashlib
import itertools
import logging
import numbers
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline.errors import InputError
from input_pipeline.images.decoding import SUFFIXES
from input_pipeline.io.columns import Strings, take
from input_pipeline.pairs import ImageSet, Pairs
from input_pipeline.sources import table
from input_pipeline.sources.image_files import image_files
from input_pipeline.sources.table import Options

log = logging.getLogger(__name__)

FIELDS_WITHIN = 4096  # records: any one of them may lack a field
# What WebDataset, img2dataset and TFDS call a caption. It wins over the usual names of tables.
CAPTION_FIELDS = ("txt", "captions/text", "image/caption")
NAME_FIELDS = ("key", "__key__", "image/filename", "file_name")

MAX_DEPTH = 16  # of nested fields
# For `json.loads`: ids such as 007 or 1e5 keep their spelling, and NaN is an empty cell.
JSON_AS_TEXT: dict[str, Any] = {"parse_int": str, "parse_float": str, "parse_constant": lambda _: None}

TEXTS = pa.list_(pa.large_string())
INDEX = pa.schema(
    {
        "name": pa.large_string(),
        "fault": pa.large_string(),  # why the record is left out, if it is
        "part": pa.int64(),
        "start": pa.int64(),
        "size": pa.int64(),
        "digest": pa.binary(16),
        "group": pa.large_string(),
        "split": pa.large_string(),
        "kept": pa.large_string(),
        "captions": TEXTS,
        "ids": TEXTS,
        "languages": TEXTS,
        "kinds": pa.list_(pa.int8()),
    }
)
PLACE = np.dtype([("shard", "i4"), ("part", "i4"), ("start", "i8"), ("size", "i8"), ("digest", "<u8", 2)])

MakeImages = Callable[[pa.Array, np.ndarray], ImageSet]  # from their names and places

_WRITTEN = (str, type(None), numbers.Number, np.generic, datetime.date, datetime.time, datetime.timedelta, uuid.UUID)


class Place(NamedTuple):
    """Where in its shard an image lies."""

    part: int
    start: int
    size: int
    digest: bytes

    @classmethod
    def of(cls, image: bytes, start: int = 0, part: int = 0) -> "Place":
        return cls(part, start, len(image), hashlib.sha256(image).digest()[:16])


class Record(NamedTuple):
    name: str
    place: Place | None
    fields: Mapping[str, Any]  # text, numbers, or lists of them
    fault: str = ""


def holds_image(field: str, options: Options) -> bool:
    if options.image_column:
        return table.plain(field) == table.plain(options.image_column)
    usual = re.fullmatch(r"(image|img|picture|photo)(bytes|data|encoded|raw)?", table.plain(field))
    return bool(usual) or f".{field.lower()}" in SUFFIXES


def one_image(cell: Any) -> Any:
    """The image in a cell, which may be a list of one or Hugging Face's struct of bytes and path. None if empty."""
    if isinstance(cell, list) or (isinstance(cell, np.ndarray) and cell.dtype == object and cell.ndim == 1):
        if len(cell) > 1:
            raise InputError("a list of several images, which leaves unclear which one the caption describes")
        cell = cell[0] if len(cell) else None
    if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:
        cell = cell.get("bytes") or cell.get("path")
    return None if isinstance(cell, str | bytes) and not cell else cell


def several_images(fields: Sequence[str]) -> str:
    return f"several images: {', '.join(fields)}; name one with --config.data.image_column={fields[0]}"


def name_of(fields: Mapping[str, Any], number: int, own: str = "") -> str:
    """What a record calls itself, first in the field `own`, or else its number."""
    for field in (own,) * bool(fields.get(own)) + NAME_FIELDS:
        with contextlib.suppress(InputError):
            if names := texts(fields.get(field), errors="replace"):
                return names[0] or str(number)
    return str(number)


def flatten(fields: Mapping[str, Any], prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """Spells nested fields as TFDS does: {"captions": [{"text": "a"}]} becomes {"captions/text": ["a"]}."""
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = {key: [item.get(key) for item in value] for key in {key: None for item in value for key in item}}
        nested = isinstance(value, dict) and depth < MAX_DEPTH
        flat |= flatten(value, f"{prefix}{name}/", depth + 1) if nested else {f"{prefix}{name}": value}
    return flat


def texts(value: Any, errors: str = "strict", depth: int = 0) -> list[str]:
    """A field's texts. Numbers and dates are written out, and anything else is an `InputError`."""
    if isinstance(value, list) and depth < MAX_DEPTH:
        return [text for item in value for text in texts(item, errors, depth + 1) or [""]]
    if isinstance(value, bytes):
        return [value.decode("utf-8-sig", errors).replace("\r\n", "\n").strip()]
    if not isinstance(value, _WRITTEN):
        raise InputError(f"a {type(value).__name__} where text is expected")
    # Half an emoji, left by a program that cut the caption short, is legal JSON but not text.
    return [] if value is None or value != value else [str(value).encode(errors="ignore").decode().strip()]


def kept_cells(values: Iterable[Any]) -> str:
    """Fields as in `Pairs.metadata`. A list is joined by commas, and booleans are spelled as in JSON."""
    cells = (str(x).lower() if isinstance(x, bool) else ", ".join(texts(x, errors="replace")) for x in values)
    return "\0".join(cell.replace("\0", "") for cell in cells)


def loose_record(name: str, fields: Mapping[str, Any]) -> Record:
    """A record whose image is a file of its own, known by its name."""
    return Record(name, place_of_file(name), flatten(fields))


def place_of_file(name: str) -> Place:
    return Place.of(name.encode(errors="surrogatepass"))


def read_loose(source: str, base: Path, found: Iterable[Record], options: Options) -> Pairs:
    """The pairs of records that name image files, of all splits, with paths that start at `base`."""

    def make_images(names: pa.Array, _: np.ndarray) -> ImageSet:
        table.refuse_urls(source, names[0].as_py(), options)
        return image_files(source, base, names, options.max_unreadable)

    return read_unindexed(source, found, options, make_images)


def read_unindexed(source: str, found: Iterable[Record], options: Options, make_images: MakeImages) -> Pairs:
    """`gather`, for records whose index is not kept."""
    indexes = (("", pa.Table.from_batches([batch])) for batch in index(source, found, options))
    return gather(source, indexes, options, make_images)


def index(where: object, records: Iterable[Record], options: Options) -> Iterator[pa.RecordBatch]:
    """A row for every record, even one that is left out, so that rows can be counted as the format counts them."""
    records, read = iter(records), None
    while chunk := list(itertools.islice(records, FIELDS_WITHIN)):
        read = read or _Columns(where, list({field: None for record in chunk for field in record.fields}), options)
        yield pa.record_batch([list(column) for column in zip(*map(read, chunk), strict=True)], schema=INDEX)


class _Columns:
    """Chooses among a shard's fields, and then turns its records into rows of the index."""

    def __init__(self, where: object, fields: list[str], options: Options) -> None:
        self.every_image, self.missing = options.only == "image", ""
        header = ["the image", *fields]
        caption = options.caption_column or next((field for field in CAPTION_FIELDS if field in fields), None)
        try:
            found = table.find_columns(
                where, header, dataclasses.replace(options, image_column=header[0], caption_column=caption)
            )
        except InputError as error:
            # Not raised, as other shards may have the column.
            bare = set(fields) <= set(NAME_FIELDS) and not options.keep_columns
            self.missing = "no caption" if bare else str(error).replace("the image, ", "")
            return
        # Class labels come as the named captions of every image.
        named = table.candidates(header, "caption", options) if options.caption_column else []
        self.captions, self.yfcc = [header[column] for column in found.captions or named], found.yfcc
        self.answers, self.kept = found.answers, [header[column] for column in found.kept]
        self.group, self.id, self.language, self.split = (
            None if column is None else header[column]
            for column in (found.group, found.id, found.language, found.split)
        )

    def __call__(self, record: Record) -> tuple:
        name = record.name.encode(errors="replace").decode()
        fault = record.fault or ("no image" if record.place is None else self.missing)
        if not fault:
            try:
                return name, "", *(record.place or ()), *self._annotations(record.fields)
            except UnicodeError:
                fault = "its text is not UTF-8"
            except InputError as error:
                fault = str(error)
        return name, fault.encode(errors="replace").decode(), 0, 0, 0, bytes(16), "", "", "", [], [], [], []

    def _annotations(self, fields: Mapping[Any, Any]) -> tuple:
        listed = [texts(fields.get(field)) for field in self.captions]
        listed = [[",".join(each)] for each in listed] if self.yfcc else listed  # a list of tags is one text
        found = [(text, kind) for kind, each in enumerate(listed) for text in each]
        kept = [place for place, (text, _) in enumerate(found) if text]
        if any("\0" in text for text, _ in found):
            raise InputError("its text has a NUL byte, as UTF-16 does; save it as UTF-8")
        if not kept:
            if not self.every_image:
                raise InputError("no caption")
            found, kept = [("", 0)], [0]

        def beside(field: str | None) -> list[str]:
            """A list as long as the captions has a value for each. Otherwise they share one."""
            values = texts(fields.get(field)) or [""]
            return [values[place if len(values) == len(found) else 0] for place in kept] if field else []

        group = "".join(texts(fields.get(self.group))[:1])
        split = ""
        with contextlib.suppress(InputError, UnicodeError):  # a column of that name may hold anything
            split = "".join(texts(fields.get(self.split))[:1])
            split = self.answers.get(split.lower(), "") if self.answers else split
        kinds = [found[place][1] if self.yfcc else -1 for place in kept]
        cells = kept_cells(map(fields.get, self.kept)) if self.kept else ""
        return group, split, cells, [found[place][0] for place in kept], beside(self.id), beside(self.language), kinds


def gather(
    source: str,
    indexes: Iterable[tuple[str, pa.Table]],
    options: Options,
    make_images: MakeImages,
) -> Pairs:
    """The pairs of all splits, from each shard's index and the prefix of its names."""
    columns = {name: Strings() for name in ("name", "group", "split", "kept", "captions", "ids", "languages")}
    places, counts, kinds, left_out = [], [], [], LeftOut(source)
    for shard, (prefix, rows) in enumerate(indexes):
        for batch in rows.to_batches():
            faulty = batch.filter(pc.not_equal(batch["fault"], ""))
            for name, fault in zip(faulty["name"].to_pylist(), faulty["fault"].to_pylist(), strict=True):
                left_out.add(prefix + name, fault)
            if len(batch := batch.filter(pc.equal(batch["fault"], ""))):
                columns["name"].add(pc.utf8_replace_slice(batch["name"], 0, 0, prefix))
                for name in ("group", "split", *["kept"] * bool(options.keep_columns)):
                    columns[name].add(batch[name])
                for name in ("captions", "ids", "languages"):
                    columns[name].add(batch[name].flatten())
                places.append(_places(shard, batch))
                counts.append(pc.list_value_length(batch["captions"]).to_numpy())
                kinds.append(batch["kinds"].flatten().to_numpy())
    if not places:
        raise left_out.everything()
    left_out.report()

    names, labels, splits, kept, captions, ids, languages = (column.finish() for column in columns.values())
    place, count, kind = map(np.concatenate, (places, counts, kinds))
    del places
    image = np.arange(len(place)) if options.only == "image" else _distinct(place["digest"], labels)
    first = np.unique(image, return_index=True)[1]
    if len(first) < len(place):
        names, place = take(names, first), place[first]
    images, record = make_images(names, place), np.arange(len(count)).repeat(count)
    return Pairs(
        images,
        image.repeat(count),
        captions,
        table.groups_of(source, images, image, labels) if options.group_column else np.arange(len(first)),
        ids=ids if len(ids) else None,
        languages=languages if len(languages) else None,
        kinds=kind if kind.max() >= 0 else None,
        group_labels=take(labels, record) if options.group_column else None,
        splits=take(splits, record) if pc.max(pc.binary_length(splits)).as_py() else None,
        metadata=take(kept, record) if options.keep_columns else None,
    )


def _places(shard: int, batch: pa.RecordBatch) -> np.ndarray:
    places = np.empty(len(batch), PLACE)
    places["shard"] = shard
    for name in ("part", "start", "size"):
        places[name] = batch[name].to_numpy()
    places["digest"] = np.frombuffer(b"".join(batch["digest"].to_pylist()), "<u8").reshape(-1, 2)
    return places


def _distinct(digests: np.ndarray, groups: pa.Array) -> np.ndarray:
    """Each record's image. Many sets repeat an image's bytes for each of its captions, which must stay a match."""
    buffer = pa.py_buffer(np.ascontiguousarray(digests))
    content = pa.Array.from_buffers(pa.binary(16), len(digests), [None, buffer]).dictionary_encode().indices.to_numpy()
    group = groups.dictionary_encode().indices.to_numpy()
    return pa.array(content.astype(np.int64) << 32 | group).dictionary_encode().indices.to_numpy()


class LeftOut:
    """Counts what a source holds in vain, and names the first few for each reason."""

    NAMED = 10

    def __init__(self, source: str) -> None:
        self.source = source
        self.names: dict[str, list[str]] = {}
        self.counts: dict[str, int] = {}

    def add(self, name: str, reason: str) -> None:
        self.counts[reason] = self.counts.get(reason, 0) + 1
        if self.counts[reason] <= self.NAMED:
            self.names.setdefault(reason, []).append(name)

    def report(self) -> None:
        for reason, count in itertools.islice(self.counts.items(), self.NAMED):
            names = ", ".join(self.names[reason]) + (", ..." if count > self.NAMED else "")
            log.warning("%s: leaving out %d (%s): %s.", self.source, count, reason.rstrip("."), names)

    def everything(self) -> InputError:
        reason = max(self.counts, key=self.counts.__getitem__, default=None)
        if reason and reason.endswith("."):  # a whole message about a column
            return InputError(reason)
        example = f" For example {self.names[reason][0]}: {reason}." if reason else ""
        return InputError(f"{self.source} has no image with a caption.{example}")
