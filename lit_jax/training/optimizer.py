"""AdamW or Adafactor, with gradient clipping and a learning rate for each tower on one schedule."""

import dataclasses
import math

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
        if self.config.clip_norm:
            shrink = jnp.minimum(1, self.config.clip_norm / optax.tree.norm(gradients))
            gradients = optax.tree.scale(shrink, gradients)
        directions, state = self._direction().update(gradients, state, weights)
        rates = self.rates(step)

        def moved(name: str) -> Array:
            decay = self.config.weight_decay * weights[name] if name.endswith(".kernel") else 0
            return weights[name] - rates[_group(name)] * (directions[name] + decay)  # type: ignore[index, call-overload]

        updated = {name: moved(name) for name in weights}
        if self.max_scale:  # on the weight, not in the loss, where it would stop the gradient
            updated["log_scale"] = jnp.minimum(updated["log_scale"], math.log(self.max_scale))
        return updated, state

    def rates(self, step: Step) -> dict[str, Float[Array, ""]]:
        """Each group's rate: linear from 0, then a cosine to 0."""
        warmup = (
            self.steps // 10 if self.config.warmup_steps is None else min(self.config.warmup_steps, self.steps // 2)
        )
        share = jnp.asarray(optax.warmup_cosine_decay_schedule(0, 1, warmup, self.steps)(step))
        peaks = {
            "image": self.config.image_rate,
            "text": self.config.text_rate,
            "scale": self.config.scale_rate,
            "heads": None,
        }
        rates = {group: share * (self.config.learning_rate if peak is None else peak) for group, peak in peaks.items()}
        return rates | {"image": rates["image"] * (step >= self.image_unlock_step)}

    def _direction(self) -> optax.GradientTransformation:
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
    part = name.partition(".")[0]
    return {"image_head": "heads", "text_head": "heads", "log_scale": "scale", "logit_bias": "scale"}.get(part, part)
