"""Our heads as the plain projections that PyTorch's two-tower models have."""

import numpy as np
from jaxtyping import Float

from lit_jax.formats.bundle import Bundle
from lit_jax.models.transformer import TransformerSpec
from lit_jax.models.two_tower import Weights

Kernel = Float[np.ndarray, "inputs outputs"]


def linear(model: Bundle, side: str) -> tuple[Kernel, Float[np.ndarray, " outputs"]]:
    """Returns one side's head as a kernel and a bias. No head gives the identity, and no bias gives zeros."""
    head = getattr(model.spec, f"{side}_head")
    kernel = np.eye(head.inputs) if head.kind == "none" else model.weights[f"{side}_head.out.kernel"]
    bias = model.weights.get(f"{side}_head.out.bias", np.zeros(head.outputs))
    return np.asarray(kernel), np.asarray(bias)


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
    norm = f"{side}.encoder.{_last_norm(getattr(model.spec, side).encoder)}"
    scale = np.asarray(model.weights[f"{norm}.scale"], np.float64)
    shift = np.asarray(model.weights[f"{norm}.bias"], np.float64)
    scaled = scale[:, None] * kernel
    folded = scaled + (shift @ kernel + bias - scaled.sum(axis=0)) / len(kernel)
    ones = np.ones_like(scale)
    return model.weights | {f"{norm}.scale": ones, f"{norm}.bias": ones}, folded


def _last_norm(encoder: TransformerSpec) -> str:
    if not encoder.post_norm:
        return "output_norm"
    if encoder.depth:
        return f"blocks.{encoder.depth - 1}.mlp_norm"
    return "input_norm"
