"""From what the user typed to files: brace ranges, globs, and what a folder holds."""

import collections
import functools
import glob
import itertools
import re
from pathlib import Path

from input_pipeline.errors import InputError
from input_pipeline.images.decoding import SUFFIXES
from input_pipeline.io import files
from input_pipeline.sources.image_files import visible
from input_pipeline.sources.shards import MAX_SHARDS

KINDS = {
    "webdataset": r".*\.(tar|tar\.gz|tgz)",
    "tfrecord": r".*\.(tfrecords?|tfrec)(-\d+-of-\d+)?",
    "array_record": r".*\.array_?record(-\d+-of-\d+)?",
    "parquet": r".*\.(parquet|pq)",
    "arrow": r".*\.(arrow|feather)",
    "folder": f".*({'|'.join(map(re.escape, SUFFIXES))})",
}
_KIND = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in KINDS.items()), re.IGNORECASE | re.DOTALL)

Found = dict[Path, files.Stamp]


def kind_of(name: str) -> str | None:
    match = _KIND.fullmatch(name)
    return match and match.lastgroup


def is_pattern(source: str) -> bool:
    return any(character in source for character in "{*?[")


def expand(source: str) -> Found:
    """Every name of a brace range must exist, and every glob must match."""
    from braceexpand import braceexpand

    try:
        patterns = list(itertools.islice(braceexpand(source), MAX_SHARDS + 1))
    except ValueError:
        raise InputError(f"{source} does not exist, and its braces do not match.") from None
    if len(patterns) > MAX_SHARDS:
        raise InputError(f"{source} names over the limit of {MAX_SHARDS:,} shards.")
    listing = functools.cache(files.listing)
    found: Found = {}
    for pattern in patterns:
        if not files.is_remote(pattern):
            paths = [Path(name) for name in sorted(glob.glob(str(files.path(pattern)), recursive=True))]
            matched = {path: files.stamp(path) for path in paths if path.is_file()}
        else:
            from fsspec.utils import glob_translate

            fixed = re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
            folder, rest = files.path(fixed), pattern[len(fixed) + 1 :]
            stamps = listing(folder, "/" in rest or "**" in rest)
            names = [rest] if rest in stamps else filter(re.compile(glob_translate(rest)).match, visible(stamps))
            matched = {folder / name: stamps[name] for name in names}
        if not matched:
            raise InputError(f"{pattern} {'matches no file' if is_pattern(pattern) else 'does not exist'}.")
        found |= matched
    return found


def main_kind(stamps: dict[str, files.Stamp]) -> str | None:
    """The kind that makes up most of a folder's bytes, so that a stray preview or archive does not decide."""
    sizes: collections.Counter[str] = collections.Counter()
    stems = {re.split(r"[./]", name)[0] for name in stamps if kind_of(name) not in (None, "parquet")}
    for name, stamp in stamps.items():
        # img2dataset puts a table of metadata beside each tar, TFRecord file or folder.
        if (kind := kind_of(name)) and not (kind == "parquet" and name.partition(".")[0] in stems):
            sizes[kind] += stamp.size
    return max(sizes, key=sizes.__getitem__, default=None)
