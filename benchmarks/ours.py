"""Our side of each work, through the code that a real run goes through."""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from benchmarks import captions
from benchmarks.timing import Measurement, Step, medians
from benchmarks.works import WIDTHS, Job, Work
from input_pipeline.batches import Batch, Feed, Plan, Texts, batches
from input_pipeline.embeddings.store import Store
from lit_jax import inference, losses, sharding
from lit_jax.config import Config, build, recipe
from lit_jax.formats import Bundle
from lit_jax.models.layers import Compute, unit_length
from lit_jax.planning import cost
from lit_jax.training import initial_model, locked_towers, precompute
from lit_jax.training.step import Frozen, Trainer

STEPS = 1000  # of the schedules; only the first few are run


def measure(job: Job) -> list[Measurement]:
    """For the PSD works, PSD's measurement and then softmax's."""
    mesh = sharding.make_mesh(jax.devices()[:1])  # the peer has one device
    kinds = {"embed": _embed, "loss": _loss, "psd_loss": _loss, "fill": _files, "encode": _files}
    return kinds.get(job.work.kind, _train)(job, mesh)


def _train(job: Job, mesh: Mesh) -> list[Measurement]:
    work, plan = job.work, captions.plan(job)
    with tempfile.TemporaryDirectory() as folder:
        config = configure(work, folder)
        model = initial_model.assemble(config, plan.pairs)
    if work.kind == "psd":
        configs = [build(config, {"loss.name": "psd"}), config]
    elif work.kind == "clip":
        configs = [config]
    else:  # a random tower, locked, is of no use except here
        configs = [dataclasses.replace(config, locking="Lu")]
    trainers = [Trainer(each, STEPS, mesh, model.spec) for each in configs]
    trained, locked = locked_towers.split(configs[0], model.spec, model.weights)
    frozen = sharding.replicate(Frozen(locked if work.kind == "live" else {}, {}), mesh)
    state = trainers[0].initial_state(trained)  # shared by the trainers, to halve the memory
    fed = [sharding.distribute(batch, mesh) for batch in _batches(job, plan, model)]

    def prepare(trainer: Trainer) -> tuple[Step, int, float]:
        by_shape = {batch.student.text.ids.shape: batch for batch in fed}  # a rare batch packs into more rows
        traced = {shape: trainer.step.trace(state, frozen, batch) for shape, batch in by_shape.items()}
        compiled = {shape: each.lower().compile() for shape, each in traced.items()}

        def step(call: int) -> Any:
            nonlocal state
            batch = fed[call % len(fed)]
            state, metrics = compiled[batch.student.text.ids.shape](state, frozen, batch)
            return state, metrics

        return step, max(map(_temporary, compiled.values())), cost.flops(traced[min(traced)].jaxpr)

    steps, memory, flops = zip(*map(prepare, trainers), strict=True)
    seconds = medians(job, jax.block_until_ready, *steps)
    if state.skipped:
        raise RuntimeError("A step was not finite.")
    tokens = float(np.mean([batch.student.text.length.mean() for batch in fed]))
    return [Measurement(*each, tokens) for each in zip(seconds, memory, flops, strict=True)]


def _embed(job: Job, mesh: Mesh) -> list[Measurement]:
    with tempfile.TemporaryDirectory() as folder:
        tower = initial_model.image_tower(configure(job.work, folder), None)
    weights, pixels = sharding.replicate(tower.weights, mesh), sharding.distribute(_pixels(job.work), mesh)
    # What `ImageEncoder` calls, without its copies to and from the device.
    return _time(job, [inference._image_features.trace(tower.spec, weights, pixels, Compute.choose())], weights, pixels)


