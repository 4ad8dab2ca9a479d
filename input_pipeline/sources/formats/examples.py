"""tf.train.Example records, in TFRecord and ArrayRecord files."""

import abc
import contextlib
import functools
import itertools
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import google_crc32c

from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.io.tf import tensorflow
from input_pipeline.sources import batch, columns
from input_pipeline.sources.batch import NO_IMAGE, UNREADABLE, Batch, DamagedError, Record
from input_pipeline.sources.formats.hugging_face import name_of_class
from input_pipeline.sources.options import Options
from input_pipeline.sources.shards import CHUNK, Shard

_importing = threading.Lock()


class Examples(Shard):
    """`classes` has the names for the class numbers of some features, which only a data set's description knows."""

    def __init__(
        self,
        path: Path,
        stamp: files.Stamp,
        records_wanted: range | None = None,
        classes: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        super().__init__(path, stamp, records_wanted)
        self.settings = self.classes = classes or {}

    @abc.abstractmethod
    def records(self, options: Options) -> Iterator[Record]: ...

    def batches(self, options: Options) -> Iterator[Batch]:
        return batch.of_records(enumerate(map(self._with_class_names, self.records(options))), options)

    def _with_class_names(self, record: Record) -> Record:
        named = {feature: name_of_class(record.fields.get(feature), names) for feature, names in self.classes.items()}
        return record._replace(fields={**record.fields, **named})


class TFRecord(Examples):
    """Read without tf.data, which cannot tell where a record lies."""

    tokenize_in_graph = True

    def records(self, options: Options) -> Iterator[Record]:
        if not self.stamp.size:
            raise DamagedError("is empty or cut off")
        with self.open() as file:
            for number in itertools.count():
                if not (header := file.read(12)):
                    return
                if len(header) == 12 and header[8:] != _checksum(header[:8]):
                    raise DamagedError(f"is damaged at record {number}" if number else "is not a plain TFRecord file")
                start, size = file.tell(), int.from_bytes(header[:8], "little")
                if start + size + 4 > self.stamp.size:
                    raise DamagedError(f"is cut off in record {number}")
                example = file.read(size)
                if file.read(4) == _checksum(example):
                    yield _record(example, number, options, start)
                else:
                    yield Record({}, str(number), fault=f"{UNREADABLE}: a wrong checksum")


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


class ArrayRecord(Examples):
    """A part is a record. The library reads only real files, so a remote shard is fetched whole."""

    def records(self, options: Options) -> Iterator[Record]:
        with self._reader() as reader:
            count = reader.num_records()
            for first in range(0, count, 256):
                for number, example in enumerate(reader.read(first, min(first + 256, count)), first):
                    yield _record(example, number, options, part=number)

    def image(self, part: int, start: int, size: int, options: Options) -> bytes:
        with self._reader() as reader:
            return reader.read([part])[0][start : start + size]

    @contextlib.contextmanager
    def _reader(self) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            name, opener = str(self.path), _open_for_reuse
            if self.remote:
                stack.enter_context(self.cache.open((self.key, "whole"), self._fetch))
                # A reader that stayed open would keep a file on disk after the cache has dropped it.
                name, opener = str(self.cache.path((self.key, "whole"))), _open_array_record
            try:
                reader, lock = opener(name, self.key)
                with lock:
                    yield reader
            except RuntimeError as error:
                raise DamagedError(f"is cut off or damaged ({str(error).splitlines()[0][:200]})") from None

    def _fetch(self, whole: Any) -> None:
        for start in range(0, self.stamp.size, CHUNK):
            whole.write(files.read_range(self.path, start, min(CHUNK, self.stamp.size - start)))


SHARDS: dict[str | None, type[Examples]] = {"tfrecord": TFRecord, "array_record": ArrayRecord}


def _open_array_record(name: str, version: object) -> tuple[Any, threading.Lock]:
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError:
        raise InputError("Reading ArrayRecord files needs the package array-record.") from None
    reader = ArrayRecordReader(name, "readahead_buffer_size:0,max_parallelism:0", file_reader_buffer_size=32768)
    if not reader.ok():
        reader.close()  # raises the reason
    return reader, threading.Lock()


_open_for_reuse: Callable[..., Any] = functools.lru_cache(128)(_open_array_record)


def _record(example: bytes, number: int, options: Options, start: int = 0, part: int = 0) -> Record:
    from google.protobuf.message import DecodeError

    try:
        features = _example_class().FromString(example).features.feature
    except DecodeError:
        return Record({}, str(number), fault="not a tf.train.Example")
    kinds = {name: features[name].WhichOneof("kind") for name in sorted(features)}
    fields = {name: list(getattr(features[name], kind).value) if kind else [] for name, kind in kinds.items()}
    name = _name(fields, number)
    images = [field for field in fields if kinds[field] == "bytes_list" and columns.holds_image(field, options)]
    if len(images) > 1:
        return Record({}, name, fault=batch.several_images(images))
    if not images:
        return Record({}, name, fault=f"no image among {', '.join(fields)}; see --config.data.image_column")
    values = fields.pop(images[0])
    if len(values) > 1:
        return Record(fields, name, fault="several images in one field")
    if not any(values):
        return Record(fields, name, fault=NO_IMAGE)
    return Record(fields, name, batch.place_of(values[0], start + example.find(values[0]), part))


def _name(fields: Mapping[str, list[Any]], number: int) -> str:
    """Returns what a record calls itself, or else its number."""
    for field in columns.NAME_FIELDS:
        for value in fields.get(field, ()):
            name = value.decode("utf-8-sig", "replace") if isinstance(value, bytes) else str(value)
            return name.strip() or str(number)
    return str(number)


@functools.cache
def _example_class() -> Any:
    with _importing:
        if (tf := tensorflow()) is None:
            raise InputError("Reading TFRecord and ArrayRecord files needs TensorFlow.")
    return tf.train.Example
