"""--mode=search: prints the rows of an encoded file that fit texts or images, and can write a page of them."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import pyarrow.compute as pc

from input_pipeline import sources
from input_pipeline.errors import InputError
from input_pipeline.images.decoding import SUFFIXES
from input_pipeline.io import columns, files
from input_pipeline.pairs import ImageFiles, ImageSet, image_names
from input_pipeline.sources import mixture
from input_pipeline.sources.loose import BucketFiles
from lit_jax.config import Config
from lit_jax.evaluation import hub_reference
from lit_jax.model import load
from lit_jax.modes.encode import LOCATING
from lit_jax.reports import render
from lit_jax.search.filters import Condition
from lit_jax.search.index import Hit, Index, check_k

log = logging.getLogger(__name__)


def run(
    config: Config,
    model: str,
    index: str,
    queries: Sequence[str],
    k: int = 10,
    filter: Sequence[str] = (),
    hub_correction: bool = False,
    source: str | None = None,
    output: Path | None = None,
) -> None:
    check_k(k)
    if output is not None and output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output is a page of thumbnails, so {output} must end in .html.")
    opened, images = Index(index), [_image(query) for query in queries]
    for text in filter:  # before the model loads
        Condition.parse(text, opened.columns)
    loaded = load(model, precision=config.precision, kernels=config.kernels)
    if config.eval.hub_reference:
        side: Literal["image", "text"] = "image" if opened.about.get("side") == "text" else "text"
        opened.fit_hub_bias(hub_reference.for_index(config.eval.hub_reference, config.data, side).embed(loaded, side))
    corrected = hub_correction or bool(config.eval.hub_reference)
    asked: list[Any] = [image.open(0) if image else query for query, image in zip(queries, images, strict=True)]
    asked = [Path(each) if image and isinstance(each, str) else each for each, image in zip(asked, images, strict=True)]
    found = loaded.search(asked, opened, k, filter=list(filter), hub_correction=corrected)
    print("\n\n".join(_as_text(query, hits, corrected) for query, hits in zip(queries, found, strict=True)))
    if output is not None:
        pictures, places = _pictures(config, opened, source, [hit for hits in found for hit in hits])
        facts = {"index": index, "rows": f"{len(opened):,}", "model": model}
        facts |= {"filter": " and ".join(filter)} if filter else {}
        searches = zip(queries, images, found, strict=True)
        files.make_folder(output.parent)
        render.write(
            output, "search.html", facts=facts, searches=searches, images=pictures, places=places, corrected=corrected
        )
        log.info("Wrote %s.", output)


def _image(query: str) -> ImageSet | None:
    """The image that a query names, or None if it is a text."""
    if not query.strip():
        raise InputError("--query is empty. Give a text, or an image's file.")
    if query != query.encode(errors="replace").decode():
        raise InputError(f"--query={query!r} is not UTF-8.")
    if not query.lower().endswith(SUFFIXES):
        return None
    if not (path := files.path(query)).is_file():
        raise InputError(f"{query} does not exist. A --query that ends in {path.suffix} is an image's file.")
    return (BucketFiles if files.is_remote(path) else ImageFiles)(query, ".", columns.as_text([str(path)]), 1)


def _as_text(query: str, hits: Sequence[Hit], corrected: bool) -> str:
    if not hits:
        return f"{_printable(query)}\n  No row meets the filter."
    table = {"hub-corrected": [f"{hit.score:.4f}" for hit in hits]} if corrected else {}
    table |= {"cosine": [f"{hit.cosine:.4f}" for hit in hits], "id": [str(hit.id) for hit in hits]}
    table |= {"filepath": [x.filepath or "" for x in hits]} if any(x.filepath not in (None, x.id) for x in hits) else {}
    table |= {"caption": [hit.caption or "" for hit in hits]} if any(hit.caption for hit in hits) else {}
    kept = [[name, *(str(hit.columns[name]) for hit in hits)] for name in hits[0].columns]
    shown = [list(map(_printable, column)) for column in (*([name, *cells] for name, cells in table.items()), *kept)]
    padded = [[cell.ljust(min(60, max(map(len, column)))) for cell in column] for column in shown]
    return "\n".join([_printable(query), *(f"  {'  '.join(row)}".rstrip() for row in zip(*padded, strict=True))])


def _printable(text: str) -> str:
    """Spells out line breaks and other control characters, which a terminal would obey."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def _pictures(
    config: Config, index: Index, source: str | None, hits: Sequence[Hit]
) -> tuple[ImageSet | None, dict[str | None, int]]:
    """The collection's images, and the number among them of each hit's filepath that is still there."""
    recorded = index.about.get("options", {})
    if source and "image_folder" in recorded and not files.path(recorded["image_folder"]).exists():
        recorded = recorded | {"image_folder": None}  # it has moved too
    given: dict[str, Any] = {name: getattr(config.data, name) or recorded.get(name) for name in LOCATING}
    try:
        if not (name := source or index.about.get("source")):
            raise InputError(f"{index.name} does not say where its images are.")
        images = mixture.read_all(name, sources.Options(only="image", max_unreadable=1, **given)).pictures
    except InputError as error:
        if source:
            raise
        if index.about.get("side") != "text":  # a table of texts need have none
            log.warning("The page has no thumbnails: %s Name the images with --source.", error)
        return None, {}
    paths = [hit.filepath for hit in hits]
    places = pc.index_in(columns.as_text(path or "" for path in paths), image_names(images)).to_pylist()
    return images, {path: place for path, place in zip(paths, places, strict=True) if place is not None}
