"""Compiles the real step from shapes alone, and looks for the settings under which it fits in a device's memory."""

import dataclasses
import functools
import logging
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from input_pipeline.batches import Batch, Inputs
from input_pipeline.errors import InputError
from input_pipeline.text.packing import PackedText
from lit_jax import formats, sharding
from lit_jax.config import Config
from lit_jax.config.checks import as_planned
from lit_jax.models import two_tower
from lit_jax.planning import cost, hardware
from lit_jax.planning.hardware import GIB
from lit_jax.runtime import hosts
from lit_jax.training import initial_model, locked_towers, precompute
from lit_jax.training.prefetch import AHEAD
from lit_jax.training.step import Frozen, State, Trainer, microbatches

log = logging.getLogger(__name__)

USABLE = 0.9  # of a device's memory: the rest is for the runtime, and for evaluations
UNTOLD = 2**40  # bytes, where the compiler does not say how many it lacks


class AbstractStep:
    """A config's step with nothing in it. Every caption counts as `max_tokens` long, which packing only improves on."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config, self.mesh = config, mesh
        self.rows = config.batch_size // mesh.size // microbatches(config, mesh)  # in a microbatch
        self.stored = precompute.obstacle(config) is None
        self.spec, preprocessing, framing = initial_model.outline(as_planned(config))
        trained, locked = locked_towers.split(config, self.spec, two_tower.shapes(self.spec))
        inputs = self._inputs(self.spec, preprocessing.size, framing.max_tokens, self.stored)
        teacher = formats.load_model(config.loss.teacher) if config.loss.teacher else None
        taught, teacher_inputs, frozen = {}, None, Frozen(_in_use(locked, self.stored), {})
        if teacher:
            stored = precompute.obstacle(dataclasses.replace(config, locking="LU")) is None
            taught, tokens = _in_use(two_tower.shapes(teacher.spec), stored), teacher.tokenizer.framing.max_tokens
            teacher_inputs = self._inputs(teacher.spec, teacher.preprocessing.size, tokens, stored)

        self.trainer = Trainer(config, config.steps or 1000, mesh, self.spec, teacher.spec if teacher else None)
        frozen = frozen._replace(teacher=taught)
        frozen = jax.tree.map(lambda x, on: x.update(sharding=on), frozen, sharding.in_shards(frozen, mesh))
        has_text = self._rows(len(inputs.texts), dtype=bool) if inputs.more_texts else None
        number = self._rows()
        batch = Batch(inputs, teacher_inputs, self._rows(dtype=bool), number, number, number, has_text)
        self.arguments: tuple[State, Frozen, Batch] = (self.trainer.abstract_state(trained), frozen, batch)

    @functools.cached_property
    def traced(self) -> jax.stages.Traced:
        return self.trainer.step.trace(*self.arguments)  # type: ignore[attr-defined]

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled | int:
        """Or the bytes that it would need, where the compiler gives up for want of them."""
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
        """On a device at its fullest, with the batches that wait their turn."""
        step = self.compiled if isinstance(self.compiled, int) else sum(cost.memory(self.compiled))
        return step + AHEAD * _bytes(self.arguments[2])

    def fits(self, capacity: float) -> bool:
        return self.resident < capacity and not isinstance(self.compiled, int) and self.memory <= USABLE * capacity

    def changed(self, **changes: Any) -> "AbstractStep":
        config = dataclasses.replace(self.config, **changes)
        return AbstractStep(config, sharding.make_mesh(list(self.mesh.devices.flat), config.fsdp))

    def _rows(self, *shape: int, dtype: Any = np.int32) -> Any:
        return jax.ShapeDtypeStruct((self.config.batch_size, *shape), dtype, sharding=sharding.by_rows(self.mesh))

    def _inputs(self, spec: two_tower.TwoTowerSpec, size: int, tokens: int, stored: bool) -> Inputs:
        text = PackedText(self._rows(tokens), self._rows(tokens), self._rows(), self._rows())
        if isinstance(spec.image, two_tower.ExternalSpec):
            image = self._rows(spec.image.width, dtype=np.float32)
        elif stored:
            image = self._rows(spec.image.width, dtype=self.config.data.store_dtype)
        else:
            image = self._rows(size, size, 3, dtype=np.uint8)
        return Inputs(image, text, (text, text) if self.config.data.yfcc == "joint" else ())


def smaller_microbatches(abstract: AbstractStep, capacity: float) -> AbstractStep | None:
    """The first of ever smaller microbatches that fits. Each guess takes activations to grow with the microbatch."""
    share = abstract.config.batch_size // abstract.mesh.size
    while not abstract.fits(capacity):
        room = USABLE * capacity - abstract.resident
        if abstract.rows == 1 or room <= 0:
            return None
        shrink = 0.5 if abstract.compiled == UNTOLD else min(room / max(abstract.memory - abstract.resident, 1), 0.5)
        abstract = abstract.changed(microbatch_size=_divisor(share, abstract.rows * shrink))
    return abstract


def remedy(abstract: AbstractStep, capacity: float) -> AbstractStep | None:
    """Settings that fit, the cheapest first: FSDP where weights crowd the device, then microbatches, then remat."""
    widest = sharding.make_mesh(list(abstract.mesh.devices.flat), abstract.mesh.size).shape["fsdp"]
    options: Sequence[dict[str, Any]] = ({}, {"fsdp": widest}, {"fsdp": widest, "remat": True})
    if widest == abstract.mesh.shape["fsdp"]:
        options = ({}, {"remat": True})
    elif abstract.resident > capacity / 3:
        options = options[1:]
    for changes in options:
        if found := smaller_microbatches(abstract.changed(**changes) if changes else abstract, capacity):
            return found
    return None


def with_microbatches(config: Config, mesh: Mesh) -> Config:
    """`config` with a number in place of `microbatch_size=auto`."""
    log.info("Compiling the step, to find the microbatch size.")
    capacity = int(hosts.from_all_hosts(np.int32(hardware.local_memory() >> 10)).min()) << 10
    found = smaller_microbatches(AbstractStep(config, mesh), capacity)
    if found is None:
        raise InputError("No microbatch size fits in a device's memory. Ask --mode=plan what would.")
    log.info("microbatch_size=%d takes %.1f GiB of %.1f.", found.rows, found.memory / GIB, capacity / GIB)
    return dataclasses.replace(config, microbatch_size=found.rows)


def _in_use(weights: two_tower.Weights, stored: bool) -> two_tower.Weights:
    return {name: x for name, x in weights.items() if not (stored and name.startswith("image."))}


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _divisor(number: int, most: float) -> int:
    return next(size for size in range(max(1, int(most)), 0, -1) if number % size == 0)
