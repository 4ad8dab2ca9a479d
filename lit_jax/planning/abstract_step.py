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
        return self.arguments[2].valid.shape[0] // self.trainer.mesh.size // self.trainer.microbatches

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
            if used := re.search(r"Used ([\d.]+)([MGT]) of", str(error)):
                return int(float(used[1]) * 1024 ** (2 + "MGT".index(used[2])))
            return int(size[1]) if (size := re.search(r"size=(\d+)", str(error))) else UNTOLD

    @property
    def resident(self) -> int:
        """The bytes of weights and optimizer state on a device."""
        return _bytes(self.arguments[:2])

    @property
    def memory(self) -> int:
        """A device's peak in bytes, prefetched batches included."""
        step = self.compiled if isinstance(self.compiled, int) else cost.memory(self.compiled)
        return step + self.prefetched * _bytes(self.arguments[2])

    def fits(self, capacity: float) -> bool:
        return self.resident < capacity and not isinstance(self.compiled, int) and self.memory <= USABLE * capacity


def smaller_microbatches(step: AbstractStep, capacity: float) -> AbstractStep | None:
    """The first of ever smaller microbatches that fits. Each guess takes activations to grow with the microbatch."""
    share = step.rows * step.trainer.microbatches
    while not step.fits(capacity):
        room = USABLE * capacity - step.resident
        if step.rows == 1 or room <= 0:
            return None
        shrink = 0.5 if step.compiled == UNTOLD else min(room / max(step.memory - step.resident, 1), 0.5)
        step = step.changed(microbatch_size=sharding.largest_divisor(share, step.rows * shrink))
    return step


def remedy(step: AbstractStep, capacity: float) -> AbstractStep | None:
    """Settings that fit, the cheapest first: FSDP where weights crowd the device, then microbatches, then remat."""
    mesh = step.trainer.mesh
    widest = sharding.make_mesh(list(mesh.devices.flat), mesh.size).shape["fsdp"]
    options: Sequence[dict[str, Any]] = ({}, {"fsdp": widest}, {"fsdp": widest, "remat": True})
    if widest == mesh.shape["fsdp"]:
        options = ({}, {"remat": True})
    elif step.resident > capacity / 3:
        options = options[1:]
    for changes in options:
        if found := smaller_microbatches(step.changed(**changes) if changes else step, capacity):
            return found
    return None


def largest_microbatch(step: AbstractStep) -> int:
    """The size that `microbatch_size=auto` stands for."""
    log.info("Compiling the step, to find the microbatch size.")
    capacity = int(hosts.from_all_hosts(np.int32(hardware.local_memory() >> 10)).min()) << 10
    found = smaller_microbatches(step, capacity)
    if found is None:
        raise InputError("No microbatch size fits in a device's memory. Ask --mode=plan what would.")
    log.info("microbatch_size=%d takes %.1f GiB of %.1f.", found.rows, found.memory / GIB, capacity / GIB)
    return found.rows


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
