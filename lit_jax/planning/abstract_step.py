"""The real step, compiled from shapes alone, and the search for settings under which it fits in a device's memory."""

import dataclasses
import functools
import logging
import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from input_pipeline.batches import Batch
from input_pipeline.errors import InputError
from lit_jax import sharding
from lit_jax.planning import cost, hardware
from lit_jax.planning.hardware import GIB
from lit_jax.runtime import hosts

if TYPE_CHECKING:
    from lit_jax.training.step import Frozen, State, Trainer

log = logging.getLogger(__name__)

USABLE = 0.9  # of a device's memory: the rest is for the runtime, and for evaluations
UNTOLD = 2**40  # bytes, where the compiler does not say how many it lacks


@dataclasses.dataclass(frozen=True)
class AbstractStep:
    """A step and the shapes of its arguments, as `training.build.abstract_step` makes them."""

    trainer: "Trainer"
    arguments: tuple["State", "Frozen", Batch]
    prefetched: int  # batches that wait on the device
    changed: Callable[..., "AbstractStep"]  # the same with another microbatch_size, remat or fsdp

    @property
    def rows(self) -> int:
        """The microbatch size."""
        _, _, batch = self.arguments
        rows_a_device = batch.valid.shape[0] // self.trainer.mesh.size
        return rows_a_device // self.trainer.microbatches

    @functools.cached_property
    def traced(self) -> jax.stages.Traced:
        return self.trainer.step.trace(*self.arguments)  # type: ignore[attr-defined]

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled | int:
        """The compiled step or, if the compiler runs out of device memory, the bytes that it would need."""
        try:
            return self.traced.lower().compile()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return _bytes_needed(str(error))

    @property
    def resident(self) -> int:
        """The bytes of weights and optimizer state on a device."""
        state, frozen, _ = self.arguments
        return _bytes((state, frozen))

    @property
    def memory(self) -> int:
        """A device's peak in bytes, prefetched batches included."""
        _, _, batch = self.arguments
        waiting = self.prefetched * _bytes(batch)
        if isinstance(self.compiled, int):
            return self.compiled + waiting
        return cost.memory(self.compiled) + waiting

    def fits(self, capacity: float) -> bool:
        """Whether the step fits in a device with `capacity` bytes."""
        if self.resident >= capacity:  # which is known without compiling
            return False
        if isinstance(self.compiled, int):
            return False
        return self.memory <= USABLE * capacity


def smaller_microbatches(step: AbstractStep, capacity: float) -> AbstractStep | None:
    """Tries ever smaller microbatches, and returns the first step that fits. None if there is none."""
    rows_a_device = step.rows * step.trainer.microbatches
    while not step.fits(capacity):
        room = USABLE * capacity - step.resident
        if step.rows == 1 or room <= 0:
            return None
        shrink = 0.5
        if step.compiled != UNTOLD:  # the activations are taken to grow with the microbatch
            activations = max(step.memory - step.resident, 1)
            shrink = min(room / activations, shrink)
        step = step.changed(microbatch_size=sharding.largest_divisor(rows_a_device, step.rows * shrink))
    return step


def remedy(step: AbstractStep, capacity: float) -> AbstractStep | None:
    """Returns a step that fits, or None. It tries FSDP where weights crowd the device, microbatches, then remat."""
    mesh = step.trainer.mesh
    widest = sharding.make_mesh(list(mesh.devices.flat), mesh.size).shape["fsdp"]
    options: Sequence[dict[str, Any]] = ({}, {"fsdp": widest}, {"fsdp": widest, "remat": True})
    if widest == mesh.shape["fsdp"]:
        options = ({}, {"remat": True})
    elif step.resident > capacity / 3:
        options = options[1:]
    for changes in options:
        candidate = step
        if changes:
            candidate = step.changed(**changes)
        found = smaller_microbatches(candidate, capacity)
        if found is not None:
            return found
    return None


def largest_microbatch(step: AbstractStep) -> int:
    """Returns the size that `microbatch_size=auto` stands for."""
    log.info("Compiling the step, to find the microbatch size.")
    kibibytes = np.int32(hardware.local_memory() // 1024)  # bytes would overflow the 32 bits that hosts exchange
    capacity = 1024 * int(hosts.from_all_hosts(kibibytes).min())
    found = smaller_microbatches(step, capacity)
    if found is None:
        raise InputError("No microbatch size fits in a device's memory. Ask --mode=plan what would.")
    log.info("microbatch_size=%d takes %.1f GiB of %.1f.", found.rows, found.memory / GIB, capacity / GIB)
    return found.rows


def _bytes_needed(message: str) -> int:
    """Reads how much memory the compiler wanted from its error."""
    used = re.search(r"Used ([\d.]+)([MGT]) of", message)
    if used:
        unit = {"M": 2**20, "G": 2**30, "T": 2**40}[used[2]]
        return int(float(used[1]) * unit)
    size = re.search(r"size=(\d+)", message)
    if size:
        return int(size[1])
    return UNTOLD


def _bytes(tree: Any) -> int:
    """Returns the bytes that a tree's arrays take on one device."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
