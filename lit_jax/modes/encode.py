"""--mode=encode: the final embeddings of a source's images or captions, in a file that `Model.search` reads."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Literal

import jax
import numpy as np
import pyarrow as pa

from input_pipeline import sources
from input_pipeline.dataset import Pairs, strings
from input_pipeline.embeddings import external
from input_pipeline.embeddings.store import Store
from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.sources import mixture
from lit_jax import index, inference
from lit_jax.config import Config
from lit_jax.evaluation.images import embed_images
from lit_jax.inference import Embeddings, Model, encoders
from lit_jax.models.two_tower import ExternalSpec
from lit_jax.runtime import progress
from lit_jax.training import precompute

log = logging.getLogger(__name__)

Chunks = Iterator[tuple[pa.Table, Embeddings]]


def run(config: Config, model: str, source: str, side: Literal["images", "captions"], output: str) -> None:
    path = files.path(output)
    if jax.process_count() > 1:
        raise InputError("--mode=encode runs on one host. Give each host its own --source and --output.")
    for file in index.files_of(path):
        if file.exists():
            raise InputError(f"{file} exists already. Delete it, or choose another --output.")
    options = dataclasses.replace(sources.Options.of(config.data), only="image" if side == "images" else "caption")
    pairs = mixture.read_all(source, options, config.data.exclude)
    loaded = inference.load(model, precision=config.precision, kernels=config.kernels)
    files.make_folder(path.parent)

    if side == "images":
        tower, chunks = "image", _images(loaded, pairs, _store(config, loaded, pairs))
    else:
        tower, chunks = "text", _captions(loaded, pairs)
    count = index.write(path, chunks, {"model": model, "side": tower, "weights": loaded.digest(tower)})
    if left_out := len(pairs.images.unreadable.reasons):
        log.warning("%s: %d pictures were unreadable and have no row.", source, left_out)
    log.info("%s holds the embeddings of %s %s.", path, f"{count:,}", side)


def _store(config: Config, model: Model, pairs: Pairs) -> Store | None:
    """The user's own embeddings, or the store that data.store names, now holding these images too."""
    source, spec, own = pairs.images.unreadable.source, model.bundle.spec.image, external.store_of(pairs.images)
    wanted = f"embeddings of width {spec.width}" if isinstance(spec, ExternalSpec) else "pictures"
    if (found := "pictures" if own is None else f"embeddings of width {own.provenance.width}") != wanted:
        raise InputError(f"{source} has {found}, but this model reads {wanted}.")
    if own is not None or config.data.store in (None, "off"):
        return own
    store = precompute.store_at(files.path(str(config.data.store)), model.bundle.image, config.data.store_dtype)
    used = [(pairs.images, np.unique(pairs.image))]
    precompute.fill(store, model.bundle.image, used, config.precision, model.mesh, config.kernels)
    return store


def _images(model: Model, pairs: Pairs, store: Store | None) -> Chunks:
    """A row for each image, under the id of its first pair."""
    is_external = isinstance(model.bundle.spec.image, ExternalSpec)
    images, first_pair = np.unique(pairs.image, return_index=True)
    for chunk in _chunks(len(images), "pictures", 16 * model.image_encoder.batch_size):
        embeddings, readable = embed_images(model, store, pairs.images, images[chunk])
        # Zeros from a tower are an overflow. Among the user's own embeddings they are the user's choice.
        found = embeddings[readable] if is_external else encoders.unit(embeddings[readable])
        yield _names(pairs, first_pair[chunk][readable]), found


def _captions(model: Model, pairs: Pairs) -> Chunks:
    for chunk in _chunks(len(pairs), "captions", index.CHUNK):
        captions = pairs.captions.take(chunk)
        yield _names(pairs, chunk).append_column("caption", captions), model.encode_texts(strings(captions))


def _chunks(count: int, unit: str, size: int) -> Iterator[np.ndarray]:
    with progress.bar("Encoding", count, unit) as bar:
        for first in range(0, count, size):
            yield (chunk := np.arange(first, min(first + size, count)))
            bar.update(len(chunk))


def _names(pairs: Pairs, chosen: np.ndarray) -> pa.Table:
    names = pa.array([pairs.images.name(image) for image in pairs.image[chosen]], pa.string())
    return pa.table({"id": names if pairs.ids is None else pairs.ids.take(chosen), "filepath": names})
