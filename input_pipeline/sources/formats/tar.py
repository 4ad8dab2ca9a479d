"""WebDataset's tars, which img2dataset and CLIP_benchmark also write."""

import contextlib
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from input_pipeline.io import files
from input_pipeline.sources import batch
from input_pipeline.sources.batch import Batch, DamagedError, Record
from input_pipeline.sources.formats.members import MAX_TEXT, Members
from input_pipeline.sources.image_files import visible
from input_pipeline.sources.options import Options
from input_pipeline.sources.shards import MAX_IMAGE, Shard

BLOCK = 512
_ZEROS = bytes(BLOCK)


class Tar(Shard):
    """With `caption_a_line`, as in CLIP_benchmark's sets, each line of a .txt is a caption. Otherwise the whole is."""

    def __init__(self, path: Path, stamp: files.Stamp, caption_a_line: bool = False) -> None:
        super().__init__(path, stamp)
        self.settings = self.caption_a_line = caption_a_line

    def batches(self, options: Options) -> Iterator[Batch]:
        return batch.of_records(enumerate(self.records(options)), options)

    def records(self, options: Options) -> Iterator[Record]:
        members: Members[bytes] = Members(options)
        found = []  # each member's name, with an image's place or a text's content
        damage = None
        with self._plain() as file:
            try:
                for name, start, size in entries(file):
                    suffix = members.split(name)[1]
                    if not visible([name]):
                        continue
                    if members.is_image(suffix):
                        found.append((name, batch.place_of(_exactly(file, size, name), start)))
                    elif members.is_text(suffix):
                        found.append((name, _exactly(file, min(size, MAX_TEXT + 1), name)))
            except DamagedError as error:
                damage = error
        for sample in members.samples(found):
            record = members.record(sample, read=bytes, place=bytes)
            if self.caption_a_line and isinstance(text := record.fields.get("txt"), bytes):
                record = record._replace(fields={**record.fields, "txt": text.split(b"\n")})
            yield record
        if damage:
            raise damage

    def _plain(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        return self.open()


class GzippedTar(Tar):
    """Can only be read from its start, so it is unpacked into the cache whole."""

    streamed = True

    def image(self, part: int, start: int, size: int, options: Options) -> bytes:
        return self.cache.read((self.key, "unpacked"), self._unpack, start, size)

    def _plain(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        return self.cache.open((self.key, "unpacked"), self._unpack)

    def _unpack(self, plain: IO[bytes]) -> None:
        # Damage ends the tar early, and is reported as that.
        with (
            self.open() as file,
            gzip.open(file) as packed,
            contextlib.suppress(EOFError, gzip.BadGzipFile, zlib.error),
        ):
            while piece := packed.read1(1 << 20):
                plain.write(piece)


def shard(path: Path, stamp: files.Stamp, caption_a_line: bool) -> Tar:
    kind = GzippedTar if path.name.lower().endswith("gz") else Tar
    return kind(path, stamp, caption_a_line)


def entries(file: IO[bytes]) -> Iterator[tuple[str, int, int]]:
    """Yields each regular file's name, start and size, with `file` at its start.

    Python's tarfile is several times slower, and ends without a word where a tar is cut off between two members.
    """
    position, ended, name = 0, False, ""
    extended: dict[bytes, bytes] = {}
    while True:
        file.seek(position)
        header = file.read(BLOCK)
        position += BLOCK
        if len(header) < BLOCK:
            if ended:
                return
            raise DamagedError(f"is cut off after {name}" if name else "is empty or cut off")
        ended = header == _ZEROS
        if ended:  # another tar may be joined on
            continue
        try:
            size, kind = _size(header, extended), header[156:157]
        except ValueError:
            raise DamagedError(f"is damaged after {name}" if name else "is not a tar file") from None
        if kind == b"L":  # GNU's long name
            extended[b"path"] = _exactly(file, size, name).rstrip(b"\0")
        elif kind == b"x":  # POSIX's lines of "length key=value"
            for line in _exactly(file, size, name).split(b"\n"):
                key, _, value = line.partition(b" ")[2].partition(b"=")
                extended[key] = value
        else:
            if kind in b"07\0":
                name = (extended.get(b"path") or _name(header)).decode(errors="surrogateescape").removeprefix("./")
                yield name, position, size
            extended = {}
        position += size + -size % BLOCK


def _size(header: bytes, extended: dict[bytes, bytes]) -> int:
    # Adler-32's lower half is 1 + the sum of the bytes, exact for 256 of them, and far quicker than sum().
    total = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2
    if int(header[148:156].strip(b" \0"), 8) != total - sum(header[148:156]) + 8 * ord(" "):
        raise ValueError
    size = int(extended[b"size"]) if b"size" in extended else int(header[124:136].strip(b" \0") or b"0", 8)
    if size < 0:
        raise ValueError
    return size


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    folder = header[345:500].partition(b"\0")[0]
    if folder and header[257:263] == b"ustar\0":
        return folder + b"/" + name
    return name


def _exactly(file: IO[bytes], size: int, name: str) -> bytes:
    if size > MAX_IMAGE:
        raise DamagedError(f"holds {name}, which is over the limit of {MAX_IMAGE:,} bytes")
    if len(content := file.read(size)) < size:
        raise DamagedError(f"is cut off at {name}")
    return content
