"""--mode=plan: what a run's step needs of its hardware, before either is paid for."""

import logging
import math
import os
from collections.abc import Sequence
from typing import Any

import jax

from input_pipeline.errors import InputError
from input_pipeline.footprint import HostFootprint
from input_pipeline.io import cache, files
from input_pipeline.sources import dividing
from input_pipeline.text.packing import PackedText
from lit_jax import sharding
from lit_jax.config import Config
from lit_jax.planning import abstract_step, cost, hardware
from lit_jax.planning.abstract_step import AbstractStep
from lit_jax.planning.hardware import GIB
from lit_jax.training import build, data

log = logging.getLogger(__name__)

MOST_HOSTS = 100_000
USUAL_IMAGES = 10**6  # for the sizes, where --pictures does not say

Rows = dict[str, str]


def run(config: Config, topology: str | None = None, images: int | None = None, hosts: int | None = None) -> Rows:
    """Prints the plan and returns its rows. One that does not fit is an error, which names settings that do."""
    _check_counts(images, hosts)
    devices: Sequence[Any] = jax.devices()
    chip = None
    if topology:
        devices, chip = hardware.pod(topology)
    capacity = chip.memory if chip else hardware.local_memory()
    step = build.abstract_step(config, sharding.make_mesh(devices, config.fsdp))
    log.info("Compiling the step for %d x %s.", len(devices), devices[0].device_kind)
    if config.microbatch_size == "auto":
        step = abstract_step.smaller_microbatches(step, capacity) or step
    rate = chip.flops if chip else hardware.local_flops(step.trainer.compute.dtype)

    hosts = hosts or len({device.process_index for device in devices})
    footprint = _footprint(config, step, rate, images or USUAL_IMAGES, hosts)
    rows = describe(config, step, capacity, rate, images) | footprint.describe()
    for name, value in rows.items():
        print(f"{name:<13}{value}", flush=True)
    for warning in footprint.limits(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        log.warning(warning)
    if not step.fits(capacity):
        raise InputError(_advice(step, capacity))
    return rows


def _check_counts(images: int | None, hosts: int | None) -> None:
    too_few = any(number is not None and number < 1 for number in (images, hosts))
    if too_few or (hosts or 0) > MOST_HOSTS:
        raise InputError(f"--pictures and --hosts must be at least 1, and --hosts at most {MOST_HOSTS:,}.")


def _advice(step: AbstractStep, capacity: float) -> str:
    """Says which settings make a step fit that does not."""
    log.info("Looking for settings that fit.")
    found = abstract_step.remedy(step, capacity)
    if found is None:
        return "It does not fit, with any microbatch size, remat or FSDP. Take more or larger chips."
    before, after = _memory_settings(step), _memory_settings(found)
    flags = " ".join(f"--config.{name}={value}" for name, value in after.items() if value != before[name])
    return f"It does not fit. With {flags} it does, in {found.memory / GIB:.1f} GiB."


def _memory_settings(step: AbstractStep) -> dict[str, object]:
    return {"microbatch_size": step.rows, "remat": step.trainer.compute.remat, "fsdp": step.trainer.mesh.shape["fsdp"]}


def describe(config: Config, step: AbstractStep, capacity: float, rate: float, images: int | None) -> Rows:
    """Returns the plan's rows for the devices, which do `rate` FLOP/s and have `capacity` bytes each."""
    mesh = step.trainer.mesh
    state, frozen, batch = step.arguments
    flops = cost.flops(step.traced.jaxpr, mesh.size)
    seconds = flops / rate
    if isinstance(batch.student.text, PackedText):
        captions = f"with all {batch.student.text.ids.shape[1]} tokens used"
    else:
        captions = "with stored captions"
    verdict = "fits" if step.fits(capacity) else "does not fit"
    rows = {
        "Devices": f"{mesh.size} x {mesh.devices.flat[0].device_kind}, as {mesh.shape['replica']} replicas x "
        f"{mesh.shape['fsdp']} shards, in {step.trainer.compute.dtype}",
        "Weights": f"{_millions(state.weights):,.1f}M trained, {_millions(frozen):,.1f}M locked on the devices",
        "Batch": f"{config.batch_size:,} pairs: {config.batch_size // mesh.size:,} a device, {step.rows:,} at once, "
        f"{captions}",
        "Memory": f"{step.memory / GIB:.1f} of {capacity / GIB:.1f} GiB a device, of which weights and optimizer "
        f"{step.resident / GIB:.1f}: it {verdict}",
        "Products": f"{flops / 1e12:,.3f} TFLOP a device a step",
        "Time": _time(config, seconds, rate, images),
    }
    if not isinstance(step.compiled, int):
        rows["Collectives"] = _collectives(step.compiled)
    return rows | _stores(config, step, seconds, images)


def _millions(weights: object) -> float:
    return sum(weight.size for weight in jax.tree.leaves(weights)) / 1e6


def _time(config: Config, seconds: float, rate: float, images: int | None) -> str:
    words = (
        f"at least {seconds:.3g} s a step ({config.batch_size / seconds:,.0f} pairs/s), at {rate / 1e12:.3g} TFLOP/s"
    )
    steps = config.steps
    if not steps and config.epochs and images:
        steps = math.ceil(config.epochs * images / config.batch_size)
    if steps:
        words += f"; {steps:,} steps take at least {steps * seconds / 3600:.2g} h"
    return words


def _collectives(compiled: jax.stages.Compiled) -> str:
    parts = []
    for kind, (calls, size) in cost.collectives(compiled).items():
        parts.append(f"{calls} {kind} ({size / 2**20:,.0f} MiB)")
    return ", ".join(parts) or "none"


def _stores(config: Config, step: AbstractStep, seconds: float, images: int | None) -> Rows:
    spec, features = step.trainer.student
    rows = {}
    image_bytes = features.image.bytes_per_input(spec.image.width)
    if image_bytes:
        count = f"{images:,}" if images else "a million"
        gigabytes = image_bytes * (images or USUAL_IMAGES) / 1e9
        megabytes_a_second = image_bytes * config.batch_size / seconds / 1e6
        rows["Store"] = f"{gigabytes:,.1f} GB for {count} images, read at up to {megabytes_a_second:,.0f} MB/s in all"
    caption_bytes = features.text.bytes_per_input(spec.text.width)
    if caption_bytes:
        rows["Captions"] = f"{caption_bytes / 1e3:,.1f} GB in the store for a million"
    return rows


def _footprint(config: Config, step: AbstractStep, rate: float, images: int, hosts: int) -> HostFootprint:
    """Returns what each host needs. Several hosts' store is taken to be in a bucket, unless data.store says not."""
    spec, features = step.trainer.student
    seconds = cost.flops(step.traced.jaxpr, step.trainer.mesh.size) / rate
    in_a_bucket = hosts > 1
    if config.data.store:
        in_a_bucket = files.is_remote(config.data.store)
    return HostFootprint(
        images=images,
        hosts=hosts,
        lanes=data.count_lanes(config, large=images >= dividing.MANY_ROWS),
        row=features.image.bytes_per_input(spec.image.width),
        rate=config.batch_size / seconds,
        cache=cache.limit() if in_a_bucket else None,
    )
