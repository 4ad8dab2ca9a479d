"""Images that are a file each, on disk or in a bucket."""

import functools
import hashlib
import io
import posixpath
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from input_pipeline.embeddings.store import Identities
from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.pairs import ImageFiles, ImageSet, NamedImages, strings


class NamedBytes(io.BytesIO):
    """An image in memory that messages can name."""

    def __init__(self, content: bytes, name: str) -> None:
        super().__init__(content)
        self.label = name


class BucketFiles(NamedImages):
    """A request an image: right for one embedding pass, and slow for live training, which wants shards."""

    def __init__(
        self, source: str, base: str, names: pa.Array, max_unreadable: float, paths: pa.Array | None = None
    ) -> None:
        super().__init__(source, names, max_unreadable)
        self.base, self.paths = base, names if paths is None else paths

    def open(self, index: int) -> NamedBytes:
        url = self.url(self.paths[index].as_py())
        try:
            return NamedBytes(files.read_bytes(files.path(url)), url)
        except FileNotFoundError:
            raise InputError(f"{url}: No such file") from None

    @functools.cached_property
    def identities(self) -> Identities:
        """Hashes of name, size and modification time, from a listing of each folder. A missing file gets zeros."""
        listing = functools.cache(lambda folder: files.listing(files.path(folder), recursive=False))
        digests = bytearray()
        for index, url in enumerate(map(self.url, strings(self.paths))):
            folder, _, file = url.rpartition("/")
            if stamp := listing(folder).get(file):
                digests += hashlib.blake2b(repr((url, *stamp)).encode(), digest_size=16).digest()
            else:
                self.unreadable.add(index, f"{url}: No such file")
                digests += bytes(16)
        return np.frombuffer(digests, "<u8").reshape(-1, 2)

    def url(self, name: str) -> str:
        url = name if files.is_remote(name) else posixpath.join(self.base, name)
        return "gs://" + posixpath.normpath(url.removeprefix("gs://")) if files.is_remote(url) else url


def image_files(
    source: str, base: str | Path, names: pa.Array, max_unreadable: float, paths: pa.Array | None = None
) -> ImageSet:
    remote = files.is_remote(base) or files.is_remote(names[0].as_py())
    return (BucketFiles if remote else ImageFiles)(source, str(base), names, max_unreadable, paths)


def visible(names: Iterable[str]) -> list[str]:
    """Without what operating systems and tools leave behind."""
    return [name for name in names if "/." not in f"/{name}" and "__MACOSX/" not in name]
