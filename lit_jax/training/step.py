"""One training step, for every loss, locking, mesh and microbatch size."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, Int, Key, UInt32

from input_pipeline.batches import Batch, Inputs
from lit_jax import sharding
from lit_jax.config import LossConfig
from lit_jax.features import Sides
from lit_jax.losses.registry import LOSSES, LossInputs
from lit_jax.losses.tiled import Embeddings
from lit_jax.models import two_tower
from lit_jax.models.layers import Compute, Dropout
from lit_jax.models.two_tower import TwoTowerSpec, Weights, part_of
from lit_jax.training import lora
from lit_jax.training.gradient_cache import in_microbatches
from lit_jax.training.optimizer import Optimizer

Metrics = dict[str, Array]


class State(NamedTuple):
    """All that a step changes, and so all that a checkpoint holds."""

    step: Int[Array, ""]
    seed: UInt32[Array, ""]  # here, and not a constant, so that seeds share a compilation
    weights: Weights
    optimizer: optax.OptState
    skipped: Int[Array, ""]  # steps that were not finite
    streak: Int[Array, ""]  # of them, in a row


class Frozen(NamedTuple):
    """The weights that a step reads and never changes."""

    locked: Weights
    teacher: Weights


class Network(NamedTuple):
    """A model as the step runs it, apart from its weights."""

    spec: TwoTowerSpec
    features: Sides


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    """The step and its initial state. `build.make_trainer` makes one from a config."""

    student: Network
    teacher: Network | None
    loss_config: LossConfig
    optimizer: Optimizer
    compute: Compute
    mesh: Mesh
    microbatches: int  # on each device
    text_dropout: float
    seed: int
    steps: int

    def fresh_state(self, seed: UInt32[Array, ""], trained: Weights) -> State:
        return State(jnp.int32(0), seed, trained, self.optimizer.init(trained), jnp.int32(0), jnp.int32(0))

    def abstract_state(self, trained: Weights) -> State:
        """The state's shapes and shardings."""
        shapes = jax.eval_shape(self.fresh_state, np.uint32(0), trained)
        return jax.tree.map(lambda x, on: x.update(sharding=on), shapes, sharding.in_shards(shapes, self.mesh))

    def initial_state(self, trained: Weights) -> State:
        """The state at step 0, sharded. It copies `trained`, because the step donates its state."""
        shardings = sharding.in_shards(self.abstract_state(trained), self.mesh)
        inputs = sharding.shard((np.uint32(self.seed), trained), self.mesh)
        return jax.jit(self.fresh_state, out_shardings=shardings)(*inputs)

    @functools.cached_property
    def step(self) -> Callable[[State, Frozen, Batch], tuple[State, Metrics]]:
        """`train_step` under `jax.jit` (pjit), with the state donated."""

        def train_step(state: State, frozen: Frozen, batch: Batch) -> tuple[State, Metrics]:
            result = self.train_step(state, frozen, batch)
            return jax.lax.with_sharding_constraint(result, sharding.in_shards(result, self.mesh))

        # JAX 0.10's CPU compiler drops optimization barriers early, and then gathers all blocks at once.
        sharded_on_cpus = self.mesh.shape["fsdp"] > 1 and self.mesh.devices.flat[0].platform == "cpu"
        options = {"xla_disable_hlo_passes": "cse_barrier_expander"} if sharded_on_cpus else None
        return jax.jit(train_step, donate_argnums=0, compiler_options=options)

    def train_step(self, state: State, frozen: Frozen, batch: Batch) -> tuple[State, Metrics]:
        """One update. It is skipped if the loss or the gradient is not finite."""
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
        """The loss of a global batch. Only `trained` is differentiated, which is what locks the other weights."""
        batch = sharding.in_order_of_hosts(batch, self.mesh)
        weights = frozen.locked | lora.merged(trained, frozen.locked)
        config, valid = self.loss_config, jnp.asarray(batch.valid)
        dropout_key, loss_key = jax.random.split(jax.random.key(state.seed))
        dropout = self.dropout(dropout_key, state.step, len(valid))
        image, texts = self.embed(self.student, weights, batch.student, dropout)
        teachers: list[tuple[Array, ...]] = [()] * len(texts)
        if self.teacher and batch.teacher:
            its_image, its_texts = self.embed(self.teacher, frozen.teacher, batch.teacher, Dropout())
            teachers = [(its_image, text, jnp.exp(frozen.teacher["log_scale"])) for text in its_texts]

        results = []  # an image with several texts, such as a title and tags, has a loss for each
        for number, (text, teacher) in enumerate(zip(texts, teachers, strict=True)):
            inputs = LossInputs(
                image=image,
                text=text,
                scale=jnp.exp(weights["log_scale"]),
                bias=weights.get("logit_bias"),
                teacher=teacher,
                valid=valid if batch.has_text is None else valid & batch.has_text[:, number],
                groups=jnp.asarray(batch.group) if config.mask_groups else jnp.arange(len(valid)),
                example=jnp.asarray(batch.example),
                epoch=jnp.asarray(batch.epoch),
                key=loss_key,
                step=state.step,
                steps=self.steps,
                mesh=self.mesh,
                per_device=config.per_device,
                captions=jnp.asarray(batch.caption[:, number]) if config.mask_equal_captions else None,
            )
            with self.compute.products():
                result = LOSSES[config.name].function(inputs, config)
            loss, metrics = result if isinstance(result, tuple) else (result, {})
            results.append((loss, metrics | _diagnostics(inputs)))
        return sum((loss for loss, _ in results[1:]), results[0][0]), results[0][1]

    def embed(
        self, network: Network, weights: Weights, inputs: Inputs, dropout: Dropout
    ) -> tuple[Embeddings, list[Embeddings]]:
        """The global batch's image embeddings, and those of each of its texts."""
        spec, features = network

        def image_tower(weights: Weights, pixels: Array) -> Array:
            return two_tower.image_features(spec.image, weights, pixels, self.compute)

        def text_tower(weights: Weights, part: tuple[Any, Dropout]) -> Array:
            return two_tower.text_features(spec.text, weights, part[0], self.compute, part[1])

        def head(side: Literal["image", "text"], features: Array) -> Embeddings:
            return two_tower.project(spec, weights, side, features).astype(self.compute.activations)

        in_blocks = functools.partial(two_tower.in_blocks, spec)
        run = functools.partial(in_microbatches, mesh=self.mesh, microbatches=self.microbatches, in_blocks=in_blocks)
        image = features.image.in_step(lambda pixels: run(image_tower, part_of(weights, "image"), pixels), inputs.image)

        def run_text_tower(dropout: Dropout, tokens: Any) -> Array:
            return run(text_tower, part_of(weights, "text"), (tokens, dropout))

        texts = []
        for number, text in enumerate(inputs.texts):
            its_dropout = dropout.fold(number) if number else dropout
            texts.append(features.text.in_step(functools.partial(run_text_tower, its_dropout), text))
        return head("image", image), [head("text", text) for text in texts]

    def dropout(self, key: Key[Array, ""], step: Int[ArrayLike, ""], rows: int) -> Dropout:
        """The text tower's, with a key for each row of the global batch."""
        if not self.text_dropout:
            return Dropout()
        return Dropout(jax.random.split(jax.random.fold_in(key, step), rows), self.text_dropout)


def _diagnostics(inputs: LossInputs) -> Metrics:
    """A spread is the mean squared distance from the batch's centre: near 1, or 0 when embeddings collapse."""
    metrics = {"scale": inputs.scale, "chance_loss": jnp.log(inputs.valid.sum())}
    for side, embeddings in jax.lax.stop_gradient({"image": inputs.image, "text": inputs.text}).items():
        metrics[f"{side}_spread"] = jnp.var(embeddings.astype(jnp.float32), axis=0, where=inputs.valid[:, None]).sum()
    return metrics if inputs.bias is None else metrics | {"bias": inputs.bias}
