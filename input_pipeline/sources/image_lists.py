"""Cells that hold several images: as a list, or as paths with commas, semicolons, bars or spaces between them."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline.images.decoding import SUFFIXES
from input_pipeline.sources.captions import parse_list
from input_pipeline.sources.cell_text import TEXTS
from input_pipeline.sources.image_files import names_image

# A separator counts only after a suffix, so "mug, red.jpg" is one file.
_SUFFIX = f"(?:{'|'.join(map(re.escape, SUFFIXES))})"
_MAY_BE_LIST = rf"(?i){_SUFFIX}[,;|\s]|^[\[({{]|^array\("
_BETWEEN = re.compile(rf"(?i)({_SUFFIX})\s*[,;|\n][,;|\s]*")
_SPACED = re.compile(rf"(?i)\S+{_SUFFIX}(\s+[\w/.]\S*{_SUFFIX})+")


def may_have_lists(cells: pa.Array) -> bool:
    """False for the usual column, in which each cell is plainly one path."""
    return cells.type == TEXTS or bool(pc.any(pc.match_substring_regex(cells, _MAY_BE_LIST)).as_py())


def of_row(cells: Iterable[Any]) -> list[Any]:
    """Lists the images in a row's cells. Each is a path, bytes, or any other object that the cells hold."""
    return [image for cell in cells for image in _of_cell(cell)]


def _of_cell(cell: Any) -> Iterator[Any]:
    is_list = isinstance(cell, list) or (isinstance(cell, np.ndarray) and cell.dtype == object and cell.ndim == 1)
    for image in cell if is_list else [cell]:
        if isinstance(image, dict) and image.keys() & {"bytes", "path"}:  # Hugging Face's struct
            image = image.get("bytes") or image.get("path")
        if image is None or (isinstance(image, str | bytes) and not image):
            continue
        if isinstance(image, str) and not is_list:
            yield from _paths(image)
        else:
            yield image


def _paths(text: str) -> list[str]:
    listed = parse_list(text)
    if listed is not None and len(listed) != 1:  # `clean_path` reads a list of one
        return listed
    parts = [part for part in _BETWEEN.sub("\\1\0", text).split("\0") if part]
    if parts != [text] and all(map(names_image, parts)):
        return parts
    if _SPACED.fullmatch(text):
        return text.split()
    return [text]
