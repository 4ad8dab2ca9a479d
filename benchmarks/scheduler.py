"""Runs jobs within a time budget, each in a process of its own, so that one that crashes or hangs costs only itself.

Compiling takes far longer than timing, and leaves the device nearly idle. So several jobs prepare side by side, and
when all of them are ready, each is timed alone.
"""

import collections
import contextlib
import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

from benchmarks.worker import READY, Job
from lit_jax.runtime.allocator import TUNABLES

Result = dict[str, Any]  # a job's figures, its "status", and why that is not "passed"
TURN_SECONDS = 4.0  # of the budget are reserved for each job that may be waiting to be timed

_OUT_OF_MEMORY = "RESOURCE_EXHAUSTED|[Oo]ut of memory|MemoryError|can't allocate memory|ALLOC_FAILED"


def run(jobs: Iterable[Job], at_once: int, deadline: float, patience: float) -> Iterator[tuple[Job, Result]]:
    """Starts the jobs in order, and yields each as it ends. Those that there is no time to start are left out.

    Args:
        at_once: how many may prepare side by side.
        deadline: the `time.monotonic()` by which all have ended.
        patience: the seconds after which a job that is neither ready nor done counts as hung.
    """
    queue = collections.deque(jobs)
    last_call = deadline - TURN_SECONDS * (at_once - 1)
    preparing: dict[futures.Future[None], Process] = {}
    ready: list[Process] = []
    crowded: list[Job] = []  # these ran out of memory beside others, and get another try

    def settle(process: Process) -> Iterator[tuple[Job, Result]]:
        if process.result is None:
            ready.append(process)
        elif at_once > 1 and process.result.get("fault") == "out of memory":
            crowded.append(process.job)
        else:
            yield process.job, process.result

    with futures.ThreadPoolExecutor(at_once) as threads, contextlib.ExitStack() as started:
        while True:
            while queue and not crowded and len(preparing) + len(ready) < at_once and time.monotonic() < last_call:
                process = started.enter_context(contextlib.closing(Process(queue.popleft())))
                preparing[threads.submit(process.follow, last_call, patience)] = process
            if preparing:
                for future in futures.wait(preparing, return_when=futures.FIRST_COMPLETED).done:
                    future.result()
                    yield from settle(preparing.pop(future))
            elif ready:
                while ready:
                    process = ready.pop(0)
                    process.give_turn()
                    process.follow(deadline, patience)
                    yield from settle(process)
            elif crowded:
                yield from run(crowded, 1, deadline, patience)
                crowded.clear()
            else:
                return


class Process:
    """A running job, with any processes that it starts."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.result: Result | None = None
        self._figures: Result = {}
        self._began = time.monotonic()
        self._overdue: Result = {}  # why it was stopped, if it was
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        reading, writing = os.pipe()
        flags = os.environ.get("XLA_FLAGS", "")
        if job.setting.startswith("--"):
            flags += f" {job.setting}"
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", json.dumps(dataclasses.asdict(job)), str(writing)],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            bufsize=0,
            pass_fds=[writing],
            cwd=Path(__file__).parents[1],
            env={"GLIBC_TUNABLES": TUNABLES} | os.environ | {"XLA_FLAGS": flags.strip()},
            start_new_session=True,
        )
        os.close(writing)
        self._messages = os.fdopen(reading)

    def give_turn(self) -> None:
        with contextlib.suppress(BrokenPipeError):  # it died while it waited, which `follow` reports
            self._process.stdin.write(b"\n")

    def follow(self, deadline: float, patience: float) -> None:
        """Collects figures until the job is ready to be timed, or has ended and has a `result`."""
        left = deadline - time.monotonic()
        if left < patience:
            why = {"status": "out of time"}
        else:
            why = {"status": "failed", "fault": f"hung for {patience:.0f} s"}
        alarm = threading.Timer(min(left, patience), self._stop, [why])
        alarm.start()
        try:
            for line in self._messages:
                message = json.loads(line)
                if message == READY:
                    return
                self._figures |= message
            code = self._process.wait()
        finally:
            alarm.cancel()
        self._kill()
        self.result = self._conclude(code)

    def _conclude(self, code: int) -> Result:
        self._log.seek(0)
        log = self._log.read().decode(errors="replace")[-4000:]
        result = dict(self._figures)
        if code != 0:
            result |= self._overdue or {"fault": _fault(code, log)}
        result.setdefault("status", "failed" if "fault" in result else "passed")
        result["took"] = round(time.monotonic() - self._began, 1)
        if "fault" in result:
            result["log"] = log
        return result

    def close(self) -> None:
        if self.result is None:
            self._kill()

    def _stop(self, why: Result) -> None:
        self._overdue = why
        self._kill()

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a dead group
            os.killpg(self._process.pid, signal.SIGKILL)


def _fault(code: int, log: str) -> str:
    """Says in one line why a process ended with this exit code."""
    if re.search(_OUT_OF_MEMORY, log) or code == -signal.SIGKILL:  # which is how Linux ends the largest process
        return "out of memory"
    if code < 0:
        return f"crashed with {signal.Signals(-code).name}"
    lines = re.findall(r"(?m)^[\w.]*(?:Error|Exception).*", log) or log.strip().splitlines() or [f"exit status {code}"]
    return lines[-1][:200]
