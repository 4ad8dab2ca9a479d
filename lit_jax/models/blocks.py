"""Runs a tower's blocks: under remat, and under FSDP with one block's weights gathered at a time."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from lit_jax.sharding import Shard


def blockwise(run: Callable[..., Array], remat: bool, dtype: Any) -> Callable[..., Array]:
    """`run(x, block, *rest)`, for a block whose matrices may be `Shard`s. They are gathered in `dtype`."""

    def gathered(x: Array, block: Any, *rest: Any) -> Array:
        x, block = jax.lax.optimization_barrier((x, block))  # or XLA gathers early, and once for all microbatches
        block = jax.tree.map(lambda w: w.whole(dtype) if _is_shard(w) else w, block, is_leaf=_is_shard)
        return run(x, block, *rest)

    # The backward pass gathers again. Without remat it keeps the results of products, and so repeats only cheap work.
    sharded = jax.checkpoint(gathered, policy=None if remat else jax.checkpoint_policies.dots_saveable)
    unsharded = jax.checkpoint(run) if remat else run

    def either(x: Array, block: Any, *rest: Any) -> Array:
        return (sharded if any(map(_is_shard, jax.tree.leaves(block, _is_shard))) else unsharded)(x, block, *rest)

    return either


def _is_shard(weight: Any) -> bool:
    return isinstance(weight, Shard)
