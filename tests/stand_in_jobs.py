"""Jobs that end in each of the ways that a row of benchmarks.check can."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.worker import wait_for_turn


def raises(job, folder):
    yield {"early": 1}
    raise ValueError("no good")


def crashes(job, folder):
    wait_for_turn()
    os.kill(os.getpid(), signal.SIGUSR1)
    yield {}


def is_wrong(job, folder):
    yield {"fault": "off by 1"}


def hangs(job, folder):
    yield {"child": subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid}
    time.sleep(600)


def needs_all_memory(job, folder):
    tried = Path(job.scratch, "tried")
    if not tried.exists():
        tried.touch()
        raise MemoryError
    yield {}


def is_timed(job, folder):
    with Path(job.scratch, "order").open("a", buffering=1) as order:
        order.write("prepared ")
        order.flush()
        wait_for_turn()
        for word in (f"{job.name} ", f"{job.name} "):
            time.sleep(0.05)
            order.write(word)
            order.flush()
    yield {}
