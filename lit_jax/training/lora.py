"""LoRA (Hu et al., 2021): a tower's matrices stay locked, and low-rank updates to them train.

The updates are added to the matrices before a tower runs, so its layers know nothing of them and any tower will do.
That saves the optimizer's state and the checkpoints' size, but no arithmetic.
"""

import math

import jax.numpy as jnp
import numpy as np

from input_pipeline.errors import InputError
from lit_jax.models.two_tower import Weights, part_of

DOWN, UP = ".lora_down", ".lora_up"  # in place of `.kernel`


def factors(weights: Weights, side: str, rank: int, seed: int) -> Weights:
    """Returns the two factors of an update for each matrix of one tower. Their product starts at 0."""
    side_number = ("image", "text").index(side)
    rng = np.random.default_rng([seed, side_number])
    found = {}
    for name, kernel in sorted(part_of(weights, side).items()):
        if name.endswith(".kernel") and kernel.ndim > 1:
            layer = name.removesuffix(".kernel")
            inputs = math.prod(kernel.shape[:-1])
            found[layer + DOWN] = rng.normal(0, inputs**-0.5, (inputs, rank)).astype(np.float32)
            found[layer + UP] = np.zeros((rank, kernel.shape[-1]), np.float32)
    if not found:
        raise InputError(f"{side}.lora_rank finds no matrix called `kernel` in the {side} tower.")
    return found


def merged(trained: Weights, locked: Weights) -> Weights:
    """Returns `trained`, with the updated matrix in place of each pair of factors."""
    result = {name: weight for name, weight in trained.items() if not name.endswith((DOWN, UP))}
    layers = [name.removesuffix(DOWN) for name in trained if name.endswith(DOWN)]
    for layer in layers:
        kernel = locked[f"{layer}.kernel"]
        update = jnp.matmul(trained[layer + DOWN], trained[layer + UP], precision="highest")
        result[f"{layer}.kernel"] = kernel + update.reshape(kernel.shape)
    return result
