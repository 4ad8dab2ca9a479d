"""COCO's caption files, and Karpathy's, which assign the images of COCO and Flickr to splits."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.sources import batch, columns, splits
from input_pipeline.sources.batch import NO_IMAGE, Record
from input_pipeline.sources.cell_text import flatten
from input_pipeline.sources.options import Options
from input_pipeline.sources.tables import Table

Objects = list[dict[str, Any]]


def fits(content: Any) -> bool:
    """True if the content of a .json is meant as one of the two."""
    images = content.get("images") if isinstance(content, dict) else None
    if not isinstance(images, list):
        return False
    is_karpathys = any(isinstance(first, dict) and first.keys() >= {"sentences", "split"} for first in images[:1])
    return "annotations" in content or is_karpathys


def table(path: Path, content: dict[str, Any], options: Options) -> tuple[Table, Options]:
    """Returns a table with a row for each image, and the options for its rows."""
    try:
        if "annotations" in content:
            records = list(_coco(path, content["images"], content["annotations"]))
        else:
            names = list(dict.fromkeys(image["split"] for image in content["images"]))
            chosen = splits.choose(path, names, options, certain=True)
            records, options = list(_karpathy(content["images"], chosen)), splits.within(chosen, options)
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        lacks = f": an entry lacks {error}" if isinstance(error, KeyError) else ""
        raise InputError(
            f"{path} is not a COCO caption file{lacks}. One has images (id, file_name) and annotations "
            "(image_id, caption), and one of Karpathy's has images (filename, split, sentences)."
        ) from None
    needs_captions = not (options.caption_column or options.caption_templates) and options.only != "image"
    if "categories" in content and needs_captions and not _has_captions(records):
        raise InputError(f"{path} marks objects, and has no captions. COCO's are in files named captions_*.json.")

    def batches(options: Options) -> Iterator[batch.Batch]:
        return batch.of_records(enumerate(records), options)

    return Table(path, batches, "", keeps_spelling=True, image_folders=_usual_folders(path)), options


def _has_captions(records: list[Record]) -> bool:
    fields = {name for record in records for name in flatten(record.fields)}
    return bool(columns.candidates(list(fields), "caption", Options()))


def _coco(path: Path, images: Objects, annotations: Objects) -> Iterator[Record]:
    """Each field of an image's annotations becomes a list."""
    by_image: dict[str, Objects] = {}
    for annotation in annotations:
        by_image.setdefault(str(annotation["image_id"]), []).append(annotation)
    names: dict[str, str] = {}
    for image in images:
        key, name = str(image["id"]), image["file_name"].replace("\\", "/")
        if key not in names:
            own = by_image.pop(key, [])
            fields = dict.fromkeys(field for annotation in own for field in annotation)
            lists = {field: [annotation.get(field) for annotation in own] for field in fields}
            yield Record(image | {"image_id": key} | lists, name)
        if names.setdefault(key, name) != name:
            raise InputError(f"{path} gives the id {key} to both {names[key]} and {name}.")
    for key in by_image:
        yield Record({}, f"image_id {key}", fault=NO_IMAGE)


def _karpathy(images: Objects, chosen: list[str]) -> Iterator[Record]:
    for image in images:
        if image["split"] in chosen:
            name = "/".join(filter(None, (image.get("filepath"), image["filename"])))
            captions = [each if isinstance(each, str) else each["raw"] for each in image["sentences"]]
            yield Record(image | {"caption": captions}, name)


def _usual_folders(path: Path) -> list[Path]:
    """captions_val2017.json has its images in ../val2017."""
    part = path.stem.rpartition("_")[2]
    here = path.parent if files.is_remote(path) else path.absolute().parent
    return [root / folder for root in (here, here.parent) for folder in (part, f"images/{part}", "images", "")]
