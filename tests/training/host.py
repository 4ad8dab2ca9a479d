"""What each of two hosts runs, and what one alone runs for comparison. `python -m tests.training.host FOLDER ...`"""

import os
import signal
import sys
import tarfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from lit_jax.modes import evaluate
from lit_jax.runtime import hosts
from lit_jax.training import run
from lit_jax.training.logging.monitor import Monitor
from lit_jax.training.preemption import Stopped
from tests import toys
from tests.training.steps import Setup

PSD = {"loss.name": "psd", "text.dropout": 0.1, "locking": "UU"}
RESUMED = PSD | {"steps": 10, "microbatch_size": 2, "fsdp": 4}


def prepare(toy):
    """The awkward data: shards of 3 and 29 images, and a batch in which only the first host has long captions."""
    for name, rows in (("a.tar", toy.rows[:6:2]), ("b.tar", toy.rows[6::2])):
        with tarfile.open(toy.folder / name, "w") as shard:
            for number, (picture, caption) in enumerate(rows):
                (toy.folder / "caption").write_text(caption)
                shard.add(toy.folder / picture, f"{name[0]}{number}.png")
                shard.add(toy.folder / "caption", f"{name[0]}{number}.txt")
    (toy.folder / "one.tsv").write_text("filepath\ttitle\n" + "\t".join(toy.rows[0]))
    for number in range(8):
        (toy.folder / f"broken{number}.png").write_text(str(number))
    rows = [("filepath", "title"), *toy.rows[:16:2], *((f"broken{number}.png", "a cat") for number in range(8))]
    (toy.folder / "broken.tsv").write_text("\n".join(map("\t".join, rows)))
    first_host = Setup(toy.config()).sampler.order(0).pair[:8]
    toy.write(
        [(name, f"{'a very ' * 4 * (row in first_host)}{text[-8:]}") for row, (name, text) in enumerate(toy.rows)]
    )


def work(toy, out):
    devices = 4 if jax.process_count() > 1 else 1
    gradients = {}
    for name, changes in {"lit": {}, "psd": PSD}.items():
        for fsdp in (1, 4):
            found = Setup(toy.config(fsdp=fsdp, microbatch_size=2, **changes), devices).gradients()
            gradients |= {f"{name} {fsdp} {weight}": gradient for weight, gradient in found.items()}
    if hosts.is_lead():
        np.savez(out / "gradients.npz", **gradients)

    stored = {"data.store_dtype": "float32", "least_aligned": 3}
    live = {"data.store": "off", "data.max_unreadable": 0.5}
    for name, changes in {
        "uneven": {"data.train": toy.folder / "{a,b}.tar", "data.eval": toy.folder / "one.tsv", **stored},
        "lone": {"data.train": toy.folder / "b.tar", "data.eval": toy.table, "fsdp": 2, "locking": "Lu", **stored},
        "lanes": {"data.lanes": 4, "data.eval": toy.folder / "one.tsv", **stored},
        "broken": {"data.train": toy.folder / "broken.tsv", "steps": 1, **live},
    }.items():
        config = toy.config(**changes)
        run.train(config, out / name, toys.mesh(devices, config.fsdp))
    evaluate.run(toy.config(data__eval=toy.table), str(toy.model), out / "eval")

    def add(self, step, *rest, real=Monitor.add):
        if step == 3 and not hosts.is_lead():
            os.kill(os.getpid(), signal.SIGTERM)
        real(self, step, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Monitor, "add", add)
        try:
            run.train(toy.config(**RESUMED), out / "resumed", toys.mesh(devices, 4))
        except Stopped as stop:
            print("stopped at", stop.saved)
    if jax.process_count() > 1:
        stop_and_fall_back(toy.config(**RESUMED, checkpoint_every=2), out / "fallen", toys.mesh(devices, 4))


def stop_and_fall_back(config, workdir, mesh):
    """Only the second host has a callback, and then only it cannot read the last checkpoint."""
    results = run.train(config, workdir, mesh, callbacks=[] if hosts.is_lead() else [lambda step, _: step == 3])
    print("called off at", results["step"])

    def restore(self, folder, real=ocp.PyTreeCheckpointHandler.restore, **keywords):
        if folder.parent.name == "3" and not hosts.is_lead():
            raise OSError("a bad sector")
        return real(self, folder, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ocp.PyTreeCheckpointHandler, "restore", restore)
        run.train(config, workdir, mesh)


if __name__ == "__main__":
    hosts.connect(sys.argv[2], 2, int(sys.argv[3]))
    work(toys.Toy(Path(sys.argv[1]), write=False), Path(sys.argv[1]) / "two")
