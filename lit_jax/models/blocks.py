"""Runs a tower's blocks: under remat, and under FSDP with one block's weights gathered at a time."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from lit_jax.sharding import Shard


def blockwise(run: Callable[..., Array], remat: bool, dtype: Any) -> Callable[..., Array]:
    """Wraps `run(x, block, *rest)` for a block whose matrices may be `Shard`s. They are gathered in `dtype`."""

    def gather(weight: Any) -> Any:
        return weight.whole(dtype) if _is_shard(weight) else weight

    def gathered(x: Array, block: Any, *rest: Any) -> Array:
        x, block = jax.lax.optimization_barrier((x, block))  # or XLA gathers early, and once for all microbatches
        block = jax.tree.map(gather, block, is_leaf=_is_shard)
        return run(x, block, *rest)

    if remat:
        sharded = jax.checkpoint(gathered)
        unsharded = jax.checkpoint(run)
    else:
        # The backward pass still gathers again. It keeps the results of products, and so repeats only cheap work.
        sharded = jax.checkpoint(gathered, policy=jax.checkpoint_policies.dots_saveable)
        unsharded = run

    def run_block(x: Array, block: Any, *rest: Any) -> Array:
        if any(_is_shard(weight) for weight in jax.tree.leaves(block, _is_shard)):
            return sharded(x, block, *rest)
        return unsharded(x, block, *rest)

    return run_block


def _is_shard(weight: Any) -> bool:
    return isinstance(weight, Shard)
