"""The gradient cache (Gao et al., 2021): exact gradients for a batch whose activations do not fit in memory."""

from collections.abc import Callable

import jax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, PyTree

from input_pipeline.errors import InputError
from lit_jax import sharding
from lit_jax.models.two_tower import Weights

Features = Float[Array, "batch width"]


def count_microbatches(batch_size: int, microbatch_size: int | str | None, devices: int) -> int:
    """The number of microbatches on each device."""
    rows, left = divmod(batch_size, devices)
    if left:
        raise InputError(
            f"batch_size={batch_size} does not divide among {devices} devices. "
            f"Try --config.batch_size={max(rows, 1) * devices}."
        )
    size = min(microbatch_size, rows) if isinstance(microbatch_size, int) else rows
    if rows % size:
        raise InputError(
            f"microbatch_size={size} does not divide the {rows} pairs that each device takes of batch_size="
            f"{batch_size}. Try --config.microbatch_size={sharding.largest_divisor(rows, size)}."
        )
    return rows // size


def in_microbatches(
    tower: Callable[[Weights, PyTree], Features],
    weights: Weights,
    inputs: PyTree,
    mesh: Mesh,
    microbatches: int,
    in_blocks: Callable[[str], bool],
) -> Features:
    """`tower(weights, inputs)`, each device taking its own rows in `microbatches` parts.

    Differentiating this is the gradient cache. The forward pass keeps only the features; the loss is differentiated
    once, on all of them; the backward pass replays each part with the same random keys. The weights' gradients add up
    on each device and cross between replicas once. A locked tower is never replayed.

    Of sharded weights, the tower gathers those `in_blocks` itself. The others are gathered here, once for all parts.
    """
    axes = {name: sharding.split_axis(weight.shape, mesh) for name, weight in weights.items()}

    def held(name: str, array: Array) -> Array | sharding.Shard:
        if (axis := axes[name]) is None:
            return array
        shard = sharding.Shard(array, axis)
        return shard if in_blocks(name) else shard.whole(array.dtype)

    def on_device(shards: Weights, inputs: PyTree) -> Features:
        weights = {name: held(name, array) for name, array in shards.items()}
        if microbatches == 1:
            return tower(weights, inputs)
        parts = jax.tree.map(lambda x: x.reshape(microbatches, -1, *x.shape[1:]), inputs)
        replayed = jax.checkpoint(tower, prevent_cse=False)
        return jax.lax.collapse(jax.lax.map(lambda part: replayed(weights, part), parts), 0, 2)

    rows = PartitionSpec(sharding.AXES)
    shards = {name: placed.spec for name, placed in sharding.in_shards(weights, mesh).items()}
    return jax.shard_map(on_device, mesh=mesh, in_specs=(shards, rows), out_specs=rows, check_vma=False)(
        weights, inputs
    )
