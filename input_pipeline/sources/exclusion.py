"""`data.exclude`: a table of images to leave out, in any spelling of their paths."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool

from input_pipeline.errors import InputError
from input_pipeline.images.decoding import SUFFIXES
from input_pipeline.io import files
from input_pipeline.pairs import ImageFiles, ImageSet, Pairs, image_names, location, sources_in
from input_pipeline.sources.formats import delimited
from input_pipeline.sources.image_files import BucketFiles, clean_path, clean_paths
from input_pipeline.sources.options import Options

log = logging.getLogger(__name__)

NAMED = 10  # entries that a message names
_SUFFIX = f"(?i)({'|'.join(map(re.escape, SUFFIXES))})$"


def without(lanes: Sequence[Pairs], table: str, total: Callable[[list[int]], int] = sum) -> list[Pairs]:
    """Leaves out the images that a table lists, with all their captions.

    An entry is an image's name in the source, or a path to its file. A relative path may start at the images' folder,
    at the table or at the working directory. Entries that match no image are named in a warning.

    Args:
        lanes: This host's pairs.
        table: A CSV or TSV file with a column of paths.
        total: Sums a count for each lane, those of the other hosts too.

    Raises:
        InputError: If the table cannot be read, or lists every image.
    """
    entries, source = _read_entries(table), lanes[0].pictures.unreadable.source
    excluded, unmatched = [], np.ones(len(entries), bool)
    for pairs in lanes:
        listed, matched = _match(pairs.pictures, entries, files.path(table).parent)
        if listed.all():
            raise InputError(f"{table} leaves out every image of {source}.")
        excluded.append(listed)
        unmatched &= ~matched

    counts = [int(listed.sum()) for listed in excluded]
    count = total(counts)
    if count:
        log.info("%s: leaving out the %d images that %s lists.", source, count, table)
    elif entries:
        log.warning("%s lists no image of %s, whose first is called %s.", table, source, lanes[0].pictures.name(0))
    if count == sum(counts) and unmatched.any():
        examples = ", ".join(entries[place] for place in np.flatnonzero(unmatched)[:NAMED])
        log.warning(
            "%d of the entries of %s match no image in use of %s: %s.", unmatched.sum(), table, source, examples
        )
    elif count < len(entries):  # other hosts hold images too, so this one cannot tell which entries they are
        log.warning("%s has %d entries, and they match only %d images of %s.", table, len(entries), count, source)
    return [pairs.filter(~listed[pairs.picture]) for pairs, listed in zip(lanes, excluded, strict=True)]


def _read_entries(table: str) -> list[str]:
    path = files.path(table)
    if not path.exists():
        raise InputError(f"data.exclude={table} does not exist.")
    batches = delimited.table(path).rows(Options(only="image"))
    entries = (entry for rows in batches for entry in rows["image"].to_pylist() if entry)
    # `files.write_csv` puts an apostrophe before a name that a spreadsheet would run as a formula.
    return list(dict.fromkeys(re.sub(r"^'(?=[=+\-@])", "", entry) for entry in entries))


def _match(
    images: ImageSet, entries: list[str], table_folder: Path
) -> tuple[Bool[np.ndarray, " images"], Bool[np.ndarray, " entries"]]:
    """Says which images are listed, and which entries list an image."""
    names = _one_spelling(image_names(images))
    listed_names = _one_spelling(pa.array(entries, pa.large_string()))
    # A table may name its images without their suffix.
    bare_names = pc.replace_substring_regex(listed_names, _SUFFIX, "")
    listed = np.array(pc.is_in(names, pa.concat_arrays([listed_names, bare_names])))
    matched = np.array(pc.or_(pc.is_in(listed_names, names.filter(listed)), pc.is_in(bare_names, names.filter(listed))))
    if matched.all():
        return listed, matched

    # Resolving a path is slow, so only images with the file name of some entry are resolved.
    alike = np.flatnonzero(pc.is_in(_stems(names), _stems(listed_names.filter(~matched))))
    by_file: dict[str, list[int]] = {}
    folders = {each.base for each in sources_in(images) if isinstance(each, ImageFiles | BucketFiles)}
    folders |= {str(table_folder), os.getcwd()}
    for image in alike.tolist():
        file = location(images, image)
        if os.path.isabs(file) or files.is_remote(file):  # an image in a shard has no path
            by_file.setdefault(_resolve("", file), []).append(image)
    for place in np.flatnonzero(~matched).tolist():
        path = clean_path(entries[place])
        found = [image for folder in folders for image in by_file.get(_resolve(folder, path), ())]
        listed[found] = True
        matched[place] = bool(found)
    return listed, matched


def _one_spelling(paths: pa.Array) -> pa.Array:
    return pc.utf8_normalize(clean_paths(paths), "NFD")


def _stems(paths: pa.Array) -> pa.Array:
    """Takes each path's file name, up to its first dot."""
    return pc.replace_substring_regex(paths, r"(?s)^(?:.*/)?([^./]*)[^/]*$", r"\1")


def _resolve(folder: str, path: str) -> str:
    if not files.is_remote(path):
        path = os.path.join(folder, path)
    return path if files.is_remote(path) else os.path.realpath(path)
