"""--mode=dedup: finds training images that are near-duplicates of evaluation images, by the locked tower."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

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
from lit_jax.models.layers import Compute, unit_length
from lit_jax.reports import duplicates
from lit_jax.reports.duplicates import Nearest
from lit_jax.runtime import hosts, progress
from lit_jax.training.data import open_data
from lit_jax.training.init import initial_model
from lit_jax.workdir import Kind, Workdir

log = logging.getLogger(__name__)

TILE = 4096
ROUNDING = 1e-5  # of a cosine, so that a threshold of 1 finds exact copies


def run(config: Config, workdir: Path) -> None:
    Workdir(workdir).check(Kind.DEDUP, config)
    config = _for_comparing(config, workdir)
    data = open_data(config, Workdir(workdir))
    train, evaluated = data.train.pictures, data.tasks.wanted
    used = np.arange(len(train))
    if not evaluated:
        raise InputError("--mode=dedup needs evaluation images. Set data.eval, data.zero_shot or eval.tasks.")
    files.make_folder(workdir)
    if external.arrays_in(train):
        store = external.store_of(mixture.Joined([train, *(images for images, _ in evaluated)]))
    else:
        tower = initial_model.image_tower(config, formats.load_model(config.init) if config.init else None)
        encoder = ImageEncoder(tower, Compute.choose(config.precision, kernels=config.kernels), sharding.make_mesh())
        stored = Stored(store_folder(config.data, Workdir(workdir).store), config.data.store_dtype)
        stored.precompute(encoder, [data.training.images, *data.evaluation_images])
        store = stored.store
    with Workdir(workdir).claim(Kind.DEDUP, config):
        if hosts.is_lead():
            _write(workdir, find_nearest(store, train, used, evaluated), config.dedup.threshold)


def _for_comparing(config: Config, workdir: Path) -> Config:
    """The run's pretrained image tower, locked, on unchanged images, and with none of them excluded yet."""
    if config.locking[0] == "u" and not config.image.init:
        raise InputError("--mode=dedup compares with a pretrained image tower. Name one with --config.image.init.")
    if config.data.store == "off":
        raise InputError("--mode=dedup keeps its embeddings in a store. Name a folder with --config.data.store.")
    data = dataclasses.replace(config.data, exclude=None, share=1.0, lanes=1)
    if config.image.feature_blocks or config.image.head in TOKEN_HEADS:  # these would compare patch with patch
        config = dataclasses.replace(config, image=dataclasses.replace(config.image, head="none", feature_blocks=()))
        data = dataclasses.replace(data, store=str(Workdir(workdir).dedup_store))
    # A probe's training images and a hub reference are not scored, and may well be the run's own.
    tasks = dataclasses.replace(config.eval, probe_train=None, few_shot=(), linear_probe=False, hub_reference=None)
    return dataclasses.replace(config, locking="L" + config.locking[1], augment=AugmentConfig(), data=data, eval=tasks)


def find_nearest(
    store: Store, train: ImageSet, used: Indices, evaluated: Sequence[tuple[ImageSet, Indices]]
) -> Nearest:
    """The evaluation embeddings stay on the device, and the training ones pass by a tile at a time."""
    twins, rows = zip(*(_stored(store, *source) for source in evaluated), strict=True)
    source = np.repeat(np.arange(len(twins)), [len(each) for each in twins])
    tiles = [jnp.asarray(store.read(tile)) for tile in _tiles(np.concatenate(rows))]
    image, train_rows = _stored(store, train, used)

    cosines, places = [], []
    with progress.bar("Comparing", len(image), "images") as bar:
        for tile in _tiles(train_rows):
            features = jnp.asarray(store.read(tile))
            best, where = map(np.stack, zip(*[_nearest(features, other) for other in tiles], strict=True))
            winner = best.argmax(axis=0)
            cosines.append(best.max(axis=0))
            places.append(TILE * winner + where[winner, np.arange(len(tile))])
            bar.update(len(tile))
    cosine = np.concatenate(cosines).clip(max=1)
    order = np.argsort(-cosine, kind="stable")
    place, sources = np.concatenate(places)[order], [images for images, _ in evaluated]
    return Nearest(train, sources, image[order], source[place], np.concatenate(twins)[place], cosine[order])


@jax.jit
def _nearest(ours: Float[Array, "n d"], theirs: Float[Array, "m d"]) -> tuple[Float[Array, " n"], Int[Array, " n"]]:
    ours, theirs = unit_length(ours.astype(jnp.float32)), unit_length(theirs.astype(jnp.float32))
    cosines = jnp.matmul(ours, theirs.T, precision="highest")
    return cosines.max(axis=1), cosines.argmax(axis=1)


def _stored(store: Store, images: ImageSet, wanted: Indices) -> tuple[Indices, Indices]:
    """The readable ones, and their rows."""
    rows = store.find(images.identities[wanted])
    return wanted[rows >= 0], rows[rows >= 0]


def _tiles(rows: Indices) -> list[Indices]:
    return np.split(rows, range(TILE, len(rows), TILE))


def _write(workdir: Path, nearest: Nearest, threshold: float) -> None:
    table, page = Workdir(workdir).duplicates, Workdir(workdir).duplicates_page
    count = int(np.sum(nearest.cosine >= threshold - ROUNDING))
    if table.exists():  # its owner may have edited it, or trained by it
        earlier = next(path for n in itertools.count(1) if not (path := workdir / f"duplicates.{n}.csv").exists())
        files.copy_file(table, earlier)
        log.info("The earlier list is now %s.", earlier)
    rows = (
        (nearest.train.name(image), source.name(twin), source.unreadable.source, round(cosine, 4))
        for image, source, twin, cosine in nearest.matches(range(count))
    )
    files.write_csv(table, itertools.chain([("filepath", "eval_filepath", "eval_source", "cosine")], rows))
    duplicates.write(page, nearest, count, threshold, table)
    print(f"{count:,} of {len(nearest.cosine):,} training images are near-duplicates of evaluation images.")
    print(f"Look at them in {page}" + (f", and leave them out with --config.data.exclude={table}" if count else ""))
