"""Where a step's time goes, kernel by kernel, by JAX's profiler."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from benchmarks.timing import Step

CALLS = 2


def costliest_kernels(step: Step, folder: Path, count: int = 20) -> list[dict[str, Any]]:
    """Returns the kernels that take longest, with their milliseconds and launches in one step."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder / "profile", profiler_options=options):
        for call in range(CALLS):
            step(call)
    (path,) = folder.glob("profile/**/*.xplane.pb")
    times = collections.defaultdict(list)
    for event in _kernel_events(jax.profiler.ProfileData.from_file(str(path))):
        name = event.name.partition(" = ")[0]
        name = re.sub(r"[._]\d+$", "", name)  # kernels whose names differ only in a final number count as one
        times[name[:120]].append(event.duration_ns / 1e6)
    if not times:
        raise RuntimeError("The profiler saw no kernel. On a GPU it needs CUPTI.")
    total = sum(map(sum, times.values()))
    costliest = sorted(times.items(), key=lambda item: -sum(item[1]))[:count]
    return [
        {"name": name, "ms": sum(ms) / CALLS, "share": sum(ms) / total, "launches": len(ms) // CALLS}
        for name, ms in costliest
    ]


def _kernel_events(profile: jax.profiler.ProfileData) -> Iterator[Any]:
    """Finds the kernels: a GPU's in its streams, a TPU's in a line of their own, and a CPU's among other events."""
    backend = jax.default_backend()
    device_line = "Stream" if backend == "gpu" else "XLA Ops"
    for plane in profile.planes:
        for line in plane.lines:
            if backend == "cpu":
                yield from (x for x in line.events if "hlo_op" in dict(x.stats) and not x.name.startswith("end:"))
            elif plane.name.startswith("/device:") and line.name.startswith(device_line):
                yield from line.events
