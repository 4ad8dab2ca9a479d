"""A config's sources, opened and checked before any long work."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from input_pipeline import sources
from input_pipeline.batches import Plan
from input_pipeline.embeddings import external
from input_pipeline.embeddings.captions import Captions
from input_pipeline.embeddings.store import Share
from input_pipeline.errors import InputError
from input_pipeline.images.augment import Augmentation
from input_pipeline.lanes import Host, Lane, Lanes
from input_pipeline.pairs import ImageSet, Pairs
from input_pipeline.sampler import LaneSampler, MixtureSampler, Sampler
from input_pipeline.sources import dividing, exclusion, memory, mixture
from input_pipeline.text import corpus, yfcc
from input_pipeline.text.learn_vocabulary import LEARNERS
from input_pipeline.text.tokenizer import RaggedTokens, Tokenizer
from lit_jax.config import Config, DataConfig
from lit_jax.evaluation.tasks.retrieval import Retrieval
from lit_jax.evaluation.tasks.task_set import Tasks, open_tasks
from lit_jax.runtime import hosts
from lit_jax.training import held_out
from lit_jax.training import lanes as run_lanes
from lit_jax.training.resuming import fingerprint

log = logging.getLogger(__name__)

UNEVEN = 1.5  # the ratio of two lanes' sizes that is worth a warning


@dataclasses.dataclass(frozen=True)
class Data:
    """What one host holds: its lanes of the training pairs, and all of the evaluation tasks."""

    by_lane: list[Pairs]
    tasks: Tasks
    shuffled: Bool[np.ndarray, " pairs"] | None = None  # the pairs that data.shuffled_captions made wrong
    split: held_out.Split | None = None  # what data.eval_share drew
    lanes: Lanes = dataclasses.field(default_factory=lambda: Lanes(host=hosts.this()))
    first_lane: Pairs | None = None  # on a host that lacks it, where a vocabulary is learned from it

    @functools.cached_property
    def train(self) -> Pairs:
        """This host's lanes, end to end."""
        if self.lanes.count == 1:
            return self.by_lane[0]
        return mixture.end_to_end(list(map(run_lanes.with_shared_groups, self.by_lane)))

    @property
    def sample(self) -> Pairs:
        """The pairs that every host learns the same vocabulary from."""
        return self.first_lane or self.by_lane[0]

    def images(self) -> list[tuple[ImageSet, Int[np.ndarray, " used"]]]:
        """The images of each lane and then of each task, and which of them the run uses."""
        return [*((pairs.pictures, np.arange(len(pairs.pictures))) for pairs in self.by_lane), *self.tasks.wanted]

    @functools.cached_property
    def captions(self) -> list[tuple[Captions, Int[np.ndarray, " used"]]]:
        """Like `images`, the distinct captions of each lane and then of each retrieval task."""
        tested = [task.pairs for task in self.tasks.tasks.values() if isinstance(task, Retrieval)]
        each = (Captions(pairs.pictures.unreadable.source, pairs.captions) for pairs in self.by_lane + tested)
        return [(captions, captions.distinct) for captions in each]

    def share(self, wanted: Sequence[tuple[ImageSet, np.ndarray]] | None = None) -> Share | None:
        """What this host wants of a store, if not all of it: by default, its images."""
        if self.lanes.count == 1:
            return None
        return Share.of(wanted or self.images(), [lane.tag for lane in self.lanes.mine])

    def tokens(self, tokenizer: Tokenizer) -> RaggedTokens:
        """Of the captions of `train`."""
        each = zip(self.by_lane, self._digests, strict=True)
        return corpus.end_to_end(tokenizer, [run_lanes.tokens(*lane, tokenizer, self.lanes) for lane in each])

    def check_unreadable(self) -> None:
        """Refuses too large a share in all lanes together. A single lane may well have more."""
        each = [pairs.pictures.unreadable for pairs in self.by_lane]
        if self.lanes.count > 1:
            counts, totals, reasons = zip(
                *self.lanes.gather([(len(x.reasons), x.total, x.first) for x in each]), strict=True
            )
            if sum(counts) > each[0].limit * sum(totals):
                raise each[0].error(f"the {sum(totals):,} images", max(reasons))

    def digests(self) -> dict[str, str | None]:
        count = self.lanes.count
        train = self._digests[0] if count == 1 else fingerprint(self.lanes.gather(self._digests))
        return {"data.train": train, "data.lanes": str(count)} | self.tasks.digests()

    @functools.cached_property
    def _digests(self) -> list[str]:
        return [pairs.digest() for pairs in self.by_lane]


