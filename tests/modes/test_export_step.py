"""--mode=export on the workdirs of auto and teach, and what the card learns from a workdir."""

import shutil

import numpy as np
import pytest

import lit_jax
from lit_jax import config as configs
from lit_jax.modes import evaluate, export, teach
from lit_jax.training import run
from lit_jax.workdir import Kind, Workdir
from tests import toys


def test_autos_checkpoints_are_the_winners_and_the_card_qualifies_its_scores(toy, tmp_path):
    workdir = Workdir(tmp_path / "auto")
    winner, config = Workdir(workdir.candidates / "lit"), toy.config(auto__minutes=1)
    with workdir.claim(Kind.AUTO, config):
        workdir.write_config(config, {})
        results = run.train(toy.config(data__eval_share=0.25, steps=2, checkpoint_every=1), winner.path, toys.mesh(1))
        with pytest.raises(lit_jax.InputError, match=r"search has not finished.*candidates"):
            export.at_step(workdir.path, "latest")
        shutil.copytree(winner.model, workdir.model)
        results |= {"winner": "LiT", "candidates": {"LiT": {"folder": "candidates/lit"}}, "caveats": ["Take care."]}
        results["intervals"]["text_to_image_r1"] = [0.012, 0.987]
        results["gains"] = {"baseline": {"text_to_image_r1": [0.111, 0.022, 0.333]}}
        workdir.write_results(results)

    np.testing.assert_equal(export.at_step(workdir.path, "1")[0].weights, export.at_step(winner.path, "1")[0].weights)
    for step, has_scores in [(None, True), ("latest", True), ("1", False)]:
        export.run(str(workdir), step, "lit_jax", tmp_path / f"step_{step}")
        card = (tmp_path / f"step_{step}/README.md").read_text()
        assert [words in card for words in ("Take care.", "0.987", "+0.333")] == [has_scores] * 3


def test_a_run_without_steps_exports_its_model_as_the_latest_and_the_best(toy, tmp_path):
    run.train(toy.config(init=toy.model, steps=0), tmp_path, toys.mesh(1))
    for step in "latest", "best":
        bundle, number = export.at_step(tmp_path, step)
        np.testing.assert_equal((bundle.weights, number), (toys.model().weights, 0))


def test_teachs_checkpoints_have_the_teachers_image_side_and_eval_keeps_its_results(toy, tmp_path):
    table, workdir = tmp_path / "sentences.tsv", tmp_path / "run"
    table.write_text("en\tde\n" + "".join(f"{text}\tder {text}\n" for _, text in toy.rows))
    fields = {"data.train": table, "text.init": toy.model, "steps": 2, "batch_size": 16, "checkpoint_every": 1}
    results = teach.run(
        configs.build(configs.recipe("new_language"), fields), str(toy.model), workdir, mesh=toys.mesh(1)
    )
    model = lit_jax.load(workdir).bundle
    latest, earlier = (export.at_step(workdir, step)[0] for step in ("latest", "1"))
    np.testing.assert_equal((latest.spec, latest.weights), (model.spec, model.weights))
    np.testing.assert_equal(earlier.image.weights, toys.model().image.weights)
    assert (earlier.weights["text.tokens"] != model.weights["text.tokens"]).any()

    evaluate.run(toy.config(data__eval=toy.table), str(workdir), workdir)
    assert lit_jax.load(workdir).results == results and (workdir / "eval/results.json").exists()
    shutil.rmtree(workdir / "model")
    with pytest.raises(lit_jax.InputError, match="until --mode=teach has finished"):
        export.at_step(workdir, "latest")
