"""LoRA, blends, early stopping and baselines."""

import numpy as np
import pytest

import lit_jax
from input_pipeline.errors import InputError
from lit_jax import config as configs
from lit_jax.modes import export
from lit_jax.training import lora, run
from tests import toys
from tests.training.steps import Setup, assert_close


def fine_tune(toy, workdir, callbacks=(), **changes):
    config = toy.config(**{"init": toy.model, "data.eval": toy.table} | changes)
    return run.train(config, workdir, toys.mesh(1), callbacks=callbacks)


def test_loras_gradients_follow_by_the_chain_rule_from_those_of_the_whole_matrices(toy):
    wanted = Setup(toy.config(locking="UU", batch_size=32)).dense_gradients()
    ranks = {"image.lora_rank": 2, "text.lora_rank": 3}
    setup = Setup(toy.config(locking="UU", batch_size=32, fsdp=4, microbatch_size=2, **ranks), 8)
    got = setup.gradients()
    layers = [name.removesuffix(lora.UP) for name in got if name.endswith(lora.UP)]
    assert len(layers) == 6 * 3 + 1 and not any(name.startswith("text.") and "lora" not in name for name in got)
    chained = {x + lora.UP: setup.trained[x + lora.DOWN].T @ wanted[f"{x}.kernel"] for x in layers}
    assert_close({name: got[name] for name in chained}, chained)


def test_a_lora_model_is_saved_merged_and_differs_by_matrices_of_low_rank(toy, tmp_path):
    fine_tune(toy, tmp_path, text__lora_rank=2, checkpoint_every=3)
    start, end = (lit_jax.load(folder).bundle.weights for folder in (toy.model, tmp_path))
    changes = {name: end[name] - start[name] for name in start if name.startswith("text.")}
    ranks = {name: np.linalg.matrix_rank(x, 1e-6) for name, x in changes.items() if x.any()}
    assert end.keys() == start.keys() and len(ranks) == 6 and set(ranks.values()) == {2}
    assert_close(export.at_step(tmp_path, "latest")[0].weights, end)


def test_the_blend_that_scores_best_on_held_out_pairs_is_kept(toy, tmp_path):
    fields = {"optimizer.learning_rate": 0.3, "best_score": "validation_loss"}
    fine_tune(toy, tmp_path, **fields)
    start, end = lit_jax.load(toy.model), lit_jax.load(tmp_path).weights
    blends = {
        s: start.with_weights({n: (1 - s) * x + s * end[n] for n, x in start.weights.items()}) for s in (0, 0.1, 0.5, 1)
    }
    losses = {s: lit_jax.evaluate(model, pairs=toy.table).scores["validation_loss"] for s, model in blends.items()}
    results = fine_tune(toy, tmp_path, blend=tuple(blends), **fields)  # the finished run needs no new step
    assert results["blend"] == min(losses, key=losses.get)
    assert results["scores"]["validation_loss"] == pytest.approx(min(losses.values()), abs=0.01)
    assert_close(lit_jax.load(tmp_path).bundle.weights, blends[results["blend"]].bundle.weights)


def test_a_run_stops_for_good_when_its_patience_ends(toy, tmp_path):
    fields = {"steps": 40, "patience": 2, "eval_every": 3, "optimizer.learning_rate": 0}
    results = fine_tune(toy, tmp_path, **fields)
    assert (results["step"], results["model_step"], results["stopped_early"]) == (6, 0, False)
    (tmp_path / "results.json").unlink()  # as after a kill
    assert fine_tune(toy, tmp_path, **fields)["step"] == 6


def test_a_baseline_is_scored_on_the_same_pairs_and_shown(toy, tmp_path, capsys, caplog):
    fine_tune(toy, tmp_path / "better", steps=40, optimizer__learning_rate=1e-2)
    results = fine_tune(toy, tmp_path / "run", steps=1, baseline=tmp_path / "better", eval__include_trained=True)
    wanted = lit_jax.evaluate(lit_jax.load(tmp_path / "better"), pairs=toy.table, include_trained=True).scores
    assert results["baseline"]["scores"] == pytest.approx(wanted)
    assert "baseline  before   after" in capsys.readouterr().out and "is better as it is" in caplog.text
    assert "The baseline is" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image.lora_rank": 4}, "a U in locking"),
        ({"patience": 2}, "needs held-out data"),
        ({"blend": "0.5,1"}, "needs held-out data"),
        ({"baseline": "/nowhere", "data.eval_share": 0.3}, "does not exist"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(toy, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        run.train(configs.build(toy.config(), changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()
