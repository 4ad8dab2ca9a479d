"""A config -> the parts of a run. This is the one place that wires them: training, plans and benchmarks all use it."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from input_pipeline.batches import Batch, Feed, Inputs, LiveImages, StoredImages, StoredTexts, Texts, batches
from input_pipeline.embeddings import external
from input_pipeline.embeddings.store import Store
from input_pipeline.errors import InputError
from input_pipeline.text.packing import PackedText
from input_pipeline.text.tokenizer import Tokenizer
from lit_jax import formats, sharding
from lit_jax.config import Config, checks
from lit_jax.evaluation.captions import StoredModel
from lit_jax.evaluation.results import Evaluation
from lit_jax.models import two_tower
from lit_jax.models.layers import Compute
from lit_jax.models.two_tower import TwoTowerSpec, Weights
from lit_jax.planning.abstract_step import AbstractStep, largest_microbatch
from lit_jax.training import locked_towers, lora, precompute, prefetch
from lit_jax.training.data import Data, augmentation, make_plan, open_data
from lit_jax.training.gradient_cache import count_microbatches
from lit_jax.training.init import head_fit, initial_model, token_space
from lit_jax.training.optimizer import Optimizer
from lit_jax.training.step import Frozen, Trainer
from lit_jax.workdir import Workdir


class Run:
    """The data, the initial model and the trainer of a config, opened and checked.

    run.precompute()
    run.fit_heads()
    state, frozen = run.trainer.initial_state(run.trained), run.frozen()
    for batch in run.batches(range(run.trainer.steps)):
        state, metrics = run.trainer.step(state, frozen, sharding.distribute(batch, run.mesh))
    """

    def __init__(
        self, config: Config, mesh: Mesh | None = None, workdir: Path | None = None, data: Data | None = None
    ) -> None:
        """Without a `workdir` there is no embedding store. `data` stands in for the sources that the config names."""
        if config.auto.minutes:
            raise InputError("auto is a search over several runs. Start it with --mode=train or lit_jax.train.")
        self.workdir, self.data = workdir, data or open_data(config, workdir)
        self.mesh = mesh = mesh or sharding.make_mesh(fsdp=config.fsdp)
        if workdir:
            config = token_space.within_disk(config, self.data, workdir)
        self.config, pairs = config, self.data.train
        compute = make_compute(config, mesh, workdir)
        if config.microbatch_size == "auto":
            config = dataclasses.replace(config, microbatch_size=largest_microbatch(abstract_step(config, mesh)))
        microbatches = mesh.size * count_microbatches(config.batch_size, config.microbatch_size, mesh.size)
        self.plan = make_plan(config.data, self.data, config.batch_size, config.seed, microbatches, config.steps != 0)
        if config.loss.mask_groups and np.ptp(pairs.group) == 0:
            raise InputError(f"All pairs of {config.data.train} are of one image or group, so none has a negative.")
        steps = _count_steps(config, self.plan.sampler.examples)
        self.start = start = initial_model.assemble(config, self.data.sample, mesh)
        self.fits_heads = head_fit.is_needed(config, start.spec)
        self.teacher = teacher = formats.load_model(config.loss.teacher) if config.loss.teacher else None
        self.trainer = make_trainer(config, steps, mesh, compute, start.spec, teacher.spec if teacher else None)
        self.trained, self.locked = locked_towers.for_run(config, start.spec, start.weights)

    @functools.cached_property
    def store(self) -> Store | None:
        """The locked image tower's precomputed embeddings, where they can serve."""
        if not self.workdir:
            return None
        config = self.config
        return precompute.open_store(
            config.data, config.augment, config.locking, self.workdir, self.start.image, self.data.share()
        )

    @functools.cached_property
    def caption_store(self) -> Store | None:
        """The locked text tower's."""
        if not (self.workdir and precompute.stores_captions(self.config)):
            return None
        data, share = self.config.data, self.data.share(self.data.captions)
        return precompute.caption_store_in(
            precompute.folder(data, self.workdir), self.start.text, data.store_dtype, share
        )

    @functools.cached_property
    def teacher_store(self) -> Store | None:
        """The teacher's, which is the student's if both have the same image tower."""
        data, student = self.config.data, self.store
        if not (self.teacher and self.workdir) or precompute.obstacle(data, self.config.augment, "LU"):
            return None
        path = Workdir(self.workdir).teacher_store
        own = precompute.store_at(path, self.teacher.image, data.store_dtype, self.data.share())
        return student if student is not None and student.provenance == own.provenance else own

    def precompute(self) -> None:
        """Embeds the images and captions that the stores lack."""
        data, trains = self.data, self.trainer.steps or self.fits_heads  # or else it only scores its starting model
        first = 0 if trains else len(data.by_lane)
        how = (self.config.precision, self.mesh, self.config.kernels, data.lanes if trains else None)
        if self.store is not None:
            precompute.fill(self.store, self.start.image, data.images()[first:], *how)
        if self.caption_store is not None:
            precompute.fill(self.caption_store, self.start.text, data.captions[first:], *how)
        if self.teacher and self.teacher_store is not None:
            precompute.fill(self.teacher_store, self.teacher.image, data.images()[first : len(data.by_lane)], *how)

    def fit_heads(self) -> None:
        """Gives the heads what they take from the data before the first step. The stores must be full."""
        if self.fits_heads:
            self.trained |= head_fit.fit(self.model(self.trained), self.store, self.data, self.config)

    @functools.cached_property
    def texts(self) -> Texts:
        """The student's tokenized captions."""
        return self._tokenized(self.start.tokenizer)

    def _tokenized(self, tokenizer: Tokenizer) -> Texts:
        return Texts(self.plan, tokenizer, self.config.text.random_windows, self.data.tokens(tokenizer))

    @functools.cached_property
    def feeds(self) -> list[Feed]:
        """The student's images and captions, then the teacher's."""

        def images(model: formats.Bundle, store: Store | None) -> LiveImages | StoredImages:
            store = external.store_of(self.data.train.pictures) or store
            return LiveImages(model.preprocessing, augmentation(self.config)) if store is None else StoredImages(store)

        if self.caption_store is None:
            feeds = [Feed(images(self.start, self.store), self.texts)]
        else:
            ids = np.concatenate([captions.identities for captions, _ in self.data.captions[: len(self.data.by_lane)]])
            feeds = [Feed(images(self.start, self.store), StoredTexts(self.plan, self.caption_store, ids))]
        if teacher := self.teacher:
            feeds.append(Feed(images(teacher, self.teacher_store), self._tokenized(teacher.tokenizer)))
        return feeds

    def batches(self, steps: range) -> Iterator[Batch]:
        """This host's rows of each step's batch."""
        return batches(self.plan, steps, *self.feeds)

    def frozen(self) -> Frozen:
        """The locked weights and the teacher's, on the devices."""
        locked = _on_device(self.locked, self.store is not None, self.caption_store is not None)
        teacher = _on_device(self.teacher.weights, self.teacher_store is not None) if self.teacher else {}
        return sharding.shard(Frozen(locked, teacher), self.mesh)

    def merged(self, trained: Weights) -> Weights:
        """Trained weights whole, and without LoRA's factors. All hosts must call this, and the two below."""
        return lora.merged(sharding.gather(trained, self.mesh), self.locked)

    def evaluate(self, trained: Weights, full: bool = True) -> Evaluation:
        tasks = self.data.tasks
        return tasks.evaluate(self.model(trained), self.store, full) if tasks else Evaluation()

    def model(self, trained: Weights) -> StoredModel:
        """The whole model with these trained weights."""
        whole = dataclasses.replace(self.start, weights=self.locked | self.merged(trained))
        return StoredModel(whole, self.trainer.compute, self.mesh, self.caption_store)


