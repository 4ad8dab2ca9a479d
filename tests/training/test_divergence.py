"""Runs that break their weights, or end worse than they began."""

import functools
import re

import numpy as np
import pytest

import lit_jax
from lit_jax.modes import export
from lit_jax.training import build, resuming, run
from lit_jax.training.divergence import Diverged
from lit_jax.training.step import Trainer
from lit_jax.workdir import Workdir
from tests import toys


def train(config, folder, **keywords):
    return run.train(config, folder, toys.mesh(1), **keywords)


def around_steps(monkeypatch, wrapper):
    real = functools.cache(Trainer.step.func)
    monkeypatch.setattr(Trainer, "step", property(lambda trainer: functools.partial(wrapper, real(trainer))))


def after_update(monkeypatch, number, change):
    """Changes the weights that the given step leaves, as a bad update would."""

    def changed(step, *arguments):
        state, metrics = step(*arguments)
        return state._replace(weights=change(state.weights)) if state.step == number else state, metrics

    around_steps(monkeypatch, changed)


@pytest.mark.parametrize(("steps", "rate", "held_out"), [(8, 1e30, True), (14, 1000, False)])
def test_too_high_a_rate_fails_keeps_what_works_and_the_advice_works(toy, tmp_path, steps, rate, held_out):
    fields = {"steps": steps, "optimizer.learning_rate": rate, "checkpoint_every": 1}
    fields |= {"data.eval": toy.table, "eval_every": 1} if held_out else {}
    with pytest.raises(Diverged, match="repeat the command with --accept_changes") as error:
        train(toy.config(**fields), tmp_path)
    assert not (tmp_path / "model").exists() and not (tmp_path / "results.json").exists()
    saved = resuming.last_saved(Workdir(tmp_path))
    assert (f"checkpoint of step {saved} " if saved else "To start again") in str(error.value)
    advised = dict(re.findall(r"--config\.(optimizer\.\w+)=([\d.e-]*\d)", str(error.value)))
    assert train(toy.config(**fields | advised), tmp_path, accept_changes=True)["skipped_steps"] == 0
    np.testing.assert_allclose(np.linalg.norm(lit_jax.load(tmp_path).encode_texts("a red cat")), 1, rtol=1e-5)


def test_the_last_update_is_tested_too(toy, tmp_path, monkeypatch):
    def overflowing(step, state, frozen, batch):
        if state.step >= 6:  # as weights do that are finite, but overflow
            batch = batch._replace(student=batch.student._replace(image=batch.student.image * np.nan))
        return step(state, frozen, batch)

    around_steps(monkeypatch, overflowing)
    with pytest.raises(Diverged, match=r"step 6: after the last update.* checkpoint of step 4 "):
        train(toy.config(checkpoint_every=2), tmp_path)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["2", "4"]
    assert not (tmp_path / "model").exists()


def test_a_scale_that_runs_away_fails_although_the_loss_is_finite(toy, tmp_path, monkeypatch):
    after_update(monkeypatch, 3, lambda weights: weights | {"log_scale": weights["log_scale"] - 1000})
    with pytest.raises(Diverged, match=r"step 4: the logit scale has run away.* checkpoint of step 2 "):
        train(toy.config(checkpoint_every=2), tmp_path)
    assert np.isfinite(Workdir(tmp_path).read_metrics()[-1]["loss"])


def test_skipped_first_and_last_steps_are_no_failure_and_a_risen_loss_is_told(toy, tmp_path, monkeypatch, caplog):
    def spoiled(plan, steps, *feeds, real=build.batches):
        for step, batch in zip(steps, real(plan, steps, *feeds), strict=True):
            batch.student.image[...] *= np.nan if step in (0, 5) else 1
            yield batch

    monkeypatch.setattr(build, "batches", spoiled)
    after_update(monkeypatch, 5, lambda weights: weights | {"log_scale": weights["log_scale"] + 3})
    results = train(toy.config(), tmp_path)
    assert (results["skipped_steps"], resuming.last_saved(Workdir(tmp_path)), results["worse_than_start"]) == (
        2,
        6,
        True,
    )
    assert "ended worse than it began: the loss on the last batch" in caplog.text


def test_the_start_can_be_the_best_model_even_across_a_resume(toy, tmp_path, monkeypatch, caplog):
    after_update(monkeypatch, 1, lambda weights: weights | {"log_scale": weights["log_scale"] + 3})
    config = toy.config(init=toy.model, data__eval=toy.table, best_score="validation_loss", final_model="best")
    assert train(config, tmp_path, callbacks=[lambda step, _: step == 3])["model_step"] == 0
    (tmp_path / "metrics.jsonl").write_bytes(b"\xff\0\n")
    results = train(config, tmp_path)
    assert (results["step"], results["model_step"], results["worse_than_start"]) == (6, 0, True)
    assert results["scores"] == results["scores_before"]
    (warning,) = results["warnings"]
    assert "validation loss went from" in warning and warning in caplog.text
    np.testing.assert_equal(lit_jax.load(tmp_path).bundle.weights, toys.model().weights)
    (tmp_path / "results.json").unlink()
    np.testing.assert_equal(export.at_step(tmp_path, "best")[0].weights, toys.model().weights)
