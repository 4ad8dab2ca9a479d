"""A run from Python: its callbacks, and the process that it leaves."""

import asyncio
import logging
import os
import signal
import sys
from concurrent import futures

import jax
import numpy as np
import pytest

import lit_jax
from lit_jax.modes import export
from lit_jax.training import run
from lit_jax.workdir import Workdir
from tests import toys


def global_state():
    loggers = [logging.root, *map(logging.getLogger, ("absl", "asyncio", "lit_jax", "input_pipeline"))]
    return (
        {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
        [(x.level, x.disabled, x.propagate, [*x.handlers], [*x.filters]) for x in loggers],
        [signal.getsignal(number) for number in signal.valid_signals()],
        dict(jax.config.values),
        sys.unraisablehook,
    )


def test_callbacks_watch_and_stop_a_run_which_then_goes_on_as_if_unbroken(toy, tmp_path, monkeypatch):
    config, whole, broken = toy.config(data__eval=toy.table, log_every=2, eval_every=3), tmp_path / "a", tmp_path / "b"
    seen, stopped = {}, []

    def train(workdir, *callbacks):
        return run.train(config, workdir, toys.mesh(1), callbacks=callbacks)

    async def in_a_notebook():  # whose cells run inside an event loop
        return train(broken, lambda step, _: np.int32(step) == 2, lambda *call: stopped.append(call))

    with futures.ThreadPoolExecutor(1) as thread:
        unbroken = thread.submit(train, whole, seen.__setitem__, lambda *_: "true, but not True").result()
    assert [{"step": step, **metrics} for step, metrics in seen.items()] == Workdir(whole).read_metrics()
    assert list(seen) == [0, 2, 3, 4, 6] and [step for step in seen if "text_to_image_r1" in seen[step]] == [0, 3, 6]

    monkeypatch.setattr(logging.root, "handlers", [])
    before, results = global_state(), asyncio.run(in_a_notebook())
    assert global_state() == before
    assert (results["step"], results["model_step"], results["stopped_early"]) == (2, 2, True)
    assert [step for step, _ in stopped] == [0, 2, 2] and results["scores"].items() <= stopped[-1][1].items()
    assert results["loss"] == seen[2]["loss"]
    np.testing.assert_equal(lit_jax.load(broken).bundle.weights, export.at_step(broken, "2")[0].weights)

    assert train(broken) == unbroken and not unbroken["stopped_early"]
    np.testing.assert_equal(lit_jax.load(broken).bundle.weights, lit_jax.load(whole).bundle.weights)


def test_a_stop_at_step_0_hands_back_the_starting_model(toy, tmp_path):
    config = toy.config(init=toy.model, data__eval=toy.table)
    results = run.train(config, tmp_path, toys.mesh(1), callbacks=[lambda *_: True])
    assert (results["step"], results["stopped_early"], results["worse_than_start"]) == (0, True, False)
    np.testing.assert_equal(lit_jax.load(tmp_path).bundle.weights, toys.model().weights)


@pytest.mark.parametrize("callbacks", [print, [None], "print"])
def test_callbacks_must_be_a_list_of_functions(toy, tmp_path, callbacks):
    with pytest.raises(lit_jax.InputError, match="a list of functions"):
        run.train(toy.config(), tmp_path, callbacks=callbacks)
