"""One run, killed again and again at seeded moments. `python -m tests.training.faults KILLS FLAGS...`

Each attempt is a fork of this process, which has imported everything but started no thread.
"""

import os
import random
import resource
import signal
import sys
import threading
import time

from input_pipeline.embeddings.store import Store
from lit_jax.formats import model_folder
from lit_jax.main import main
from lit_jax.training import precompute
from lit_jax.training.checkpoints import Checkpoints
from lit_jax.training.monitor import Monitor

# In the order of a run: the function, the most calls to let pass, and the longest wait after that, in seconds.
PHASES = {
    "embedding": (Store, "append", 2, 0.004),
    "training": (Monitor, "add", 15, 0.003),
    "saving": (Checkpoints, "save", 2, 0.15),
    "writing": (model_folder, "write", 1, 0.004),
}


def on_call(owner, name, number, action):
    real, calls = getattr(owner, name), iter(range(1, 10**9))

    def wrapped(*arguments, **keywords):
        return (action if next(calls) == number else lambda call: call())(lambda: real(*arguments, **keywords))

    setattr(owner, name, wrapped)


def kill_in(phase, rng):
    owner, name, calls, seconds = PHASES[phase]
    delay = rng.uniform(0, seconds)

    def action(call):
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        call()
        time.sleep(60)

    on_call(owner, name, rng.randint(1, calls), action)


def fill_the_disk():
    def action(call):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        call()
        time.sleep(1)  # the save fails in the background, and has to be noticed
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    on_call(Checkpoints, "save", 1, action)


def attempt(flags, prepare=lambda: None):
    if not (child := os.fork()):
        prepare()
        status = main(flags)
        sys.stdout.flush()
        os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    kills, flags, precompute.SHARD_ROWS = int(sys.argv[1]), sys.argv[2:], 32
    rng = random.Random(kills)
    middle = rng.sample(["training", "saving"] * kills, kills - 2 * (kills // 4))
    for number, phase in enumerate(["embedding"] * (kills // 4) + middle + ["writing"] * (kills // 4)):
        if number == kills // 2:
            assert attempt(flags, fill_the_disk) == 1
        moment = random.Random(rng.random())
        assert attempt(flags, lambda: kill_in(phase, moment)) == -signal.SIGKILL, phase  # noqa: B023
    sys.exit(attempt(flags))
