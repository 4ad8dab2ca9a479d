"""The product as a user starts it: its whole loop, and how long it takes to get going."""

import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from benchmarks import captions
from benchmarks.timing import Measurement
from benchmarks.works import Job

MAIN = [sys.executable, "-m", "lit_jax.main"]


def startup() -> Iterator[str]:
    def seconds(command: list[str]) -> float:
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start

    imported, helped = (min(map(seconds, [c] * 3)) for c in ([sys.executable, "-c", "import lit_jax"], [*MAIN, "-h"]))
    yield f"`import lit_jax` takes {imported:.2f} s, and `--help` {helped:.2f} s."


def measure_loop(job: Job) -> list[Measurement]:
    """The first run fills the store and the compile cache. The second is measured, by its own metrics.jsonl."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    os.environ["JAX_PLATFORMS"] = "cpu"  # this process only writes files, and leaves the accelerator to the runs
    from lit_jax.training import metrics_writer, monitor

    with tempfile.TemporaryDirectory() as name:
        folder, steps = Path(name), 4 * job.calls + monitor.WINDOW
        flags = [*_prepare(job, folder), f"--config.steps={steps}"]
        environment["JAX_COMPILATION_CACHE_DIR"] = str(folder / "compiled")
        for workdir in (folder / "cold", folder / "warm"):
            start = time.perf_counter()
            with subprocess.Popen([*MAIN, *flags, f"--workdir={workdir}"], env=environment, stdout=sys.stderr) as run:
                while run.poll() is None and not metrics_writer.read(workdir):
                    time.sleep(0.05)
                first_step = time.perf_counter() - start
            if run.returncode:
                raise RuntimeError("The run failed.")
        rates = [line["pairs_per_second"] for line in metrics_writer.read(workdir)][monitor.WINDOW : -monitor.LAG]
    return [Measurement(job.work.batch / statistics.harmonic_mean(rates), first_step=first_step)]


def _prepare(job: Job, folder: Path) -> list[str]:
    """A model of the work's size with random weights, and a table of as many small images as a batch has pairs."""
    from benchmarks import ours
    from lit_jax.formats import model_folder
    from lit_jax.training import initial_model

    work = dataclasses.replace(job.work, pixels=job.work.patch)  # the store hides the image's size
    pairs = captions.made_up(job)
    model_folder.write(initial_model.assemble(ours.configure(work, str(folder)), pairs), folder / "start")
    for number in range(len(pairs)):
        Image.effect_noise((work.pixels, work.pixels), 64).save(folder / f"{number}.png")
    rows = (f"{number}.png\t{caption}\n" for number, caption in enumerate(pairs.captions.to_pylist()))
    (folder / "pairs.tsv").write_text("filepath\ttitle\n" + "".join(rows))
    (folder / "recipe.py").write_text("from lit_jax.config import defaults as get_config\n")
    fields = {"init": folder / "start", "data.train": folder / "pairs.tsv", "data.store": folder / "store"}
    fields |= {"batch_size": work.batch, "log_every": 1, "least_aligned": 0}
    return [f"--config={folder / 'recipe.py'}", *(f"--config.{name}={value}" for name, value in fields.items())]
