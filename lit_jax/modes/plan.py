"""--mode=plan: what a run's step needs of its hardware, before either is paid for."""

import logging
import math
import os

import jax
import numpy as np

from input_pipeline.embeddings.store import ID_BYTES
from input_pipeline.errors import InputError
from input_pipeline.io import cache, files
from input_pipeline.lanes import Host
from input_pipeline.sources import dividing
from input_pipeline.text.packing import PackedText
from lit_jax import sharding
from lit_jax.config import Config
from lit_jax.planning import abstract_step, cost, hardware
from lit_jax.planning.hardware import GIB
from lit_jax.planning.host_share import HostShare
from lit_jax.training import build, lanes, precompute

log = logging.getLogger(__name__)

MOST_HOSTS = 100_000


def run(
    config: Config, topology: str | None = None, images: int | None = None, hosts: int | None = None
) -> dict[str, str]:
    """Prints the plan and returns its rows. One that does not fit is an error, which names settings that do."""
    if any(number is not None and number < 1 for number in (images, hosts)) or (hosts or 0) > MOST_HOSTS:
        raise InputError(f"--pictures and --hosts must be at least 1, and --hosts at most {MOST_HOSTS:,}.")
    devices, chip = hardware.pod(topology) if topology else (jax.devices(), None)
    capacity = chip.memory if chip else hardware.local_memory()
    step = build.abstract_step(config, sharding.make_mesh(devices, config.fsdp))
    log.info("Compiling the step for %d x %s.", len(devices), devices[0].device_kind)
    if config.microbatch_size == "auto":
        step = abstract_step.smaller_microbatches(step, capacity) or step
    rate = chip.flops if chip else hardware.local_flops(step.trainer.compute.dtype)
    rows = describe(config, step, capacity, rate, images)
    share = _host_share(config, step, rate, images or 10**6, hosts or len({each.process_index for each in devices}))
    rows |= share.describe()
    print("\n".join(f"{name:<13}{value}" for name, value in rows.items()), flush=True)
    for warning in share.limits(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        log.warning(warning)
    if step.fits(capacity):
        return rows

    log.info("Looking for settings that fit.")
    found = abstract_step.remedy(step, capacity)
    if found is None:
        raise InputError("It does not fit, with any microbatch size, remat or FSDP. Take more or larger chips.")
    before, after = (
        {"microbatch_size": each.rows, "remat": each.trainer.compute.remat, "fsdp": each.trainer.mesh.shape["fsdp"]}
        for each in (step, found)
    )
    flags = " ".join(f"--config.{name}={value}" for name, value in after.items() if value != before[name])
    raise InputError(f"It does not fit. With {flags} it does, in {found.memory / GIB:.1f} GiB.")


def describe(
    config: Config, step: abstract_step.AbstractStep, capacity: float, rate: float, images: int | None
) -> dict[str, str]:
    mesh, (state, frozen, batch) = step.trainer.mesh, step.arguments
    trained, locked = (sum(x.size for x in jax.tree.leaves(weights)) / 1e6 for weights in (state.weights, frozen))
    flops = cost.flops(step.traced.jaxpr, mesh.size)
    seconds, text = flops / rate, batch.student.text
    steps = config.steps or (math.ceil(config.epochs * images / config.batch_size) if config.epochs and images else 0)
    rows = {
        "Devices": f"{mesh.size} x {mesh.devices.flat[0].device_kind}, as {mesh.shape['replica']} replicas x "
        f"{mesh.shape['fsdp']} shards, in {step.trainer.compute.dtype}",
        "Weights": f"{trained:,.1f}M trained, {locked:,.1f}M locked on the devices",
        "Batch": f"{config.batch_size:,} pairs: {config.batch_size // mesh.size:,} a device, {step.rows:,} at once, "
        + (f"with all {text.ids.shape[1]} tokens used" if isinstance(text, PackedText) else "with stored captions"),
        "Memory": f"{step.memory / GIB:.1f} of {capacity / GIB:.1f} GiB a device, of which weights and optimizer "
        f"{step.resident / GIB:.1f}: it {'fits' if step.fits(capacity) else 'does not fit'}",
        "Products": f"{flops / 1e12:,.3f} TFLOP a device a step",
        "Time": f"at least {seconds:.3g} s a step ({config.batch_size / seconds:,.0f} pairs/s), at "
        f"{rate / 1e12:.3g} TFLOP/s"
        + (f"; {steps:,} steps take at least {steps * seconds / 3600:.2g} h" * bool(steps)),
    }
    if not isinstance(step.compiled, int):
        found = cost.collectives(step.compiled).items()
        listed = ", ".join(f"{calls} {kind} ({size / 2**20:,.0f} MiB)" for kind, (calls, size) in found)
        rows["Collectives"] = listed or "none"
    if precompute.obstacle(config.data, config.augment, config.locking) is None:
        row = step.trainer.spec.image.width * np.dtype(config.data.store_dtype).itemsize
        size = f"{(row + ID_BYTES) * (images or 1e6) / 1e9:,.1f} GB for {images or 'a million':{',' if images else ''}}"
        rows["Store"] = f"{size} images, read at up to {row * config.batch_size / seconds / 1e6:,.0f} MB/s in all"
    if precompute.stores_captions(config):
        row = step.trainer.spec.text.width * np.dtype(config.data.store_dtype).itemsize
        rows["Captions"] = f"{(row + ID_BYTES) / 1e3:,.1f} GB in the store for a million"
    return rows


def _host_share(config: Config, step: abstract_step.AbstractStep, flops: float, images: int, hosts: int) -> HostShare:
    """Unless data.store names a local folder, the store of several hosts is taken to be in a bucket."""
    data, stored = config.data, precompute.obstacle(config.data, config.augment, config.locking) is None
    row = stored * (step.trainer.spec.image.width * np.dtype(data.store_dtype).itemsize + ID_BYTES)
    rate = config.batch_size * flops / cost.flops(step.traced.jaxpr, step.trainer.mesh.size)
    remote = files.is_remote(data.store) if data.store else hosts > 1
    count = lanes.choose(config, None, Host(), images >= dividing.MANY_ROWS).count
    return HostShare(images, hosts, count, row, rate, cache.limit() if remote else None)
