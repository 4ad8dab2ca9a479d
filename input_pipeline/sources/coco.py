"""COCO's caption files, and Karpathy's, which assign the images of COCO and Flickr to splits."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from input_pipeline.dataset import Pairs
from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.sources.common.records import Record
from input_pipeline.sources.common.table import Options
from input_pipeline.sources.folders import loose_record, read_loose

KARPATHY = {"karpathy_train": "train+restval", "karpathy_val": "val", "karpathy_test": "test"}


def read(path: Path, options: Options, split: str | None = None) -> Pairs:
    content = files.read_json(path)
    try:
        if "annotations" not in content:
            found = list(_karpathy(path, content["images"], split))
        elif split:
            raise InputError(f"{path} has no splits. Leave out @{split}.")
        else:
            found = list(_coco(path, content["images"], content["annotations"]))
    except (KeyError, TypeError, AttributeError):
        raise InputError(
            f"{path} is not a COCO caption file, which has images (id, file_name) and annotations (image_id, caption). "
            "If it has a JSON object on each line, add --config.data.format=jsonl."
        ) from None
    return read_loose(str(path), _base(path, [record.name for record in found if record.place]), found, options)


def _coco(path: Path, images: list[dict[str, Any]], annotations: list[dict[str, Any]]) -> Iterator[Record]:
    notes: dict[str, list[dict[str, Any]]] = {}
    for annotation in annotations:
        notes.setdefault(str(annotation["image_id"]), []).append(annotation)
    names: dict[str, str] = {}
    for image in images:
        key, name = str(image["id"]), image["file_name"].replace("\\", "/")
        if key not in names:
            own = notes.pop(key, [])
            fields = {field: [note.get(field) for note in own] for field in dict.fromkeys(f for n in own for f in n)}
            yield loose_record(name, image | {"image_id": key} | fields)
        if names.setdefault(key, name) != name:
            raise InputError(f"{path} gives the id {key} to both {names[key]} and {name}.")
    for key in notes:
        yield Record(f"image_id {key}", None, {})


def _karpathy(path: Path, images: list[dict[str, Any]], split: str | None) -> Iterator[Record]:
    splits = sorted({image["split"] for image in images})
    chosen = KARPATHY.get(split or "", split or "").split("+")
    if not set(chosen) - {"restval"} <= set(splits):  # Flickr has no restval
        raise InputError(f"{path} has the splits {', '.join(splits)}. Name one, as in {path}@karpathy_test.")
    for image in images:
        if image["split"] in chosen:
            name = "/".join(filter(None, (image.get("filepath"), image["filename"])))
            yield loose_record(name, image | {"caption": [sentence["raw"] for sentence in image["sentences"]]})


def _base(path: Path, names: list[str]) -> Path:
    """The first of the usual places that holds an image: captions_val2017.json has its own in ../val2017."""
    part = path.stem.rpartition("_")[2]
    sample = names[:: max(1, len(names) // 8)]
    here = path.parent if files.is_remote(path) else path.absolute().parent
    usual = [root / folder for root in (here, here.parent) for folder in (part, f"images/{part}", "images", "")]
    for folder in usual:
        if not names or any((folder / name).exists() for name in sample):
            return folder
    raise InputError(f"The pictures of {path}, such as {names[0]}, are in none of: {', '.join(map(str, usual))}.")
