"""Our heads as the plain projections that PyTorch's two-tower models have."""

import numpy as np
from jaxtyping import Float

from lit_jax.formats.bundle import Bundle
from lit_jax.models.two_tower import Weights

Kernel = Float[np.ndarray, "inputs outputs"]


def linear(model: Bundle, side: str) -> tuple[Kernel, Float[np.ndarray, " outputs"]]:
    """One side's head as a kernel and a bias: the identity where there is no head, and zeros where it has no bias."""
    head, weights = getattr(model.spec, f"{side}_head"), model.weights
    kernel = np.eye(head.inputs) if head.kind == "none" else weights[f"{side}_head.out.kernel"]
    return np.asarray(kernel), np.asarray(weights.get(f"{side}_head.out.bias", np.zeros(head.outputs)))


def has_bias(model: Bundle, side: str) -> bool:
    head = getattr(model.spec, f"{side}_head")
    return head.bias and head.kind != "none"


def without_bias(model: Bundle, side: str) -> tuple[Weights, Kernel]:
    """Folds a head's bias into its kernel and the LayerNorm that the tower pools from. Returns weights and kernel.

    A LayerNorm's standardised features z sum to 0. If it gives z + 1, their mean is always 1, and can carry any bias.
    Unlike solving `shift @ kernel = bias`, that is well conditioned and works for any shape of kernel.
    """
    kernel, bias = linear(model, side)
    if not has_bias(model, side):
        return model.weights, kernel
    encoder = getattr(model.spec, side).encoder
    last = f"blocks.{encoder.depth - 1}.mlp_norm" if encoder.depth else "input_norm"
    norm = f"{side}.encoder.{last if encoder.post_norm else 'output_norm'}"
    scale, shift = (np.asarray(model.weights[f"{norm}.{leaf}"], np.float64) for leaf in ("scale", "bias"))
    scaled = scale[:, None] * kernel
    folded = scaled + (shift @ kernel + bias - scaled.sum(axis=0)) / len(kernel)
    return model.weights | {f"{norm}.{leaf}": np.ones_like(scale) for leaf in ("scale", "bias")}, folded
