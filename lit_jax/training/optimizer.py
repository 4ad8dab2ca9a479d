"""AdamW or Adafactor, with gradient clipping and a learning rate for each tower on one schedule."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from lit_jax.config import OptimizerConfig
from lit_jax.models.two_tower import Weights

Step = Int[Array, ""]


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The schedule follows the run's step, not a count of updates, so a skipped step does not shift it."""

    config: OptimizerConfig
    steps: int
    max_scale: float | None
    image_unlock_step: int  # the image tower's rate is 0 until then

    def init(self, weights: Weights) -> optax.OptState:
        return self._direction().init(weights)

    def update(
        self, weights: Weights, gradients: Weights, state: optax.OptState, step: Step
    ) -> tuple[Weights, optax.OptState]:
        """Returns the weights and the optimizer's state after one update. Only kernels decay."""
        if self.config.clip_norm:
            shrink = jnp.minimum(1, self.config.clip_norm / optax.tree.norm(gradients))
            gradients = optax.tree.scale(shrink, gradients)
        directions: Any
        directions, state = self._direction().update(gradients, state, weights)
        rates = self.rates(step)

        updated = {}
        for name, weight in weights.items():
            direction = directions[name]
            if name.endswith(".kernel"):
                direction += self.config.weight_decay * weight
            updated[name] = weight - rates[_group(name)] * direction
        if self.max_scale:  # on the weight, not in the loss, where it would stop the gradient
            updated["log_scale"] = jnp.minimum(updated["log_scale"], math.log(self.max_scale))
        return updated, state

    def rates(self, step: Step) -> dict[str, Float[Array, ""]]:
        """Returns each group's learning rate. It rises linearly from 0 to its peak, and falls to 0 on a cosine."""
        config = self.config
        if config.warmup_steps is None:
            warmup = self.steps // 10
        else:
            warmup = min(config.warmup_steps, self.steps // 2)
        fraction_of_peak = jnp.asarray(optax.warmup_cosine_decay_schedule(0, 1, warmup, self.steps)(step))

        rates = {}
        peaks = {"image": config.image_rate, "text": config.text_rate, "scale": config.scale_rate, "heads": None}
        for group, peak in peaks.items():
            if peak is None:
                peak = config.learning_rate
            rates[group] = fraction_of_peak * peak
        rates["image"] = jnp.where(step >= self.image_unlock_step, rates["image"], 0)
        return rates

    def _direction(self) -> optax.GradientTransformation:
        """Turns gradients into directions, before the learning rate and the decay."""
        if self.config.name == "adamw":
            return optax.scale_by_adam(self.config.beta1, self.config.beta2, self.config.epsilon)
        # LiT's Adafactor: beta2 capped, momentum in bfloat16, and neither update clipping nor scaling by weight size.
        return optax.chain(
            optax.scale_by_factored_rms(
                min_dim_size_to_factor=32,
                decay_rate_fn=lambda count, power: jnp.minimum(self.config.beta2, 1 - (count + 1.0) ** -power),
            ),
            optax.ema(self.config.beta1, debias=False, accumulator_dtype=jnp.bfloat16),
        )


def _group(name: str) -> str:
    """Returns the group whose learning rate a weight has: image, text, heads or scale."""
    part = name.partition(".")[0]
    if part in ("image_head", "text_head"):
        return "heads"
    if part in ("log_scale", "logit_bias"):
        return "scale"
    return part
