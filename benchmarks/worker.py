"""Each job in a process of its own, so that JAX and PyTorch never share threads or a GPU's memory."""

import dataclasses
import json
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.timing import Measurement
from benchmarks.works import Job, Work
from lit_jax.runtime.allocator import keep_freed_memory

Outcome = Measurement | str  # or why there is none


def measure(job: Job) -> list[Outcome]:
    answer = _ask(dataclasses.asdict(job))
    return [answer] if isinstance(answer, str) else [Measurement(*each) for each in answer]


def find_device() -> tuple[str, str, float]:
    """JAX's backend, its first device, and that one's rate of matrix products.

    Asking in this process would take the GPU's memory for good.
    """
    answer = _ask(None)
    if isinstance(answer, str):
        raise SystemExit(f"JAX did not start: {answer}.")
    return answer[0], answer[1], answer[2]


def peer_rate(backend: str) -> float | None:
    """PyTorch's rate of matrix products, which on some CPUs is far from XLA's and explains much of a ratio."""
    answer = _ask(backend)
    return None if isinstance(answer, str) else answer


def _ask(request: dict[str, Any] | str | None) -> Any:
    command = [sys.executable, "-m", "benchmarks.worker", json.dumps(request)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    if done.returncode == 0:
        return json.loads(done.stdout.splitlines()[-1])
    print(done.stderr[-3000:], file=sys.stderr)
    if re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory|MemoryError|can't allocate memory", done.stderr):
        return "out of memory"
    if done.returncode == -signal.SIGKILL:
        return "killed (out of memory?)"
    if missing := re.search(r"ModuleNotFoundError: No module named '(\w+)'\s*$", done.stderr):
        return f"{missing[1]} is not installed"
    return "failed: " + (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1][:80].replace("|", "/")


def _answer(request: dict[str, Any] | str | None) -> Any:
    keep_freed_memory()  # as our command line does; the peer gets the same benefit
    if request is None:
        import jax

        from lit_jax.models.layers import Compute
        from lit_jax.planning import hardware

        return jax.default_backend(), jax.devices()[0].device_kind, hardware.local_flops(Compute.choose().dtype)
    if isinstance(request, str):
        from benchmarks import peers

        return peers.product_rate(request)
    job = Job(**request | {"work": Work(**request["work"])})
    if job.work.kind == "loop":
        from benchmarks import command_line

        return command_line.measure_loop(job)
    if job.side == "ours":
        from benchmarks import ours

        return ours.measure(job)
    from benchmarks import peers

    return peers.measure(job)


if __name__ == "__main__":
    print(json.dumps(_answer(json.loads(sys.argv[1]))))
