"""Rates and times left leave out compiling."""

import time

import numpy as np
import pytest
import tqdm

from lit_jax.config import Config
from lit_jax.runtime import progress
from lit_jax.training.logging import metrics_writer, monitor
from lit_jax.training.loop_settings import LoopSettings
from lit_jax.workdir import Workdir


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(tqdm.std, "time", lambda: now[0])
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now


@pytest.mark.parametrize(("done", "left"), [(0, "04:00"), (40, "02:00")])
def test_the_first_estimate_leaves_out_the_first_batch(done, left, clock, capsys):
    with progress.bar("Embedding", 100, "images", done) as bar:
        for seconds in (630, 30):
            clock[0] += seconds
            bar.update(10)
        estimates = [line.split("| ")[-1].strip() for line in capsys.readouterr().err.split("\r") if line]
    assert [x for x in estimates if "?" not in x] == [f"0.33 images/s, {left} left"]


def test_a_bar_of_one_batch_still_has_a_rate(clock, capsys):
    with progress.bar("Embedding", 100, "images") as bar:
        clock[0] += 4
        bar.update(100)
    assert "25.00 images/s" in capsys.readouterr().err.split("\r")[-1]


def test_the_first_logged_rate_leaves_out_the_first_step(clock, tmp_path, monkeypatch):
    monkeypatch.setattr(metrics_writer, "tensorflow", lambda: None)
    watching = monitor.Monitor(Workdir(tmp_path), 0, LoopSettings.of(Config(batch_size=64, log_every=10), 10))
    metrics = dict.fromkeys(["loss", "chance_loss", "scale", "image_spread", "text_spread"], np.array(1.0)) | {
        "streak": np.array(0)
    }
    for step in range(1, 11):
        clock[0] += 600 if step == 1 else 2
        watching.add(step, metrics, {}, 0.0)
        values = watching.latest()
    watching.close()
    assert values["pairs_per_second"] == 32
