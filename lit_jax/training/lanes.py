"""A run's lanes: how many it has, and what it keeps of each so that a restart is quick."""

import dataclasses
import logging
import math
from pathlib import Path

import numpy as np

from input_pipeline.errors import InputError
from input_pipeline.io.disk_cache import DiskCache
from input_pipeline.lanes import Host, Lanes
from input_pipeline.pairs import ImageFiles, Pairs, sources_in
from input_pipeline.sources.image_files import BucketFiles
from input_pipeline.text import corpus
from input_pipeline.text.tokenizer import RaggedTokens, Tokenizer
from lit_jax.config import Config
from lit_jax.training import held_out, resuming
from lit_jax.workdir import Workdir

log = logging.getLogger(__name__)

USUAL = 64  # lanes of a large data set
WORTH_KEEPING = 1 << 16  # pairs. Fewer are prepared anew in a few seconds.


def choose(config: Config, workdir: Path | None, host: Host, large: bool) -> Lanes:
    """`data.lanes`, or else the number that the run started with, or else one that suits the data.

    Raises:
        InputError: if the batch size or another field rules that number out.
    """
    data = config.data
    whole = [name for name in ("eval_share", "shuffled_captions") if getattr(data, name)]
    count = data.lanes or (workdir and resuming.recorded_lanes(Workdir(workdir)))
    count = count or (math.gcd(USUAL, config.batch_size) if large and not whole else 1)
    if count > 1 and whole:
        raise InputError(f"data.{whole[0]} draws from all the pairs, so it needs --config.data.lanes=1.")
    if config.batch_size % count:
        raise InputError(f"batch_size={config.batch_size} does not divide among the run's {count} lanes (data.lanes).")
    if large and count == 1 < host.count:
        log.warning("The data is one lane, so every host reads all of it. See data.lanes.")
    return Lanes(count, host, workdir and Workdir(workdir).cache, data.unchanged)


def keep_identities(pairs: Pairs, lanes: Lanes) -> None:
    """Looks at each image's file or, if the user says that none has changed, recalls what an earlier start saw."""
    images, kept = pairs.pictures, _kept(pairs, lanes)
    if not kept.folders or not isinstance(sources_in(images)[0], ImageFiles | BucketFiles):
        return
    key = ("identities", images.unreadable.source, pairs.digest())
    (words,) = kept.arrays(key, lambda: [images.identities.ravel()], reuse=lanes.unchanged)
    images.identities = words.reshape(-1, 2)  # type: ignore[misc]
    for missing in np.flatnonzero(~images.identities.any(axis=1)).tolist():
        images.unreadable.add(missing, f"{images.name(missing)}: No such file when the run started")


def tokens(pairs: Pairs, digest: str, tokenizer: Tokenizer, lanes: Lanes) -> RaggedTokens:
    """A lane's tokens. They are kept under the pairs' digest, so changed captions are tokenized again."""
    framing = tokenizer.framing
    key = ("tokens", digest, tokenizer.vocabulary.to_bytes(), framing.cleaning, framing.prefix)
    return RaggedTokens(*_kept(pairs, lanes).arrays(key, lambda: corpus.tokenize(tokenizer, pairs)))


def with_shared_groups(pairs: Pairs) -> Pairs:
    """Numbers the groups by a 32-bit hash of their label or image, which is the same in every lane."""
    of_images = np.bitwise_xor.reduce(pairs.pictures.identities, axis=1)
    source = 0 if pairs.source is None else pairs.source  # a label does not reach across sources
    hashes = held_out.group_hashes(pairs, pairs.group[pairs.picture], of_images, source)
    return dataclasses.replace(pairs, group=(hashes >> np.uint64(32)).astype(np.int32)[pairs.group])


def _kept(pairs: Pairs, lanes: Lanes) -> DiskCache:
    return DiskCache(lanes.kept if lanes.count > 1 or len(pairs) >= WORTH_KEEPING else None)