def open_data(
    config: Config,
    workdir: Path | None = None,
    in_memory: Mapping[str, Any] = {},
    host: Host | None = None,
    keep: bool = True,
) -> Data:
    """Opens this host's training pairs and the evaluation tasks.

    Args:
        config: the run's.
        workdir: a run that has started there keeps its split and its lanes.
        in_memory: may hold the `train` and `eval` pairs.
        host: stands in for this process.
        keep: write what a restart can reuse into `workdir`.
    """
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
    found: list[Pairs | dividing.Large]
    if "train" in in_memory:
        found = [memory.read(in_memory["train"], for_training, "the training pairs")]
    else:
        for_training = dataclasses.replace(for_training, lazy=True)
        found = [sources.find_pairs(name, for_training) for name in mixture.split(data.train)]
    large = any(isinstance(source, dividing.Large) for source in found)
    lanes = run_lanes.choose(config, workdir, host or hosts.this(), large)
    lanes = lanes if keep else dataclasses.replace(lanes, kept=None)
    tested = shuffled = split = first_lane = None
    if "eval" in in_memory:
        tested = memory.read(in_memory["eval"], dataclasses.replace(options, split=None, evaluation=True), "eval")
    elif data.eval:
        tested = mixture.read_evaluation(data.eval, options)

    def read(lane: Lane) -> Pairs:
        parts = [dividing.pairs_of(source, lane) for source in found]
        for part in parts:
            part.pictures.unreadable.pool_allowance(lanes.count)
            run_lanes.keep_identities(part, lanes)
        return yfcc.prepare(mixture.join(parts), config.seed) if data.yfcc else mixture.join(parts)

    # All hosts learn a vocabulary from the first lane, and so open that too.
    borrowed = [Lane(0, lanes)] * (config.text.tokenizer in LEARNERS and lanes.mine[0].number > 0)
    train = list(map(read, lanes.mine + borrowed))
    if data.eval_share:
        split = held_out.split(train[0], data.eval_share, config.seed, workdir)
        train, tested = [split.train], split.held_out
    if data.share < 1:
        train = [pairs.subset(data.share, config.seed) for pairs in train]
    if data.exclude:  # after the draws, which would otherwise differ from those that --mode=dedup checked
        train = exclusion.without(train, data.exclude, lambda counts: sum(lanes.gather(counts)))
    if data.shuffled_captions:
        train[0], shuffled = train[0].with_noise(data.shuffled_captions, config.seed)
    if borrowed:
        first_lane = train.pop()
    for pairs in train:
        pairs.pictures.identities  # noqa: B018  (finds missing files now)
    return Data(train, open_tasks(config.data, config.eval, tested), shuffled, split, lanes, first_lane)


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
        "baseline": config.baseline,
        "data.zero_shot": data.zero_shot,
        "eval.tasks": config.eval.tasks,
    }
    if external.is_external(data.train) and (names := [name for name, used in needing_images.items() if used]):
        raise InputError(f"{names[0]} needs images, but {data.train} holds embeddings. Do without it.")


def make_plan(
    config: DataConfig, data: Data, batch_size: int, seed: int, microbatches: int, trains: bool = True
) -> Plan:
    """Which pairs make this host's rows of each step. `microbatches` counts those of all devices."""
    by_image, lanes = config.epoch == "pictures" or bool(config.yfcc), data.lanes

    def sampler_of(pairs: Pairs, lane: Lane) -> Sampler | MixtureSampler:
        settings = (batch_size // lanes.count, seed, by_image, getattr(pairs.pictures, "streamed", False))
        place = (0, lane.number + 1) if lanes.count > 1 else ()
        if pairs.source is None or not config.weights:
            return Sampler(pairs.picture, *settings, place, lanes=lanes.count)
        by_source = np.split(pairs.picture, np.searchsorted(pairs.source, range(1, len(config.weights))))
        for name, image in zip(mixture.split(str(config.train)), by_source, strict=True):
            if not len(image):
                raise InputError(f"No pair of {name} is left to train on. Take it out of data.train and data.weights.")
        return MixtureSampler(by_source, config.weights, *settings, config.alternate, place, lanes.count)

    samplers = list(map(sampler_of, data.by_lane, lanes.mine))
    sizes = lanes.gather([each.examples for each in samplers])
    if trains and batch_size > sum(sizes):
        raise InputError(
            f"batch_size={batch_size} is larger than the {sum(sizes):,} {'pictures' if by_image else 'pairs'} of "
            f"{config.train}. Lower it with --config.batch_size."
        )
    if max(sizes) > UNEVEN * min(sizes):
        log.warning(
            f"The lanes hold from {min(sizes):,} to {max(sizes):,} examples, so those of the smallest come up "
            f"{max(sizes) / min(sizes):.1f} times as often. Even out the shards, or lower --config.data.lanes."
        )
    sampler: Sampler | MixtureSampler | LaneSampler = samplers[0]
    if lanes.count > 1:
        sampler = LaneSampler(samplers, list(map(len, data.by_lane)), lanes.mine[0].number, lanes.count, sum(sizes))
    always_joint = lanes.count > 1 and not config.alternate
    return Plan(data.train, sampler, microbatches, lanes, config.yfcc == "joint", always_joint)


def augmentation(config: Config) -> Augmentation:
    return Augmentation(**dataclasses.asdict(config.augment))
