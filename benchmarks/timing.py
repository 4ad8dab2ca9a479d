"""The one clock that both sides are measured by."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks.worker import Job, wait_for_turn

Step = Callable[[int], Any]  # takes the number of the call, and returns when the device is done
HOPELESS = 3  # times the best step's time


def medians(job: Job, steps: dict[str, Step]) -> dict[str, float]:
    """Waits for the job's turn, then gives each step's median seconds.

    The steps alternate, so that a machine whose speed drifts favours none. One that takes over a second and is far
    behind is not called again: without the units for it, bfloat16 can take a minute.
    """
    wait_for_turn()
    times: dict[str, list[float]] = {name: [] for name in steps}
    for call in range(job.calls):
        for name, step in steps.items():
            start = time.perf_counter()
            step(call)
            times[name].append(time.perf_counter() - start)
        limit = max(1, HOPELESS * min(times[name][-1] for name in steps))
        steps = {name: step for name, step in steps.items() if times[name][-1] <= limit}
    return {name: statistics.median(seconds[job.warmup :] or seconds[-1:]) for name, seconds in times.items()}
