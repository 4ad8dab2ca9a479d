"""One training step, for every loss, locking, mesh and microbatch size."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, UInt32

from input_pipeline.batches import Batch, Inputs
from input_pipeline.errors import InputError
from lit_jax import losses, sharding
from lit_jax.config import Config
from lit_jax.models import two_tower
from lit_jax.models.layers import Compute, Dropout
from lit_jax.models.two_tower import TwoTowerSpec, Weights, part_of
from lit_jax.training.gradient_cache import in_microbatches
from lit_jax.training.optimizer import Optimizer

Metrics = dict[str, Array]
Embeddings = Float[Array, "batch d"]


class State(NamedTuple):
    """All that a step changes, and so all that a checkpoint holds."""

    step: Int[Array, ""]
    seed: UInt32[Array, ""]  # here, and not a constant, so that seeds share a compilation
    weights: Weights
    optimizer: optax.OptState
    skipped: Int[Array, ""]  # steps that were not finite
    streak: Int[Array, ""]  # of them, in a row


class Frozen(NamedTuple):
    locked: Weights
    teacher: Weights


@dataclasses.dataclass(frozen=True)
class Trainer:
    config: Config
    steps: int
    mesh: Mesh
    spec: TwoTowerSpec
    teacher_spec: TwoTowerSpec | None = None

    @property
    def compute(self) -> Compute:
        config, device = self.config, self.mesh.devices.flat[0]
        return Compute.choose(config.precision, config.remat, config.scan_layers, device)

    @property
    def optimizer(self) -> Optimizer:
        return Optimizer(self.config, self.steps)

    def fresh_state(self, seed: UInt32[Array, ""], trained: Weights) -> State:
        return State(jnp.int32(0), seed, trained, self.optimizer.init(trained), jnp.int32(0), jnp.int32(0))

    def abstract_state(self, trained: Weights) -> State:
        """The state's shapes and shardings."""
        shapes = jax.eval_shape(self.fresh_state, np.uint32(0), trained)
        return jax.tree.map(lambda x, on: x.update(sharding=on), shapes, sharding.in_shards(shapes, self.mesh))

    def initial_state(self, trained: Weights) -> State:
        """`fresh_state`, made in its shards, in memory of its own."""
        shardings = sharding.in_shards(self.abstract_state(trained), self.mesh)
        inputs = sharding.shard((np.uint32(self.config.seed), trained), self.mesh)
        return jax.jit(self.fresh_state, out_shardings=shardings)(*inputs)

    @functools.cached_property
    def step(self) -> Callable[[State, Frozen, Batch], tuple[State, Metrics]]:
        """`train_step`, compiled. It takes over the memory of the state that it is given."""

        def train_step(state: State, frozen: Frozen, batch: Batch) -> tuple[State, Metrics]:
            result = self.train_step(state, frozen, batch)
            return jax.lax.with_sharding_constraint(result, sharding.in_shards(result, self.mesh))

        return jax.jit(train_step, donate_argnums=0)

    def train_step(self, state: State, frozen: Frozen, batch: Batch) -> tuple[State, Metrics]:
        (loss, metrics), gradients = jax.value_and_grad(self.loss, has_aux=True)(state.weights, state, frozen, batch)
        norm = optax.tree.norm(gradients)
        finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        updated = self.optimizer.update(state.weights, gradients, state.optimizer, state.step)
        weights, optimizer = optax.tree.where(finite, updated, (state.weights, state.optimizer))
        skipped, streak = state.skipped + ~finite, jnp.where(finite, 0, state.streak + 1)
        metrics |= {
            "loss": loss,
            "gradient_norm": norm,
            "learning_rate": self.optimizer.rates(state.step)["heads"],
            "skipped_steps": skipped,
            "streak": streak,
        }
        return State(state.step + 1, state.seed, weights, optimizer, skipped, streak), metrics

    def loss(self, trained: Weights, state: State, frozen: Frozen, batch: Batch) -> tuple[Float[Array, ""], Metrics]:
        """An image with several texts, such as a title and tags, has a loss for each, and they add up."""
        weights, taught = frozen.locked | trained, None
        dropout_key, split_key = jax.random.split(jax.random.key(state.seed))
        image, texts = self.embed(self.spec, weights, batch.student, self._dropout(dropout_key, state.step))
        if self.teacher_spec and batch.teacher:
            taught = self.embed(self.teacher_spec, frozen.teacher, batch.teacher, Dropout())
        results = []
        for number, text in enumerate(texts):
            rows = batch if batch.has_text is None else batch._replace(valid=batch.valid & batch.has_text[:, number])
            teacher = (taught[0], taught[1][number], jnp.exp(frozen.teacher["log_scale"])) if taught else ()
            results.append(self.contrast(weights, image, text, teacher, rows, split_key, state.step))
        return sum((loss for loss, _ in results[1:]), results[0][0]), results[0][1]

    def contrast(
        self,
        weights: Weights,
        image: Embeddings,
        text: Embeddings,
        teacher: tuple[Array, ...],
        batch: Batch,
        key: Key[Array, ""],
        step: Int[Array, ""],
    ) -> tuple[Float[Array, ""], Metrics]:
        settings, scale = self.config.loss, jnp.exp(weights["log_scale"])
        metrics = {
            "scale": scale,
            "chance_loss": jnp.log(batch.valid.sum()),
            "image_spread": _spread(image, batch.valid),
            "text_spread": _spread(text, batch.valid),
        }
        pairs = (image.astype(self.compute.dtype), text.astype(self.compute.dtype), scale)
        groups = batch.group if settings.mask_groups else None
        over: dict[str, Any] = {"valid": batch.valid, "groups": groups, "mesh": self.mesh}
        over["per_device"] = settings.per_device
        if settings.name == "sigmoid":
            return losses.sigmoid_loss(*pairs, weights["logit_bias"], **over), metrics | {"bias": weights["logit_bias"]}
        if settings.name == "psd":
            alpha, aligned = self.split(key, step, batch)
            loss = losses.self_distillation_loss(
                *pairs, alpha, aligned, settings.teacher_temperature, settings.targets, **over
            )
            return loss, metrics | {"alpha": alpha}
        if settings.name == "distill":
            its_image, its_text, its_scale = teacher
            taught = (its_image.astype(self.compute.dtype), its_text.astype(self.compute.dtype), its_scale)
            return losses.distillation_loss(*pairs, *taught, settings.teacher_weight, **over), metrics
        return losses.softmax_loss(*pairs, **over), metrics

    def embed(
        self, spec: TwoTowerSpec, weights: Weights, inputs: Inputs, dropout: Dropout
    ) -> tuple[Embeddings, list[Embeddings]]:
        def image_tower(weights: Weights, pixels: Array) -> Array:
            return two_tower.image_features(spec.image, weights, pixels, self.compute)

        def text_tower(weights: Weights, part: tuple[Any, Dropout]) -> Array:
            return two_tower.text_features(spec.text, weights, part[0], self.compute, part[1])

        parts, image = microbatches(self.config, self.mesh), jnp.asarray(inputs.image)
        if image.ndim == 4:  # pixels, where a store would have given features
            image = in_microbatches(image_tower, part_of(weights, "image"), image, self.mesh, parts)
        texts = []
        for number, text in enumerate(inputs.texts):
            part = (text, dropout.fold(number) if number else dropout)
            features = in_microbatches(text_tower, part_of(weights, "text"), part, self.mesh, parts)
            texts.append(two_tower.project(spec, weights, "text", features))
        return two_tower.project(spec, weights, "image", image), texts

    def split(self, key: Key[Array, ""], step: Array, batch: Batch) -> tuple[Float[Array, ""], Bool[Array, " batch"]]:
        """PSD's alpha, and the rows of the global batch that keep one-hot targets."""
        settings = self.config.loss
        alpha = losses.aligned_share(
            step, self.steps, settings.alpha_start, settings.alpha_end, settings.alpha_schedule
        )
        if settings.split == "dynamic":
            lots = jax.random.uniform(jax.random.fold_in(key, step), batch.valid.shape)
            return alpha, losses.aligned_rows(lots, alpha, jnp.asarray(batch.valid))

        def lot(epoch: ArrayLike, example: ArrayLike) -> Array:  # an example keeps its lot for the epoch
            return jax.random.uniform(jax.random.fold_in(jax.random.fold_in(key, epoch), example))

        return alpha, jax.vmap(lot)(batch.epoch, batch.example) < alpha

    def _dropout(self, key: Key[Array, ""], step: Array) -> Dropout:
        if not self.config.text.dropout or self.config.locking[1] == "L":
            return Dropout()
        return Dropout(
            jax.random.split(jax.random.fold_in(key, step), self.config.batch_size), self.config.text.dropout
        )


def microbatches(config: Config, mesh: Mesh) -> int:
    """How many parts each device takes its rows in."""
    rows, left = divmod(config.batch_size, mesh.size)
    if left:
        raise InputError(
            f"batch_size={config.batch_size} does not divide among {mesh.size} devices. "
            f"Try --config.batch_size={max(rows, 1) * mesh.size}."
        )
    size = min(config.microbatch_size, rows) if isinstance(config.microbatch_size, int) else rows
    if rows % size:
        raise InputError(
            f"microbatch_size={size} does not divide the {rows} pairs that each device takes of batch_size="
            f"{config.batch_size}. Try --config.microbatch_size={next(n for n in range(size, 0, -1) if rows % n == 0)}."
        )
    return rows // size


def _spread(embeddings: Embeddings, valid: Bool[Array | np.ndarray, " batch"]) -> Float[Array, ""]:
    """The mean squared distance from the batch's centre: near 1 when embeddings differ, and 0 when they collapse."""
    return jnp.var(jax.lax.stop_gradient(embeddings), axis=0, where=valid[:, None]).sum()
