"""A config's sources, opened and checked before any long work."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from input_pipeline import sources
from input_pipeline.augment import Augmentation
from input_pipeline.batches import Plan
from input_pipeline.dataset import ImageSet, Pairs
from input_pipeline.embeddings import external
from input_pipeline.errors import InputError
from input_pipeline.sampler import MixtureSampler, Sampler
from input_pipeline.sources import memory, mixture
from input_pipeline.text import yfcc
from lit_jax.config import Config, DataConfig
from lit_jax.evaluation.tasks import Tasks, open_tasks
from lit_jax.training import held_out


@dataclasses.dataclass(frozen=True)
class Data:
    train: Pairs
    tasks: Tasks
    shuffled: Bool[np.ndarray, " pairs"] | None  # the pairs that data.shuffled_captions made wrong
    split: held_out.Split | None = None  # what data.eval_share drew

    def images(self) -> list[tuple[ImageSet, Int[np.ndarray, " used"]]]:
        """Every source's images, the training pairs' first, and which of them the run uses."""
        return [(self.train.images, np.arange(len(self.train.images))), *self.tasks.wanted]

    def digests(self) -> dict[str, str | None]:
        return {"data.train": self.train.digest()} | self.tasks.digests()


def open_data(config: Config, workdir: Path | None = None, in_memory: Mapping[str, Any] = {}) -> Data:
    """Opens the training pairs and the evaluation tasks. `in_memory` may hold the `train` and `eval` pairs."""
    data = config.data
    if not data.train:
        raise InputError("Name the pairs to train on with --config.data.train=TABLE.")
    if data.weights and len(data.weights) != (count := len(mixture.split(data.train))):
        raise InputError(
            f"data.weights needs one weight for each source of data.train: {count}, not {len(data.weights)}."
        )
    if data.alternate and not data.weights:
        raise InputError("data.alternate needs each source's part of the batches, such as --config.data.weights=1,1.")
    _check_external(config)
    options = sources.Options.of(data)
    language = data.language_column if data.eval_share else None  # only held-out pairs are scored by it
    for_training = dataclasses.replace(options, yfcc=bool(data.yfcc), id_column=None, language_column=language)
    if "train" in in_memory:
        train = memory.read(in_memory["train"], for_training, "the training pairs")
    else:
        train = mixture.read_all(data.train, for_training)
    tested = shuffled = split = None
    if "eval" in in_memory:
        tested = memory.read(in_memory["eval"], dataclasses.replace(options, split=None, evaluation=True), "eval")
    elif data.eval:
        tested = mixture.read_evaluation(data.eval, options)
    if data.yfcc:
        train = yfcc.prepare(train, config.seed)
    if data.eval_share:
        split = held_out.split(train, data.eval_share, config.seed, workdir)
        train, tested = split.train, split.held_out
    if data.share < 1:
        train = train.share(data.share, config.seed)
    if data.exclude:  # after the draws, which would otherwise differ from those that --mode=dedup checked
        train = mixture.without(train, data.exclude)
    if data.shuffled_captions:
        train, shuffled = train.with_noise(data.shuffled_captions, config.seed)
    train.images.identities  # noqa: B018  (finds missing files now)
    return Data(train, open_tasks(config.data, config.eval, tested), shuffled, split)


def _check_external(config: Config) -> None:
    """A run has either images throughout, or embeddings of one width."""
    data = config.data
    widths = {name: external.width_of(name) for each in (data.train, data.eval) if each for name in mixture.split(each)}
    if len(set(widths.values())) > 1:
        held = (
            f"{name} has {f'embeddings of width {width}' if width else 'pictures'}" for name, width in widths.items()
        )
        raise InputError(f"{'; '.join(held)}. Embed them all with the same image model.")
    needing_images = {
        f"locking={config.locking}": config.locking[0] != "L",
        "augmentation": augmentation(config),
        "loss.teacher": config.loss.teacher,
        "data.zero_shot": data.zero_shot,
        "eval.tasks": config.eval.tasks,
    }
    if external.is_external(data.train) and (names := [name for name, used in needing_images.items() if used]):
        raise InputError(f"{names[0]} needs pictures, but {data.train} holds embeddings. Do without it.")


def make_plan(data: DataConfig, pairs: Pairs, batch_size: int, seed: int, microbatches: int) -> Plan:
    """Which pairs make each step, and which of them are this host's. `microbatches` counts those of all devices."""
    by_image = data.epoch == "pictures" or bool(data.yfcc)
    settings = (batch_size, seed, by_image, getattr(pairs.images, "streamed", False))
    sampler: Sampler | MixtureSampler
    if pairs.source is None or not data.weights:
        sampler = Sampler(pairs.image, *settings)
    else:
        by_source = np.split(pairs.image, np.searchsorted(pairs.source, range(1, len(data.weights))))
        for name, image in zip(mixture.split(str(data.train)), by_source, strict=True):
            if not len(image):
                raise InputError(f"No pair of {name} is left to train on. Take it out of data.train and data.weights.")
        sampler = MixtureSampler(by_source, data.weights, *settings, data.alternate)
    if batch_size > sampler.examples:
        raise InputError(
            f"batch_size={batch_size} is larger than the {sampler.examples:,} {'pictures' if by_image else 'pairs'} of "
            f"{data.train}. Lower it with --config.batch_size."
        )
    return Plan(pairs, sampler, microbatches, jax.process_index(), jax.process_count(), data.yfcc == "joint")


def augmentation(config: Config) -> Augmentation:
    return Augmentation(**dataclasses.asdict(config.augment))
