"""Checksums of arrays, computed on the devices that hold them. They do not depend on how an array is sharded."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32


def measure(tree: Any) -> tuple[dict[str, int], dict[str, float]]:
    """Returns each array's checksum and its largest magnitude, by its path in `tree`. All hosts must call this.

    The largest magnitude is infinite if any element is not finite.
    """
    checksums, largest = {}, {}
    for path, array in jax.tree.leaves_with_path(tree):  # one by one, so that equal shapes share a compilation
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        checksum, magnitude = jax.device_get(_measure(array))
        checksums[name] = checksum.item()
        largest[name] = magnitude.item()
    return checksums, largest


@jax.jit
def _measure(array: Array) -> tuple[UInt32[Array, ""], Float[Array, ""]]:
    """The checksum is the sum, modulo 2^32, of a hash of each element's bits and position.

    The hash is one-to-one, so a change of any one element always changes the sum. Checkpoints store these sums: the
    formula must stay as it is.
    """
    position = jnp.zeros(array.shape, jnp.uint32)
    for axis, length in enumerate(array.shape):
        position = position * length + jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    hashed = array.view(f"uint{8 * array.dtype.itemsize}").astype(jnp.uint32) + position * jnp.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        hashed = (hashed ^ (hashed >> 16)) * jnp.uint32(multiplier)
    magnitude = jnp.where(jnp.isfinite(array), jnp.abs(array.astype(jnp.float32)), jnp.inf)
    return (hashed ^ (hashed >> 16)).sum(dtype=jnp.uint32), magnitude.max(initial=0)
