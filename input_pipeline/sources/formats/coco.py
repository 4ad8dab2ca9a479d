"""COCO's caption files, and Karpathy's, which assign the images of COCO and Flickr to splits."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.pairs import Pairs
from input_pipeline.sources import image_folder, splits
from input_pipeline.sources.records import Record, loose_record, read_loose
from input_pipeline.sources.table import Options, candidates


def fits(content: Any) -> bool:
    """True if the content of a .json is meant as one of the two."""
    images = content.get("images") if isinstance(content, dict) else None
    if not isinstance(images, list):
        return False
    return "annotations" in content or any(
        isinstance(x, dict) and x.keys() >= {"sentences", "split"} for x in images[:1]
    )


def read(path: Path, content: dict[str, Any], options: Options) -> Pairs:
    try:
        if "annotations" in content:
            found = list(_coco(path, content["images"], content["annotations"]))
        else:
            names = list(dict.fromkeys(image["split"] for image in content["images"]))
            chosen = splits.choose(path, names, options, certain=True)
            found, options = list(_karpathy(content["images"], chosen)), splits.within(chosen, options)
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        lacks = f": an entry lacks {error}" if isinstance(error, KeyError) else ""
        raise InputError(
            f"{path} is not a COCO caption file{lacks}. One has images (id, file_name) and annotations "
            "(image_id, caption), and one of Karpathy's has images (filename, split, sentences)."
        ) from None
    if "categories" in content and not (options.caption_column or options.only == "image" or _has_captions(found)):
        raise InputError(f"{path} marks objects, and has no captions. COCO's are in files named captions_*.json.")
    pairs = splits.select(path, read_loose(str(path), path.parent, found, options), options)
    return image_folder.find(path, pairs, options, _usual_folders(path))


def _has_captions(found: list[Record]) -> bool:
    return any(candidates(list(record.fields), "caption", Options()) for record in found)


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


def _karpathy(images: list[dict[str, Any]], chosen: list[str]) -> Iterator[Record]:
    for image in images:
        if image["split"] in chosen:
            name = "/".join(filter(None, (image.get("filepath"), image["filename"])))
            captions = [each if isinstance(each, str) else each["raw"] for each in image["sentences"]]
            yield loose_record(name, image | {"caption": captions})


def _usual_folders(path: Path) -> list[Path]:
    """captions_val2017.json has its images in ../val2017."""
    part = path.stem.rpartition("_")[2]
    here = path.parent if files.is_remote(path) else path.absolute().parent
    return [root / folder for root in (here, here.parent) for folder in (part, f"images/{part}", "images", "")]
