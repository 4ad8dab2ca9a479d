"""Heads that pool tokens need them all in the store. Where the disk has no room, the closed form takes their place."""

import logging
from pathlib import Path

import numpy as np

from input_pipeline.embeddings.store import free_space
from input_pipeline.io import files
from lit_jax.config import Config
from lit_jax.config.checks import TOKEN_HEADS
from lit_jax.training import precompute, resuming
from lit_jax.training.data import Data
from lit_jax.training.init import initial_model
from lit_jax.workdir import Workdir

log = logging.getLogger(__name__)

MOST = 0.9  # of the free space


def within_disk(config: Config, data: Data, workdir: Path) -> Config:
    """The config, or one that needs only pooled features. A run that has started is left as it is."""
    path = precompute.folder(config.data, workdir)
    if config.init or config.image.head not in TOKEN_HEADS or files.is_remote(path) or Workdir(workdir).has_started():
        return config
    spec, lanes = initial_model.outline(config).spec, data.lanes

    def rows(sources: list) -> int:
        counts = [len(used) for _, used in sources]
        return sum(lanes.gather(counts[: len(lanes.mine)])) + sum(counts[len(lanes.mine) :])

    values = rows(data.captions) * spec.text.width if precompute.stores_captions(config) else 0
    if not precompute.obstacle(config.data, config.augment, config.locking):
        values += rows(data.images()) * spec.image.width
    held = sum(file.stat().st_size for file in path.rglob("*.embeddings.npy"))
    needed, free = values * np.dtype(config.data.store_dtype).itemsize - held, free_space(path)
    if not any(lanes.host.gather(bool(needed > MOST * free))):
        return config
    log.warning(
        f"The tokens would take {needed / 1e9:.1f} GB at {path}, where {free / 1e9:.1f} GB are free. Going on with "
        "pooled features and the closed form. For anchors, name a larger disk with --config.data.store."
    )
    return resuming.without_tokens(config)
