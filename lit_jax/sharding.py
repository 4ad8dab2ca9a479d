"""The mesh, and which array lives where.

A batch is split by rows over all devices. Each matrix of weights or of optimizer state is split over the `fsdp` axis,
and copied along the `replica` axis.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Bool

AXES = ("replica", "fsdp")

Tree = TypeVar("Tree")


def make_mesh(devices: Sequence[Any] | None = None, fsdp: int = 1) -> Mesh:
    """Devices go in order of host, so that each host feeds one stretch of a batch's rows."""
    ordered = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
    grid = np.array(ordered).reshape(-1, fsdp_size(ordered, fsdp))
    return Mesh(grid, AXES, axis_types=(AxisType.Auto, AxisType.Auto))


def fsdp_size(devices: Sequence[Any], most: int) -> int:
    """The largest groups of neighbours that divide the devices. None spans two TPU slices, whose link is slow."""
    slices = np.array([getattr(device, "slice_index", 0) if device.platform == "tpu" else 0 for device in devices])
    sizes = (size for size in range(min(most, len(devices)), 0, -1) if len(devices) % size == 0)
    return next(size for size in sizes if not np.ptp(slices.reshape(-1, size), axis=1).any())


def local_mesh(mesh: Mesh | None = None) -> Mesh:
    """This host's devices alone, for work that needs no other host."""
    return make_mesh(jax.local_devices() if mesh is None else mesh.local_devices)


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(AXES))


def everywhere(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def split_axis(shape: Sequence[int], mesh: Mesh) -> int | None:
    """The axis along which a weight is sharded: its longest that divides. Vectors are too small to be worth it."""
    parts = mesh.shape["fsdp"]
    dividing = [axis for axis, length in enumerate(shape) if length % parts == 0]
    return max(dividing, key=lambda axis: shape[axis], default=None) if parts > 1 and len(shape) > 1 else None


def in_shards(tree: Any, mesh: Mesh) -> Any:
    """The sharding of each weight in `tree`."""

    def of(weight: Any) -> NamedSharding:
        axis = split_axis(np.shape(weight), mesh)
        return everywhere(mesh) if axis is None else NamedSharding(mesh, PartitionSpec(*[None] * axis, "fsdp"))

    return jax.tree.map(of, tree)


def shard(tree: Tree, mesh: Mesh) -> Tree:
    """Weights that each host holds whole, straight into their shards: no device sees more than its own."""

    def place(weight: Any, sharding: NamedSharding) -> jax.Array:
        if isinstance(weight, jax.Array) and weight.sharding == sharding:
            return weight
        return jax.make_array_from_callback(np.shape(weight), sharding, np.asarray(weight).__getitem__)

    return jax.tree.map(place, tree, in_shards(tree, mesh))


def gather(tree: Tree, mesh: Mesh) -> Tree:
    """Sharded weights, whole on every device. All hosts must call this."""
    return tree if mesh.shape["fsdp"] == 1 else jax.jit(_same, out_shardings=everywhere(mesh))(tree)


def _same(tree: Tree) -> Tree:
    return tree


def distribute(rows: Tree, mesh: Mesh) -> Tree:
    """Each host's rows, as global arrays."""
    return jax.tree.map(lambda array: jax.make_array_from_process_local_data(by_rows(mesh), array), rows)


def replicate(tree: Tree, mesh: Mesh) -> Tree:
    """Arrays that each host holds whole, on every device of `mesh`. They may share memory with the originals."""

    def place(array: Any) -> jax.Array:
        whole = array.addressable_data(0) if isinstance(array, jax.Array) else np.asarray(array)
        copies = [jax.device_put(whole, device) for device in mesh.local_devices]
        return jax.make_array_from_single_device_arrays(whole.shape, everywhere(mesh), copies)

    return jax.tree.map(place, tree)


def on_any_host(flags: Bool[np.ndarray, " n"], mesh: Mesh) -> Bool[jax.Array | np.ndarray, " n"]:
    """Which flags some host has raised. It does not wait: the answer is ready when the devices get to it."""
    if jax.process_count() == 1:
        return flags
    return _any(distribute(np.tile(flags, (len(mesh.local_devices), 1)), mesh))


_any = jax.jit(lambda flags: flags.any(axis=0))
