"""A .json file of pairs, in whichever of the usual shapes it has."""

import json
from pathlib import Path
from typing import Any

from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.pairs import Pairs
from input_pipeline.sources import image_folder, splits
from input_pipeline.sources.formats import coco, json_lines
from input_pipeline.sources.records import JSON_AS_TEXT
from input_pipeline.sources.table import Options, candidates, collect, in_chunks, names_image


def read(path: Path, options: Options) -> Pairs:
    """Reads COCO's and Karpathy's files, a list of objects, an object of columns, and a map from image to captions."""
    try:
        content = json.loads(files.read_bytes(path), **JSON_AS_TEXT)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a table of pairs.") from None
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" or not error.doc.lstrip().startswith("{") or error.doc.lstrip()[1:2] == "\n":
            raise InputError(f"{path} is damaged or not JSON: {error}.") from None
        pairs = json_lines.read(path, options)  # as `datasets` saves under this suffix
    else:
        if coco.fits(content):
            return coco.read(path, content, options)
        rows = json_lines.rows(path, enumerate(_objects(path, content, options), 1), options, "item")
        pairs = collect(path, in_chunks(rows), options)
    return image_folder.select_and_find(path, pairs, options)


def _objects(path: Path, content: Any, options: Options) -> list[dict[str, Any]]:
    image, caption = options.image_column or "image", options.caption_column or "caption"
    if isinstance(content, dict) and content:
        values = list(content.values())
        if any(candidates(list(content), role, options) for role in ("image", "caption")):
            if all(isinstance(each, dict) and each.keys() == values[0].keys() for each in values):  # pandas' default
                return [{name: column[row] for name, column in content.items()} for row in values[0]]
            if all(isinstance(each, list) and len(each) == len(values[0]) for each in values) and len(values) > 1:
                return [dict(zip(content, row, strict=True)) for row in zip(*values, strict=True)]
            if not any(map(_is_table, values)):  # JSON Lines of one line
                return [content]
        header, data = content.get("columns"), content.get("data")  # pandas' orient="split"
        if isinstance(header, list) and isinstance(data, list) and all(isinstance(row, list) for row in data):
            return [dict(zip(map(str, header), row, strict=False)) for row in data]
        tables = {name: each for name, each in content.items() if _is_table(each)}
        if tables and all(map(splits.is_name, tables)):
            return [{"split": name} | row for name, each in tables.items() for row in each]
        if len(tables) == 1 and not names_image(next(iter(tables))):
            return next(iter(tables.values()))
        if all(isinstance(each, dict) and candidates(list(each), "image", options) for each in values):
            return values
        if all(isinstance(each, dict) for each in values):
            return [{image: name} | each for name, each in content.items()]
        if names_image(next(iter(content))) or not any(isinstance(each, dict) for each in values):
            return [{image: name, "captions" if _is_table(each) else caption: each} for name, each in content.items()]
    elif _is_table(content):
        return content
    elif isinstance(content, list) and content and all(isinstance(each, list) and len(each) == 2 for each in content):
        step = -1 if names_image(str(content[0][1])) else 1
        return [dict(zip((image, caption), each[::step], strict=True)) for each in content]
    held = f"an object with the keys {', '.join(content)[:200]}" if isinstance(content, dict) else "no list of objects"
    raise InputError(
        f'{path} holds {held}. Pairs in JSON are a list such as [{{"image": "1.jpg", "caption": "A dog"}}], '
        "or a COCO caption file."
    )


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) for row in value)
