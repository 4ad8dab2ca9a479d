"""Attention, by the kernel that suits the shape and the device."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from lit_jax.models.layers import Compute

Heads = Float[Array, "rows length heads head_width"]
ByHead = Float[Array, "rows heads length head_width"]
Logits = Float[Array, "rows heads length length"]
Mask = Bool[Array, "rows length length"]
Bias = Float[Array, "1 heads length length"]

LONG = 128  # tokens, from which cuDNN's kernel pays: it wins on a ViT's 197 and loses on a caption's 16


def attend(
    query: Heads, key: Heads, value: Heads, mask: Mask | None, bias: Bias | None, scale: float, compute: Compute
) -> Heads:
    _, length, _, width = query.shape
    if compute.cudnn and mask is None and bias is None and length >= LONG and width % 8 == 0 and width <= 128:
        return _cudnn_unless_differentiated(query, key, value, scale)
    return _plain(query, key, value, mask, bias, scale)


def _plain(query: Heads, key: Heads, value: Heads, mask: Mask | None, bias: Bias | None, scale: float) -> Heads:
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    logits = scale * _logits(query, key)
    if bias is not None:
        logits += bias
    if mask is not None:
        logits = jnp.where(mask[:, None], logits, -1e30)
    return jnp.einsum("rhqk,rhkd->rhqd", jax.nn.softmax(logits).astype(value.dtype), value).swapaxes(1, 2)


@jax.custom_jvp
def _logits(query: ByHead, key: ByHead) -> Logits:
    return jnp.einsum("rhqd,rhkd->rhqk", query, key, preferred_element_type=jnp.float32)


@_logits.defjvp
def _in_the_inputs_dtype(inputs: tuple[ByHead, ByHead], tangents: tuple[ByHead, ByHead]) -> tuple[Logits, Logits]:
    """As in fused kernels. JAX's own rule would keep float32 copies of both inputs, and multiply in float32."""
    _, gradient = jax.jvp(functools.partial(jnp.einsum, "rhqd,rhkd->rhqk"), inputs, tangents)
    return _logits(*inputs), gradient.astype(jnp.float32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _cudnn_unless_differentiated(query: Heads, key: Heads, value: Heads, scale: float) -> Heads:
    """cuDNN's backward pass refuses some lengths, so it serves only locked towers and inference."""
    return jax.nn.dot_product_attention(query, key, value, scale=scale, implementation="cudnn")


@_cudnn_unless_differentiated.defjvp
def _differentiated(scale: float, inputs: tuple[Heads, ...], tangents: tuple[Heads, ...]) -> tuple[Heads, Heads]:
    return jax.jvp(lambda query, key, value: _plain(query, key, value, None, None, scale), inputs, tangents)
