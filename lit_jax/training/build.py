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

from input_pipeline.batches import Batch, Feed, Inputs, LiveImages, StoredImages, Texts, batches
from input_pipeline.embeddings import external
from input_pipeline.embeddings.store import Store
from input_pipeline.errors import InputError
from input_pipeline.text.packing import PackedText
from lit_jax import formats, sharding
from lit_jax.config import Config, checks
from lit_jax.inference import Model
from lit_jax.models import two_tower
from lit_jax.models.layers import Compute
from lit_jax.models.two_tower import TwoTowerSpec, Weights
from lit_jax.planning.abstract_step import AbstractStep, largest_microbatch
from lit_jax.training import initial_model, locked_towers, precompute, prefetch
from lit_jax.training.data import Data, augmentation, make_plan, open_data
from lit_jax.training.gradient_cache import count_microbatches
from lit_jax.training.optimizer import Optimizer
from lit_jax.training.step import Frozen, Trainer


class Run:
    """The data, the initial model and the trainer of a config, opened and checked.

    run.precompute()
    state, frozen = run.trainer.initial_state(run.trained), run.frozen()
    for batch in run.batches(range(run.trainer.steps)):
        state, metrics = run.trainer.step(state, frozen, sharding.distribute(batch, run.mesh))
    """

    def __init__(
        self, config: Config, mesh: Mesh | None = None, workdir: Path | None = None, data: Data | None = None
    ) -> None:
        """Without a `workdir` there is no embedding store. `data` stands in for the sources that the config names."""
        self.workdir, self.data = workdir, data or open_data(config, workdir)
        self.mesh = mesh = mesh or sharding.make_mesh(fsdp=config.fsdp)
        self.config, pairs = config, self.data.train
        compute = make_compute(config, mesh, workdir)
        if config.microbatch_size == "auto":
            config = dataclasses.replace(config, microbatch_size=largest_microbatch(abstract_step(config, mesh)))
        microbatches = mesh.size * count_microbatches(config.batch_size, config.microbatch_size, mesh.size)
        self.plan = make_plan(config.data, self.data, config.batch_size, config.seed, microbatches)
        if config.loss.mask_groups and np.ptp(pairs.group) == 0:
            raise InputError(f"All pairs of {config.data.train} are of one picture or group, so none has a negative.")
        steps = _count_steps(config, self.plan.sampler.examples)
        self.start = start = initial_model.assemble(config, self.data.sample, mesh)
        self.teacher = teacher = formats.load_model(config.loss.teacher) if config.loss.teacher else None
        self.trainer = make_trainer(config, steps, mesh, compute, start.spec, teacher.spec if teacher else None)
        self.trained, self.locked = locked_towers.lock(
            start.spec, start.weights, config.locking, config.image.trained_blocks
        )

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
    def teacher_store(self) -> Store | None:
        """The teacher's, which is the student's if both have the same image tower."""
        data, student = self.config.data, self.store
        if not (self.teacher and self.workdir) or precompute.obstacle(data, self.config.augment, "LU"):
            return None
        path = self.workdir / "teacher_store"
        own = precompute.store_at(path, self.teacher.image, data.store_dtype, self.data.share())
        return student if student is not None and student.provenance == own.provenance else own

    def precompute(self) -> None:
        """Embeds the images that the stores lack."""
        images, how = self.data.images(), (self.config.precision, self.mesh, self.config.kernels, self.data.lanes)
        if self.store is not None:
            precompute.fill(self.store, self.start.image, images, *how)
        if self.teacher and self.teacher_store is not None:
            precompute.fill(self.teacher_store, self.teacher.image, images[: len(self.data.by_lane)], *how)

    @functools.cached_property
    def feeds(self) -> list[Feed]:
        """The student's images and tokenized captions, then the teacher's."""

        def feed(model: formats.Bundle, store: Store | None) -> Feed:
            store = external.store_of(self.data.train.images) or store
            images = (
                LiveImages(model.preprocessing, augmentation(self.config)) if store is None else StoredImages(store)
            )
            tokens = self.data.tokens(model.tokenizer)
            return Feed(images, Texts(self.plan, model.tokenizer, self.config.text.random_windows, tokens))

        return [feed(self.start, self.store), *([feed(self.teacher, self.teacher_store)] if self.teacher else [])]

    def batches(self, steps: range) -> Iterator[Batch]:
        """This host's rows of each step's batch."""
        return batches(self.plan, steps, *self.feeds)

    def frozen(self) -> Frozen:
        """The locked weights and the teacher's, on the devices."""
        teacher = _on_device(self.teacher.weights, self.teacher_store is not None) if self.teacher else {}
        return sharding.shard(Frozen(_on_device(self.locked, self.store is not None), teacher), self.mesh)

    def model(self, trained: Weights) -> Model:
        """The whole model with these trained weights. All hosts must call this."""
        whole = dataclasses.replace(self.start, weights=self.locked | sharding.gather(trained, self.mesh))
        return Model(whole, self.trainer.compute, self.mesh)


def make_compute(config: Config, mesh: Mesh, workdir: Path | None = None) -> Compute:
    """The precision and kernels for these devices. A `workdir` keeps the choice of kernels for a resumed run."""
    device = mesh.devices.flat[0]
    return Compute.choose(
        config.precision, config.remat, config.scan_layers, device, kernels=config.kernels, workdir=workdir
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

    def inputs(model: initial_model.Outline, stored: bool) -> Inputs:
        tokens, size = rows(model.framing.max_tokens), model.preprocessing.size
        text, image = PackedText(tokens, tokens, rows(), rows()), rows(size, size, 3, dtype=np.uint8)
        if stored or model.spec.image.kind == "external":
            image = rows(model.spec.image.width, dtype=config.data.store_dtype if stored else np.float32)
        return Inputs(image, text, (text, text) if config.data.yfcc == "joint" else ())

    def changed(**changes: Any) -> AbstractStep:
        other = dataclasses.replace(config, **changes)
        return abstract_step(other, sharding.make_mesh(list(mesh.devices.flat), other.fsdp))

    model = initial_model.outline(checks.as_planned(config))
    stored = precompute.obstacle(config.data, config.augment, config.locking) is None
    trained, locked = locked_towers.lock(
        model.spec, two_tower.shapes(model.spec), config.locking, config.image.trained_blocks
    )
    frozen, student = Frozen(_on_device(locked, stored), {}), inputs(model, stored)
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
    if not (config.steps or config.epochs):
        raise InputError("Say how long to train, with --config.steps or --config.epochs.")
    steps = config.steps or math.ceil((config.epochs or 0) * examples / config.batch_size)
    if config.image.unlock_step >= steps:
        raise InputError(f"image.unlock_step={config.image.unlock_step} is never reached in {steps} steps.")
    return steps


def _on_device(weights: Weights, stored: bool) -> Weights:
    """The weights that the step needs. With a store, the image tower takes no room on the devices."""
    return {name: x for name, x in weights.items() if not (stored and name.startswith("image."))}
