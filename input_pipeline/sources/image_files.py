"""Images that are a file each, on disk or in a bucket."""

import functools
import hashlib
import io
import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline.embeddings.identities import Identities
from input_pipeline.errors import InputError
from input_pipeline.images.decoding import SUFFIXES
from input_pipeline.io import columns, files
from input_pipeline.pairs import ImageFiles, ImageSet, NamedImages, strings

# Only a path with one of these can need cleaning: a backslash, ~, //, . or .., a last slash, #0, or a bracket.
_UNCLEAN = r"\\|^~|//|(^|/)\.\.?(/|$)|/$|#\d+$|^[\[{]"
_HIDDEN = re.compile(
    r"(?i)/(\.|(__MACOSX|@eaDir|@__thumb|[#@]recycle|[#~]snapshot|@Recently-Snapshot|\$Recycle\.Bin|Recycler"
    r"|System Volume Information|Network Trash Folder)/)"
)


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

    def location(self, index: int) -> str:
        return self.url(self.paths[index].as_py())

    def open(self, index: int) -> NamedBytes:
        url = self.location(index)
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
    kind = BucketFiles if remote else ImageFiles
    return kind(source, str(base), names, max_unreadable, paths)


def visible(names: Iterable[str]) -> list[str]:
    """Leaves out the hidden files, thumbnails and recycle bins that operating systems and file servers leave behind."""
    return [name for name in names if not _HIDDEN.search(f"/{name}")]


def common_folder(paths: list[str]) -> str:
    """Returns the deepest folder that holds all of these paths or addresses, with its last slash."""
    start = os.path.commonprefix(paths)  # noqa: RUF071 (commonpath would rewrite gs://, and refuses some mixtures)
    return start[: start.rfind("/") + 1]


def names_image(cell: str) -> bool:
    """True for a file name with an image's suffix, and for a URL."""
    return re.sub(r"#\d+$", "", cell).lower().endswith(SUFFIXES) or bool(re.fullmatch(r"https?://\S+", cell))


def clean_path(name: str) -> str:
    """Gives a path its one spelling, without what tables put around it."""
    if listed := re.fullmatch(r"""\[(["'])([^"']+)\1\]""", name):  # a list of one
        name = listed[2]
    if struct := re.fullmatch(r"""\{'bytes': None, 'path': (["'])(.+)\1\}""", name):  # from `Dataset.to_csv`
        name = struct[2]
    if "#" in name and names_image(name):  # Flickr8k numbers the captions: 1.jpg#0
        name = re.sub(r"#\d+$", "", name)
    if files.is_remote(name):
        return name
    return os.path.normpath(os.path.expanduser(name.replace("\\", "/")))


def clean_paths(names: pa.Array) -> pa.Array:
    """`clean_path` for a column. Python sees only the paths that may need it."""
    unclean = pc.and_not(pc.match_substring_regex(names, _UNCLEAN), pc.starts_with(names, "gs://"))
    if not pc.any(unclean).as_py():
        return names
    cleaned = columns.Strings()
    for rows in columns.chunks(len(names)):
        paths = pa.array(map(clean_path, names[rows].filter(unclean[rows]).to_pylist()), names.type)
        cleaned.add(pc.replace_with_mask(names[rows], unclean[rows], paths))
    return cleaned.finish()
