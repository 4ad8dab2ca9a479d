"""Attention, in plain operations or by a fused kernel that has proved itself on the device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from lit_jax.models.layers import Compute
from lit_jax.runtime.fused_attention import Heads, Mask
from lit_jax.runtime.kernels import Case, Kernels

ByHead = Float[Array, "rows heads length head_width"]
Logits = Float[Array, "rows heads length length"]
Bias = Float[Array, "1 heads length length"]


def attend(
    query: Heads, key: Heads, value: Heads, mask: Mask | None, bias: Bias | None, scale: float, compute: Compute
) -> Heads:
    """softmax(scale * query @ key.T + bias) @ value, over the keys that `mask` allows."""
    if compute.kernels.setting == "plain" or bias is not None:
        return plain(query, key, value, mask, scale, bias)
    chosen = functools.partial(_by_the_chosen_kernel, compute.kernels, scale)
    mesh = jax.typeof(query).sharding.mesh
    if mesh.size > 1 and not mesh.manual_axes:  # XLA cannot split a fused kernel between devices by itself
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
    return jnp.einsum("rhqk,rhkd->rhqd", jax.nn.softmax(logits).astype(value.dtype), value).swapaxes(1, 2)


@jax.custom_jvp
def _logits(query: ByHead, key: ByHead) -> Logits:
    return jnp.einsum("rhqd,rhkd->rhqk", query, key, preferred_element_type=jnp.float32)


@_logits.defjvp
def _in_the_inputs_dtype(inputs: tuple[ByHead, ByHead], tangents: tuple[ByHead, ByHead]) -> tuple[Logits, Logits]:
    """As in fused kernels. JAX's own rule would keep float32 copies of both inputs, and multiply in float32."""
    with Compute(inputs[0].dtype).products():  # JAX may call this rule after the tower's own context has ended
        _, tangent = jax.jvp(functools.partial(jnp.einsum, "rhqd,rhkd->rhqk"), inputs, tangents)
        return _logits(*inputs), tangent.astype(jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _by_the_chosen_kernel(
    kernels: Kernels, scale: float, query: Heads, key: Heads, value: Heads, mask: Mask | None
) -> Heads:
    """The fastest forward pass need not have the fastest gradient, so each use has a choice of its own."""
    case = Case(*query.shape, query.dtype.name, mask is not None, gradient=False)
    return kernels.choose(case, plain)(query, key, value, mask, scale)


def _forward(
    kernels: Kernels, scale: float, query: Heads, key: Heads, value: Heads, mask: Mask | None
) -> tuple[Heads, Callable[..., Any]]:
    kernel = kernels.choose(Case(*query.shape, query.dtype.name, mask is not None, gradient=True), plain)
    return jax.vjp(lambda *heads: kernel(*heads, mask, scale), query, key, value)


_by_the_chosen_kernel.defvjp(_forward, lambda kernels, scale, backward, gradient: (*backward(gradient), None))
