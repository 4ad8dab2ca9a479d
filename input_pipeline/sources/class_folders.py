"""A folder for each class, named after it."""

import logging
from pathlib import Path

import numpy as np
import pyarrow as pa

from input_pipeline.dataset import Classes
from input_pipeline.errors import InputError
from input_pipeline.images import SUFFIXES
from input_pipeline.io import files
from input_pipeline.sources.common.loose import image_files, visible

log = logging.getLogger(__name__)


def read(source: str, root: Path, max_unreadable: float) -> Classes:
    found: dict[str, list[str]] = {}
    for name in visible(files.listing(root)):
        if "/" in name and name.lower().endswith(SUFFIXES):
            found.setdefault(name.partition("/")[0], []).append(name)
    classes = dict(sorted(found.items()))
    if len(classes) < 2:
        raise InputError(f"{source} needs a folder of pictures for each of two or more classes; it has {len(classes)}.")
    others = visible(f"{entry.name}/" for entry in root.iterdir() if entry.name not in classes and entry.is_dir())
    if others:
        log.warning("%s: folders without pictures are not classes: %s.", source, ", ".join(sorted(others)[:10]))
    try:
        names = pa.array([name for members in classes.values() for name in members], pa.large_string())
    except UnicodeEncodeError as error:
        raise InputError(f"{source} has a picture whose name is not UTF-8: {error.object!a}. Rename it.") from None
    label = np.repeat(np.arange(len(classes)), [len(members) for members in classes.values()])
    images = image_files(source, root, names, max_unreadable)
    return Classes(images, label, [name.replace("_", " ") for name in classes])