def make_compute(config: Config, mesh: Mesh, workdir: Path | None = None) -> Compute:
    """The precision and kernels for these devices. A `workdir` keeps the choice of kernels for a resumed run."""
    device = mesh.devices.flat[0]
    record = Workdir(workdir).kernels if workdir else None
    return Compute.choose(
        config.precision, config.remat, config.scan_layers, device, kernels=config.kernels, kernels_record=record
    )


def make_trainer(
    config: Config,
    steps: int,
    mesh: Mesh,
    compute: Compute,
    spec: TwoTowerSpec,
    teacher_spec: TwoTowerSpec | None = None,
) -> Trainer:
    return Trainer(
        spec=spec,
        teacher_spec=teacher_spec,
        loss_config=config.loss,
        optimizer=Optimizer(config.optimizer, steps, config.loss.max_scale, config.image.unlock_step),
        compute=compute,
        mesh=mesh,
        microbatches=count_microbatches(config.batch_size, config.microbatch_size, mesh.size),
        text_dropout=0.0 if config.locking[1] == "L" else config.text.dropout,
        seed=config.seed,
        steps=steps,
    )


def abstract_step(config: Config, mesh: Mesh) -> AbstractStep:
    """A config's step without data or weights. Every caption counts as `max_tokens` long: packing only does better."""

    def rows(*shape: int, dtype: Any = np.int32) -> Any:
        return jax.ShapeDtypeStruct((config.batch_size, *shape), dtype, sharding=sharding.by_rows(mesh))

    def inputs(model: initial_model.Outline, stored: bool, stored_texts: bool = False) -> Inputs:
        tokens, size = rows(model.framing.max_tokens), model.preprocessing.size
        text, image = PackedText(tokens, tokens, rows(), rows()), rows(size, size, 3, dtype=np.uint8)
        if stored_texts:
            text = rows(model.spec.text.width, dtype=config.data.store_dtype)
        if stored or model.spec.image.kind == "external":
            image = rows(model.spec.image.width, dtype=config.data.store_dtype if stored else np.float32)
        return Inputs(image, text, (text, text) if config.data.yfcc == "joint" else ())

    def changed(**changes: Any) -> AbstractStep:
        other = dataclasses.replace(config, **changes)
        return abstract_step(other, sharding.make_mesh(list(mesh.devices.flat), other.fsdp))

    model = initial_model.outline(checks.as_planned(config))
    stored = precompute.obstacle(config.data, config.augment, config.locking) is None
    trained, locked = locked_towers.for_run(config, model.spec, two_tower.shapes(model.spec))
    both = stored, precompute.stores_captions(config)
    frozen, student = Frozen(_on_device(locked, *both), {}), inputs(model, *both)
    has_text = rows(len(student.texts), dtype=bool) if student.more_texts else None
    batch, teacher_spec = Batch(student, None, rows(dtype=bool), rows(), rows(), rows(), has_text), None
    if config.loss.teacher:
        teacher = formats.load_model(config.loss.teacher, weights=False)
        teacher_spec, stored = teacher.spec, precompute.obstacle(config.data, config.augment, "LU") is None
        outline = initial_model.Outline(teacher.spec, teacher.preprocessing, teacher.tokenizer.framing)
        frozen = frozen._replace(teacher=_on_device(two_tower.shapes(teacher.spec), stored))
        batch = batch._replace(teacher=inputs(outline, stored))
    trainer = make_trainer(config, config.steps or 1000, mesh, make_compute(config, mesh), model.spec, teacher_spec)
    frozen = jax.tree.map(lambda x, on: x.update(sharding=on), frozen, sharding.in_shards(frozen, mesh))
    return AbstractStep(trainer, (trainer.abstract_state(trained), frozen, batch), prefetch.AHEAD, changed)


def _count_steps(config: Config, examples: int) -> int:
    if config.steps is None and not config.epochs:
        raise InputError("Say how long to train, with --config.steps or --config.epochs.")
    steps = config.steps or math.ceil((config.epochs or 0) * examples / config.batch_size)
    if config.image.unlock_step >= max(1, steps):
        raise InputError(f"image.unlock_step={config.image.unlock_step} is never reached in {steps} steps.")
    return steps


def _on_device(weights: Weights, stored: bool, stored_texts: bool = False) -> Weights:
    """The weights that the step needs. A tower whose outputs are stored takes no room on the devices."""
    absent = ("image.",) * stored + ("text.",) * stored_texts
    return {name: x for name, x in weights.items() if not name.startswith(absent)}
