"""Attention, in plain operations or by a fused kernel that has proved itself on the device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from lit_jax.models.layers import Compute
from lit_jax.runtime.fused_attention import Attention, Heads, Mask, is_split_by_xla
from lit_jax.runtime.kernels import Case

ByHead = Float[Array, "rows heads length head_width"]
Logits = Float[Array, "rows heads length length"]
Bias = Float[Array, "1 heads length length"]


def attend(
    query: Heads, key: Heads, value: Heads, mask: Mask | None, bias: Bias | None, scale: float, compute: Compute
) -> Heads:
    """Computes softmax(scale * query @ key.T + bias) @ value, over the keys that `mask` allows."""
    if compute.kernels.setting == "plain" or bias is not None:
        return plain(query, key, value, mask, scale, bias)
    chosen = functools.partial(_by_the_chosen_kernel, compute, scale)
    if is_split_by_xla(query):  # XLA cannot split a fused kernel, so each device runs it on its own rows
        mesh = jax.typeof(query).sharding.mesh
        rows = PartitionSpec(mesh.axis_names)
        chosen = jax.shard_map(chosen, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    return chosen(query, key, value, mask)


def plain(query: Heads, key: Heads, value: Heads, mask: Mask | None, scale: float, bias: Bias | None = None) -> Heads:
    """The kernel that runs everywhere, and against which the others are checked."""
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    logits = scale * _logits(query, key)
    if bias is not None:
        logits += bias
    if mask is not None:
        logits = jnp.where(mask[:, None], logits, -1e30)
    if value.dtype == jnp.bfloat16:
        probabilities = _rounded_softmax(logits)
    else:
        probabilities = jax.nn.softmax(logits)
    return jnp.einsum("rhqk,rhkd->rhqd", probabilities, value).swapaxes(1, 2)


@jax.custom_jvp
def _logits(query: ByHead, key: ByHead) -> Logits:
    return jnp.einsum("rhqd,rhkd->rhqk", query, key, preferred_element_type=jnp.float32)


@_logits.defjvp
def _logits_jvp(inputs: tuple[ByHead, ByHead], tangents: tuple[ByHead, ByHead]) -> tuple[Logits, Logits]:
    """Differentiates in the inputs' dtype, as fused kernels do. JAX's own rule would keep float32 copies of both."""
    with Compute(inputs[0].dtype).products():  # JAX may call this rule after the tower's own context has ended
        _, tangent = jax.jvp(functools.partial(jnp.einsum, "rhqd,rhkd->rhqk"), inputs, tangents)
        return _logits(*inputs), tangent.astype(jnp.float32)


@jax.custom_jvp
def _rounded_softmax(logits: Logits) -> Logits:
    return jax.nn.softmax(logits).astype(jnp.bfloat16)


@_rounded_softmax.defjvp
def _rounded_softmax_jvp(inputs: tuple[Logits], tangents: tuple[Logits]) -> tuple[Logits, Logits]:
    """Keeps only the rounded result, which the product with the values keeps anyway, and no float32 array."""
    rounded = jax.lax.optimization_barrier(_rounded_softmax(*inputs))  # or XLA goes back to the logits
    # Rows sum to 1 again. XLA also knows this pattern, and makes one kernel of the whole gradient.
    probabilities = rounded.astype(jnp.float32)
    probabilities /= probabilities.sum(axis=-1, keepdims=True)
    weighted = probabilities * tangents[0]
    return rounded, (weighted - probabilities * weighted.sum(axis=-1, keepdims=True)).astype(jnp.bfloat16)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _by_the_chosen_kernel(
    compute: Compute, scale: float, query: Heads, key: Heads, value: Heads, mask: Mask | None
) -> Heads:
    """The fastest forward pass need not have the fastest gradient, so each use has a choice of its own."""
    return _choose(compute, query, mask, gradient=False)(query, key, value, mask, scale)


def _forward(
    compute: Compute, scale: float, query: Heads, key: Heads, value: Heads, mask: Mask | None
) -> tuple[Heads, Callable[..., Any]]:
    kernel = _choose(compute, query, mask, gradient=True)
    return jax.vjp(lambda q, k, v: kernel(q, k, v, mask, scale), query, key, value)


def _backward(compute: Compute, scale: float, vjp: Callable[..., Any], gradient: Heads) -> tuple[Any, ...]:
    return *vjp(gradient), None  # the mask has no gradient


def _choose(compute: Compute, query: Heads, mask: Mask | None, gradient: bool) -> Attention:
    rows, length, heads, width = query.shape
    masked = mask is not None
    case = Case(rows, length, heads, width, query.dtype.name, masked, gradient, compute.position_major)
    return compute.kernels.choose(case, plain)


_by_the_chosen_kernel.defvjp(_forward, _backward)
