"""The product as a user starts it: the main job, a kill and a resume, and the speed of its whole loop."""

import contextlib
import json
import math
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks import pairs
from benchmarks.worker import Figures, Job, wait_for_turn
from lit_jax.config import Config, build, flatten, recipe
from lit_jax.main import main
from lit_jax.workdir import Workdir

REPLAYED = 3  # steps that both runs take. The last one's loss depends on the optimizer's restored state.
SMALL_TOWERS = {
    "locking": "uu",
    "image.variant": "Ti/8",
    "image.size": 32,
    "image.depth": 1,
    "image.pooling": "mean",
    "text.family": "bert",
    "text.variant": "Ti",
    "text.depth": 1,
    "text.pooling": "mean",
    "text.max_tokens": 24,
    "text.tokenizer": "wordpiece",
    "text.vocab_size": 2000,
}


def main_job(job: Job, folder: Path) -> Figures:
    """Embeds into a store, trains, evaluates and writes the model. Held-out R@10 must rise by more than luck."""
    from benchmarks import ours

    fields = {"data.train": f"{job.data}/train.tsv", "data.eval": f"{job.data}/val.tsv", "least_aligned": 0}
    if job.towers:
        towers = "pretrained towers"
        image, text = job.towers
        config = build(recipe("lit_small"), fields | {"image.init": image, "text.init": text})
    else:
        towers = "a locked random image tower under a trained head, and a text tower from scratch"
        config = build(
            Config(), fields | SMALL_TOWERS | {"image.head": "mlp", "steps": 300, "optimizer.learning_rate": 2e-3}
        )
        config = ours.with_locked_image_tower(config, folder)
    if job.shapes == "tiny":
        config = build(config, {"steps": 60, "batch_size": 128})
    if main(_flags(config, folder / "run")):
        sys.exit(1)
    results = json.loads((folder / "run/results.json").read_text())
    before = results["scores_before"]["text_to_image_r10"]
    after = results["scores"]["text_to_image_r10"]
    images = len(pairs.real(job, "val").pictures)
    luck = 2 * math.sqrt((before * (1 - before) + after * (1 - after)) / images)  # two standard errors
    used = Path(job.data).name
    if Path(job.data).parent == Path(job.scratch):
        used = "drawn pairs, not real ones (give --data)"
    yield {name: results[name] for name in ("scores_before", "scores", "precision")}
    recall = f"text-to-image R@10 from {before:.1%} to {after:.1%} among {images:,} images"
    yield {"found": f"{recall}. On {used}, with {towers}"}
    if not after - before > luck:
        yield {"fault": f"recall must rise by {luck:.1%}"}


def kill_and_resume(job: Job, folder: Path) -> Figures:
    """A run that is killed past a checkpoint must go on from there, repeat its own losses, and stop at SIGTERM."""
    fields = {"data.train": f"{job.data}/train.tsv", "data.share": 0.2, "augment.min_crop_area": 0.5, "batch_size": 16}
    fields |= {"steps": 10**6, "optimizer.warmup_steps": 1, "checkpoint_every": 20, "log_every": 1}
    workdir = folder / "run"
    flags = _flags(build(Config(), SMALL_TOWERS | fields | {"precision": "float32"}), workdir)

    def logged() -> dict[int, dict[str, Any]]:
        return {line["step"]: line for line in Workdir(workdir).read_metrics()}

    def is_past_a_checkpoint() -> bool:
        saved = [int(path.name) for path in workdir.glob("checkpoints/*") if path.name.isdigit()]
        return len(saved) > 0 and max(logged(), default=0) >= max(saved) + 2 * REPLAYED

    with _running(flags, until=is_past_a_checkpoint):
        pass
    killed = logged()
    with _running(flags, until=lambda: max(logged(), default=0) > max(killed)) as run:
        run.terminate()
        status = run.wait()
    resumed = logged()
    # A step that is taken again has new timings in its line.
    replayed = [step for step in killed if killed[step] != resumed[step]][:REPLAYED]
    error = max(abs(resumed[step]["loss"] / killed[step]["loss"] - 1) for step in replayed)
    yield {"found": f"killed at step {max(killed)}, resumed from {replayed[0] - 1}, losses repeated within {error:.0e}"}
    if replayed[0] <= 1 or not error <= 1e-4 or status != 128 + signal.SIGTERM:
        yield {"fault": f"wants a resume, losses within 1e-4 and exit status 143 (it was {status})"}


def loop(job: Job, folder: Path) -> Figures:
    """The first run fills the store and the compile cache. The second is measured, by its own metrics.jsonl."""
    import jax

    from benchmarks import ours

    jax.config.update("jax_platforms", "cpu")  # this process only writes files, and leaves the device to the runs
    work = job.work
    made_up = pairs.made_up(job, work)
    for number in range(len(made_up)):
        Image.effect_noise((work.patch, work.patch), 64).save(folder / f"{number}.png")
    rows = (f"{number}.png\t{caption}\n" for number, caption in enumerate(made_up.captions.to_pylist()))
    (folder / "pairs.tsv").write_text("filepath\ttitle\n" + "".join(rows))
    fields = {"data.train": str(folder / "pairs.tsv"), "data.store": str(folder / "store"), "least_aligned": 0}
    config = ours.with_locked_image_tower(ours.configure(work, folder), folder)
    config = build(config, fields | {"steps": 5 * (job.repeats + 2), "log_every": 5} | job.fields)
    with _running(_flags(config, folder / "cold"), until=lambda: bool(Workdir(folder / "cold").read_metrics())):
        pass
    wait_for_turn()
    start = time.perf_counter()
    with _running(_flags(config, folder / "warm"), until=lambda: bool(Workdir(folder / "warm").read_metrics())) as run:
        first_line = time.perf_counter() - start
        if run.wait():
            sys.exit(1)
    rates = [line["pairs_per_second"] for line in Workdir(folder / "warm").read_metrics()[1:-1]]
    yield {"seconds": work.batch / statistics.harmonic_mean(rates), "seconds_to_step_5": first_line}


def _flags(config: Config, workdir: Path) -> list[str]:
    """Spells a config as command-line flags, over a file of the defaults that it writes beside the workdir."""
    defaults = flatten(Config())
    base = workdir.with_suffix(".py")
    base.write_text("from lit_jax.config import defaults as get_config\n")
    fields = [f"--config.{name}={value}" for name, value in flatten(config).items() if value != defaults[name]]
    return [f"--config={base}", f"--workdir={workdir}", *fields]


@contextlib.contextmanager
def _running(flags: list[str], until: Callable[[], bool]) -> Iterator[subprocess.Popen]:
    """Starts the command line, and waits for `until` to hold. The process is killed at the end of the block."""
    with subprocess.Popen([sys.executable, "-m", "lit_jax.main", *flags], stdin=subprocess.DEVNULL) as run:
        try:
            while run.poll() is None and not until():
                time.sleep(0.05)
            if run.returncode:
                sys.exit(1)  # it has said why
            yield run
        finally:
            run.kill()
