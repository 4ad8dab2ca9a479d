"""Our side of each work, through the code that a real run goes through."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from benchmarks import pairs, profile
from benchmarks.timing import Step, medians
from benchmarks.worker import Figures, Job
from benchmarks.works import PROFILED, Work
from input_pipeline.batches import Batch, batches
from input_pipeline.embeddings import filling
from input_pipeline.embeddings.store import Store
from input_pipeline.embeddings.wanted import Wanted
from input_pipeline.host import Host
from input_pipeline.host_data import HostData
from input_pipeline.pairs import Pairs
from lit_jax import losses, sharding
from lit_jax.config import Config, build, recipe
from lit_jax.evaluation.tasks.task_set import open_tasks
from lit_jax.formats import model_folder
from lit_jax.inference import encoders, stores
from lit_jax.model import Model
from lit_jax.models.layers import unit_length
from lit_jax.planning import cost
from lit_jax.training.build import Run, make_compute
from lit_jax.training.data import Data
from lit_jax.training.init import initial_model
from lit_jax.workdir import Workdir


def measure(job: Job, folder: Path) -> Figures:
    """The seconds of a call; for a compiled program also its products and temporary memory."""
    work = job.work
    kinds = {
        "embed": _embed,
        "loss": _loss,
        "product": _product,
        "images": _encode,
        "fill": _encode,
        "captions": _encode,
    }
    step, figures = kinds.get(work.kind, _train)(job, build(configure(work, folder), job.fields), folder)
    yield figures | {"seconds": medians(job, {"ours": step})["ours"]}
    if job.name in PROFILED and not job.setting:
        yield {"costliest_kernels": profile.costliest_kernels(step, folder)}


def configure(work: Work, folder: Path) -> Config:
    """The work's model, with random weights."""
    fields = {
        "locking": "uu",
        "steps": 1000,  # of the schedules; only the first few are run
        "batch_size": work.batch,
        "microbatch_size": work.batch // work.microbatches,
        "image.size": work.pixels,
        "image.depth": work.depth,
        "text.depth": work.depth,
        "text.max_tokens": work.tokens,
    }
    if work.kind in ("stored", "small", "loop", "captions"):  # only the image tower's width matters
        fields |= {"image.variant": f"{work.image}/{work.patch}", "image.size": work.patch, "image.depth": 0}
    if work.kind in ("small", "images", "fill", "captions"):
        return build(recipe("lit_small"), fields)
    fields |= {"image.variant": f"{work.image}/{work.patch}", "text.variant": work.text}
    fields["text.tokenizer"] = pairs.write_vocabulary(work, folder)
    if work.real_lengths:  # LiT's plain tower has no padding mask
        fields["text.family"] = "bert"
    if work.kind == "clip":
        fields |= {"image.family": "clip", "text.family": "clip", "image.head": "linear", "embed_dim": work.width}
    return build(Config(), fields)


def with_locked_image_tower(config: Config, folder: Path) -> Config:
    """Only a pretrained tower can be locked, so the config's random one is saved to pass for that."""
    text = {"text.variant": "Ti", "text.depth": 0, "text.pooling": "mean", "text.head": "linear"}
    small = build(config, text | {"text.tokenizer": pairs.write_vocabulary(Work("stored", 2, vocabulary=8), folder)})
    model_folder.write(initial_model.assemble(small, None), folder / "image_tower")
    return build(config, {"locking": "L" + config.locking[1], "image.init": str(folder / "image_tower")})


def open_run(config: Config, train: Pairs, mesh: Mesh, workdir: Workdir | None = None, **switches: bool) -> Run:
    """A run on these pairs, with nothing to evaluate on. A locked tower's features are stored only with a `workdir`.

    `switches` change its `Compute`.
    """
    run = Run(config, mesh, workdir, Data(HostData([train]), open_tasks(config.data, config.eval, None)))
    run.open_stores()
    run.trainer = dataclasses.replace(run.trainer, compute=dataclasses.replace(run.trainer.compute, **switches))
    return run


def fed_by_hand(run: Run, images: np.ndarray, steps: int = 1) -> list[Batch]:
    """The run's first batches, on its devices, with these pixels or embeddings in place of its images."""
    feeds = [
        feed._replace(images=lambda _, steps: ((images, np.ones(len(images), bool)) for _ in steps))
        for feed in run.feeds
    ]
    return [sharding.distribute(batch, run.mesh) for batch in batches(run.sampler, range(steps), *feeds)]


