"""--mode=dedup: finds training images that are near-duplicates of evaluation images, by the locked tower."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline import near_copies
from input_pipeline.embeddings import external
from input_pipeline.embeddings.store import Store
from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.pairs import ImageSet, Indices
from input_pipeline.sources import mixture
from lit_jax import formats, sharding
from lit_jax.config import AugmentConfig, Config
from lit_jax.config.checks import TOKEN_HEADS
from lit_jax.features import Stored, store_folder
from lit_jax.inference.encoders import ImageEncoder
from lit_jax.models.layers import Compute
from lit_jax.reports import duplicates
from lit_jax.reports.duplicates import Nearest
from lit_jax.runtime import hosts, progress
from lit_jax.training.data import Data, open_data
from lit_jax.training.init import initial_model
from lit_jax.workdir import Kind, Workdir

log = logging.getLogger(__name__)

TILE = 4096
ROUNDING = 1e-5  # of a cosine, so that a threshold of 1 finds exact copies


def run(config: Config, workdir: Path) -> None:
    """Writes duplicates.csv, which `data.exclude` can name, and a page that shows the pairs around the threshold."""
    folder = Workdir(workdir)
    folder.check(Kind.DEDUP, config)
    config = _for_comparing(config, folder)
    data = open_data(config, folder)
    if not data.tasks:
        raise InputError("--mode=dedup needs evaluation images. Set data.eval, data.zero_shot or eval.tasks.")
    files.make_folder(workdir)
    store = _embed(config, data, folder)
    with folder.claim(Kind.DEDUP, config):
        if hosts.is_lead():
            train = data.train.pictures
            nearest = find_nearest(store, train, np.arange(len(train)), data.tasks.wanted)
            _write(folder, nearest, config.dedup.threshold)


def _for_comparing(config: Config, workdir: Workdir) -> Config:
    """Returns the config with the pretrained image tower locked, on unchanged images, of which none is excluded yet."""
    if config.locking[0] == "u" and not config.image.init:
        raise InputError("--mode=dedup compares with a pretrained image tower. Name one with --config.image.init.")
    if config.data.store == "off":
        raise InputError("--mode=dedup keeps its embeddings in a store. Name a folder with --config.data.store.")
    image = config.image
    data = dataclasses.replace(config.data, exclude=None, share=1.0, lanes=1)
    if image.feature_blocks or image.head in TOKEN_HEADS:  # these would compare patch with patch
        image = dataclasses.replace(image, head="none", feature_blocks=())
        data = dataclasses.replace(data, store=str(workdir.dedup_store))
    # A probe's training images and a hub reference are not scored, and may well be the run's own.
    tasks = dataclasses.replace(config.eval, probe_train=None, few_shot=(), linear_probe=False, hub_reference=None)
    locking = "L" + config.locking[1]
    return dataclasses.replace(config, locking=locking, image=image, augment=AugmentConfig(), data=data, eval=tasks)


def _embed(config: Config, data: Data, workdir: Workdir) -> Store:
    """Returns a store with the embeddings of the training and the evaluation images."""
    if external.arrays_in(data.train.pictures):
        evaluated = [images for images, _ in data.tasks.wanted]
        return external.store_of(mixture.Joined([data.train.pictures, *evaluated]))
    finished = formats.load_model(config.init) if config.init else None
    compute = Compute.choose(config.precision, kernels=config.kernels)
    encoder = ImageEncoder(initial_model.image_tower(config, finished), compute, sharding.make_mesh())
    stored = Stored(store_folder(config.data, workdir.store), config.data.store_dtype)
    stored.precompute(encoder, [data.training.images, *data.evaluation_images])
    return stored.store


def find_nearest(
    store: Store, train: ImageSet, used: Indices, evaluated: Sequence[tuple[ImageSet, Indices]]
) -> Nearest:
    """Finds the nearest evaluation image of each training image in use. Unreadable images take no part."""
    sources, twins, rows = [], [], []
    for images, chosen in evaluated:
        readable, their_rows = _stored(store, images, chosen)
        sources.append(images)
        twins.append(readable)
        rows.append(their_rows)
    source = np.repeat(np.arange(len(sources)), [len(each) for each in twins])
    twin = np.concatenate(twins)
    image, train_rows = _stored(store, train, used)

    theirs = map(store.read, _tiles(np.concatenate(rows)))
    with jax.default_matmul_precision("highest"):
        cosine, place = near_copies.nearest(_read_with_progress(store, train_rows), theirs, jnp.asarray)
    order = np.argsort(-cosine, kind="stable")
    place = place[order]
    return Nearest(train, sources, image[order], source[place], twin[place], cosine[order])


def _stored(store: Store, images: ImageSet, wanted: Indices) -> tuple[Indices, Indices]:
    """Returns those of the wanted images that could be embedded, and their rows in the store."""
    rows = store.find(images.identities[wanted])
    return wanted[rows >= 0], rows[rows >= 0]


def _read_with_progress(store: Store, rows: Indices) -> Iterator[near_copies.Vectors]:
    with progress.bar("Comparing", len(rows), "images") as bar:
        for tile in _tiles(rows):
            yield store.read(tile)
            bar.update(len(tile))


def _tiles(rows: Indices) -> list[Indices]:
    return np.split(rows, range(TILE, len(rows), TILE))


def _write(workdir: Workdir, nearest: Nearest, threshold: float) -> None:
    table, page = workdir.duplicates, workdir.duplicates_page
    count = int(np.sum(nearest.cosine >= threshold - ROUNDING))
    if table.exists():  # its owner may have edited it, or trained by it
        _keep_a_copy(table)
    files.write_csv(table, _rows(nearest, count))
    duplicates.write(page, nearest, count, threshold, table)
    print(f"{count:,} of {len(nearest.cosine):,} training images are near-duplicates of evaluation images.")
    if count:
        print(f"Look at them in {page}, and leave them out with --config.data.exclude={table}")
    else:
        print(f"The closest pairs are in {page}")


def _rows(nearest: Nearest, count: int) -> Iterator[tuple[object, ...]]:
    yield "filepath", "eval_filepath", "eval_source", "cosine"
    for image, source, twin, cosine in nearest.matches(range(count)):
        yield nearest.train.name(image), source.name(twin), source.unreadable.source, round(cosine, 4)


def _keep_a_copy(table: Path) -> None:
    for number in itertools.count(1):
        copy = table.with_name(f"{table.stem}.{number}{table.suffix}")
        if not copy.exists():
            break
    files.copy_file(table, copy)
    log.info("The earlier list is now %s.", copy)