def _files(job: Job, mesh: Mesh) -> list[Measurement]:
    """Reading, decoding and resizing included."""
    work, pairs = job.work, captions.real(job)
    tiny_text = {"locking": "Lu", "text.variant": "Ti", "text.depth": 1, "text.tokenizer": "wordpiece"}
    config = build(recipe("lit_small"), tiny_text | {"image.size": work.pixels})
    model = inference.Model(initial_model.assemble(config, pairs), Compute.choose(), mesh)
    chosen = np.arange(work.batch) % len(pairs.images)

    def fill(_: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            store = Store(Path(folder), provenance)
            precompute.fill(store, model.bundle.image, [(pairs.images, chosen)], config, mesh)

    provenance = precompute.open_store(config, Path("unused"), model.bundle.image).provenance
    step = fill if work.kind == "fill" else lambda _: model.encode_images(map(pairs.images.open, chosen))
    return list(map(Measurement, medians(job, lambda _: None, step)))


def _loss(job: Job, mesh: Mesh) -> list[Measurement]:
    work = job.work
    normal = jax.random.normal(jax.random.key(0), (2, work.batch, work.width))
    image, text = unit_length(normal).astype(Compute.choose().dtype)

    def softmax(image: jax.Array, text: jax.Array, scale: jax.Array, key: jax.Array) -> jax.Array:
        return losses.softmax_loss(image, text, scale, mesh=mesh)

    def psd(image: jax.Array, text: jax.Array, scale: jax.Array, key: jax.Array) -> jax.Array:
        aligned = losses.aligned_rows(jax.random.uniform(key, (work.batch,)), 0.5)  # the split is part of the cost
        return losses.self_distillation_loss(image, text, scale, 0.5, aligned, mesh=mesh)

    inputs = sharding.replicate((image, text, jnp.float32(10), jax.random.PRNGKey(1)), mesh)
    chosen = [psd, softmax] if work.kind == "psd_loss" else [softmax]
    return _time(job, [jax.jit(jax.value_and_grad(loss, (0, 1, 2))).trace(*inputs) for loss in chosen], *inputs)


def configure(work: Work, folder: str) -> Config:
    stored = work.kind in ("stored", "small", "loop")
    fields = {
        "locking": "uu",
        "batch_size": work.batch,
        "microbatch_size": work.batch // work.parts,
        "image.variant": f"{work.image}/{work.patch}",
        "image.size": work.pixels,
        "image.depth": 0 if stored else work.depth,  # beside a store, only the tower's width matters
        "text.depth": work.depth,
        "text.max_tokens": work.tokens,
    }
    if work.kind == "small":
        return build(recipe("lit_small"), fields)
    fields |= {"text.variant": work.text, "text.tokenizer": captions.write_vocabulary(work, folder)}
    if work.real_lengths:  # LiT's plain tower has no padding mask
        fields["text.family"] = "bert"
    if work.kind in ("clip", "psd"):
        fields |= {"image.family": "clip", "text.family": "clip", "image.head": "linear", "embed_dim": work.width}
    return build(Config(), fields)


def _batches(job: Job, plan: Plan, model: Bundle) -> Iterator[Batch]:
    """Real captions differ in length, so each call gets its own batch. Otherwise one serves for all."""
    work = job.work
    if work.kind in ("live", "clip", "psd"):
        images = _pixels(work)
    else:
        images = np.random.default_rng(0).normal(size=(work.batch, WIDTHS[work.image])).astype(np.float16)

    def feed(plan: Plan, steps: range) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return ((images, np.ones(work.batch, bool)) for _ in steps)

    return batches(plan, range(job.calls if work.real_lengths else 1), Feed(feed, Texts(plan, model.tokenizer)))


def _pixels(work: Work) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (work.batch, work.pixels, work.pixels, 3), np.uint8)


def _time(job: Job, traced: list[jax.stages.Traced], *inputs: Any) -> list[Measurement]:
    compiled = [each.lower().compile() for each in traced]
    seconds = medians(job, jax.block_until_ready, *(lambda _, each=each: each(*inputs) for each in compiled))
    return list(map(Measurement, seconds, map(_temporary, compiled), (cost.flops(each.jaxpr) for each in traced)))


def _temporary(compiled: jax.stages.Compiled) -> int:
    return compiled.memory_analysis().temp_size_in_bytes