def _train(job: Job, config: Config, folder: Path) -> tuple[Step, dict[str, Any]]:
    work = job.work
    config = config if work.kind == "clip" else with_locked_image_tower(config, folder)
    train = pairs.real(job) if work.kind == "small" else pairs.made_up(job, work)
    if work.kind in ("live", "clip"):
        run = open_run(config, train, _one_device(), None, **job.switches)
        images = _pixels(work)
    else:
        run = open_run(config, train, _one_device(), Workdir(tempfile.mkdtemp(dir=folder)), **job.switches)
        images = np.random.default_rng(0).standard_normal((work.batch, run.start.spec.image.width), "f").astype("e")
    fed = fed_by_hand(run, images, job.calls if work.real_lengths else 1)
    state, frozen = run.trainer.initial_state(run.trained), run.frozen()
    by_shape = {batch.student.text.ids.shape: batch for batch in fed}  # a rare batch packs into more rows
    traced = {shape: run.trainer.step.trace(state, frozen, batch) for shape, batch in by_shape.items()}
    compiled = {shape: each.lower().compile() for shape, each in traced.items()}

    def step(call: int) -> None:
        nonlocal state
        batch = fed[call % len(fed)]
        state, _ = compiled[batch.student.text.ids.shape](state, frozen, batch)
        if jax.block_until_ready(state).skipped:
            raise RuntimeError("A step was not finite.")

    tokens = float(np.mean([np.asarray(batch.student.text.length) for batch in fed]))
    return step, _costs(traced[min(traced)], compiled[min(traced)]) | {"tokens": tokens}


def _embed(job: Job, config: Config, _: Path) -> tuple[Step, dict[str, Any]]:
    """What `ImageEncoder` calls, without its copies to and from the device."""
    tower, mesh = initial_model.image_tower(config, None), _one_device()
    weights, pixels = sharding.replicate(tower.weights, mesh), sharding.distribute(_pixels(job.work), mesh)
    compute = dataclasses.replace(make_compute(config, mesh), **job.switches)
    return _compiled(encoders.image_features.trace(tower.spec, weights, pixels, compute), weights, pixels)


def _loss(job: Job, config: Config, _: Path) -> tuple[Step, dict[str, Any]]:
    work, mesh = job.work, _one_device()
    normal = jax.random.normal(jax.random.key(0), (2, work.batch, work.width))
    image, text = unit_length(normal).astype(make_compute(config, mesh).dtype)

    def loss(image: jax.Array, text: jax.Array, scale: jax.Array, lots: jax.Array) -> jax.Array:
        return {
            "softmax": lambda: losses.softmax_loss(image, text, scale, mesh=mesh),
            "sigmoid": lambda: losses.sigmoid_loss(image, text, scale, -10.0, mesh=mesh),
            "psd": lambda: losses.self_distillation_loss(
                image, text, scale, 0.5, losses.aligned_rows(lots, 0.5), mesh=mesh
            ),
        }[config.loss.name]()

    inputs = sharding.replicate((image, text, jnp.float32(10), normal[0, :, 0]), mesh)
    return _compiled(jax.jit(jax.value_and_grad(loss, (0, 1, 2))).trace(*inputs), *inputs)


def _product(job: Job, config: Config, _: Path) -> tuple[Step, dict[str, Any]]:
    compute = make_compute(config, _one_device())
    matrix = jax.random.normal(jax.random.key(0), (job.work.batch, job.work.batch), compute.dtype)
    with compute.products():
        return _compiled(jax.jit(jnp.matmul).trace(matrix, matrix), matrix, matrix)


def _encode(job: Job, config: Config, folder: Path) -> tuple[Step, dict[str, Any]]:
    """From files or strings: reading, decoding, resizing and tokenizing included."""
    work, real, mesh = job.work, pairs.real(job), _one_device()
    model = Model(initial_model.assemble(config, real), make_compute(config, mesh), mesh)
    chosen, captions = np.arange(work.batch) % len(real.pictures), real.captions.take(np.arange(work.batch) % len(real))

    def fill(_: int) -> None:
        store = Store(Path(tempfile.mkdtemp(dir=folder)), provenance)
        filling.fill(store, model.image_encoder.run, Wanted.on_every_host(real.pictures, chosen, Host()), "images")

    provenance = stores.image_provenance(model.bundle.image, config.data.store_dtype)
    steps = {
        "fill": fill,
        "images": lambda _: model.encode_images(map(real.pictures.open, chosen)),
        "captions": lambda _: model.encode_texts(captions.to_pylist()),
    }
    return steps[work.kind], {}


def _one_device() -> Mesh:
    return sharding.make_mesh(jax.devices()[:1])  # as the peer has


def _pixels(work: Work) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (work.batch, work.pixels, work.pixels, 3), np.uint8)


def _compiled(traced: jax.stages.Traced, *inputs: Any) -> tuple[Step, dict[str, Any]]:
    compiled = traced.lower().compile()

    def step(call: int) -> None:
        results = jax.block_until_ready(compiled(*inputs))
        if call == 0 and not all(jnp.isfinite(x).all() for x in jax.tree.leaves(results)):  # the first is not timed
            raise RuntimeError("A result was not finite.")

    return step, _costs(traced, compiled)


def _costs(traced: jax.stages.Traced, compiled: jax.stages.Compiled) -> dict[str, Any]:
    return {"flops": cost.flops(traced.jaxpr), "memory": compiled.memory_analysis().temp_size_in_bytes}
