import json
import shutil
from unittest import mock

import numpy as np
import pytest
import scipy.stats
from PIL import Image

import lit_jax
from input_pipeline.embeddings import store
from input_pipeline.errors import InputError
from input_pipeline.sources import Options, read_pairs
from lit_jax import config as configs
from lit_jax import formats
from lit_jax.main import main
from lit_jax.modes import auto, evaluate, export
from lit_jax.modes.auto import choice, ladder, sizing
from lit_jax.workdir import Workdir
from tests import toys


def ranks(values, captions=1):
    rows = np.arange(len(values) * captions)
    return choice.Ranks(rows, rows // captions, np.repeat(values, captions))


def test_a_gain_counts_when_a_paired_test_finds_it_and_more_captions_of_a_group_add_nothing():
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(40):
        old = rng.random(300)
        new = old + rng.normal(0.02, 0.2, 300)
        p = scipy.stats.ttest_rel(new, old, alternative="greater").pvalue
        if abs(p - 0.025) > 0.002:
            verdicts.append(ranks(new, 5).beats(ranks(old, 5)))
            assert verdicts[-1] == (p < 0.025)
    assert 5 < sum(verdicts) < 35


def test_a_dearer_candidate_must_win_beyond_chance():
    rng = np.random.default_rng(0)
    base, noise = rng.random(200), rng.normal(0, 0.3, 200)
    lucky = ranks(base + noise - noise.mean() + 0.02)
    assert choice.winner({"cheap": ranks(base), "lucky": lucky}) == "cheap"
    assert (
        choice.winner({"cheap": ranks(base), "lucky": lucky, "good": ranks(base + 0.1), "same": ranks(base + 0.1)})
        == "good"
    )


@pytest.mark.parametrize("devices", [1, 8])
def test_batches_and_length_follow_the_data(devices):
    sizes = [40, 300, 30_000, 10**6, 10**8]
    batches, steps = np.array([sizing.batch_and_steps(pairs, devices) for pairs in sizes]).T
    epochs = batches * steps / sizes
    assert (np.diff(batches) > 0).all() and (batches % devices == 0).all() and (batches <= np.array(sizes) / 3).all()
    assert (np.diff(epochs) < 1e-3).all() and epochs[-1] == pytest.approx(2, abs=0.01)


@pytest.mark.heavy
def test_the_text_tower_suits_the_captions_language(real_data):
    tables = {name: str(real_data / f"flickr8k/val{name}.tsv") for name in ("", ".de", ".zh")}
    sources = tables | {name: f"demo:emoji{name}/val" for name in ("-en", "-es", "-fr", "-ko", "-id")}
    english = ladder.tokenizer_of(configs.recipe("lit_small").text.init)
    shares = {name: sizing.Sample.of(read_pairs(x, Options())).whole_words(english) for name, x in sources.items()}
    assert [name for name, share in shares.items() if share > ladder.ENGLISH] == ["", "-en"], shares


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Images of two colours, which the captions name, so that heads learn what the toy model does not know."""
    rng, shades, rows = np.random.default_rng(0), np.random.default_rng(1).integers(0, 256, (8, 3)), []
    for top, bottom in rng.integers(8, size=(160, 2)):
        pixels = np.repeat(shades[[top, bottom]], 128, axis=0).reshape(16, 16, 3) + rng.integers(8, size=(16, 16, 3))
        rows.append(
            (Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), f"{toys.THINGS[top]} {toys.THINGS[bottom]}")
        )
    return rows


def search(toy, pairs, workdir, tested=None, callbacks=(), **changes):
    towers = {"auto.published": toy.model, "image.init": toy.model, "text.init": toy.model, "text.max_tokens": 12}
    return lit_jax.train(pairs, "auto", tested, workdir, towers | changes, callbacks)


@pytest.mark.heavy
def test_auto_climbs_resumes_and_keeps_the_winner(toy, pairs, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sizing, "batch_and_steps", lambda pairs, devices: (32, 20))
    monkeypatch.setattr(ladder, "WITHIN_REACH", 0)  # or LoRA would be left out
    seen = []

    def stop_once(step, metrics):
        seen.append(step)
        if len(seen) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(toy, pairs[:120], tmp_path, pairs[120:], [stop_once])
    first = json.loads((tmp_path / "auto.json").read_text())["candidates"]["published model"]
    model = search(toy, pairs[:120], tmp_path, pairs[120:])
    results, rows = model.results, model.results["candidates"]
    assert rows["published model"]["seconds"] == first["seconds"]
    assert [name for name, row in rows.items() if "scores" not in row] == ["published images, new text"]
    assert results["winner"] != "published model" and not results["optimistic"]
    winner = lit_jax.load(tmp_path / rows[results["winner"]]["folder"])
    assert formats.bundle.digest(winner.bundle.weights) == formats.bundle.digest(model.bundle.weights)
    assert results["tasks"]["retrieval"]["captions"] == 40
    for page in (capsys.readouterr().out, (tmp_path / "report.html").read_text()):
        assert "the winner" in page and "Not tried: published images" in page and "optimistic" not in page

    monkeypatch.setattr(auto.Search, "climb", None)
    assert search(toy, pairs[:120], tmp_path, pairs[120:]).results == results
    with pytest.raises(InputError, match=r"data\.train has changed"):
        search(toy, pairs[:100], tmp_path, pairs[120:])


def test_without_time_the_published_model_stays_and_more_time_goes_on(toy, tmp_path, monkeypatch):
    results = search(toy, toy.table, tmp_path, **{"auto.minutes": 0.01}).results
    assert results["winner"] == "published model" and not results["optimistic"]
    assert "it would take" in results["candidates"]["LiT"]["skipped"]
    np.testing.assert_array_equal(*(lit_jax.load(x).encode_texts("a cat") for x in (tmp_path, toy.model)))

    monkeypatch.setattr(sizing, "batch_and_steps", lambda pairs, devices: (16, 2))
    monkeypatch.setattr(ladder.Ladder, "rungs", lambda self: {"published model": self.published, "LiT": self.lit})
    results = search(toy, toy.table, tmp_path).results
    assert "scores" in results["candidates"]["LiT"] and results["optimistic"]


def test_too_few_pairs_and_a_missing_published_model_are_explained(toy, pairs, tmp_path):
    with pytest.raises(InputError, match="needs 10 images"):
        search(toy, pairs[:9], tmp_path)
    with pytest.raises(InputError, match=r"auto\.published=None"):
        search(toy, pairs[:20], tmp_path, **{"auto.published": "/nowhere"})


def test_a_search_that_failed_before_any_model_leaves_the_workdir_free(toy, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="no room"):
        patch.setattr(auto.run, "train", mock.Mock(side_effect=InputError("no room")))
        search(toy, toy.table, tmp_path, **{"data.eval_share": 0.5})
    monkeypatch.setattr(ladder.Ladder, "rungs", lambda self: {"published model": self.published})
    assert search(toy, toy.table, tmp_path).results["tasks"]["retrieval"]["pictures"] < 16
    with pytest.raises(InputError, match=r"name in text\.init has changed"):
        search(toy, toy.table, tmp_path, **{"text.init": toy.teacher})


def test_a_callback_ends_the_search_and_other_modes_take_the_winners_run(toy, tmp_path):
    results = search(toy, toy.table, tmp_path / "run", callbacks=[lambda step, metrics: True]).results
    assert results["stopped_early"] and "a callback" in results["candidates"]["LoRA"]["skipped"]
    assert export._facts(Workdir(tmp_path / "run"))["config"]["init"] == str(toy.model)
    share = json.loads((tmp_path / "run/auto.json").read_text())["eval_share"]
    scored = evaluate.run(configs.build({"data.eval_share": share}), str(tmp_path / "run"), tmp_path / "eval")
    assert scored["scores"]["text_to_image_r5"] == results["scores"]["text_to_image_r5"]


def test_a_candidate_without_memory_is_left_out(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(ladder.Ladder, "rungs", lambda self: {"published model": self.published, "LiT": self.lit})
    monkeypatch.setattr(auto.loop.Loop, "fit", mock.Mock(side_effect=auto.JaxRuntimeError("RESOURCE_EXHAUSTED")))
    results = search(toy, toy.table, tmp_path).results
    assert results["winner"] == "published model" and "EXHAUSTED" in results["candidates"]["LiT"]["skipped"]


def test_ranks_are_compared_on_the_captions_that_both_have():
    old = np.random.default_rng(0).random(50)
    assert choice.Ranks(*(column[3:] for column in ranks(old + 0.01))).beats(ranks(old))


@pytest.mark.parametrize(("flag", "message"), [("--mode=embed", "needs one"), ("--config.data.store=off", "be off")])
def test_what_auto_cannot_do_is_refused(toy, tmp_path, capsys, flag, message):
    assert main(["--config=auto", f"--workdir={tmp_path}", f"--config.data.train={toy.table}", flag]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.heavy
def test_a_stopped_candidate_goes_on_and_lit_keeps_to_pooled_features_without_room(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "batch_and_steps", lambda pairs, devices: (16, 4))
    monkeypatch.setattr(ladder.Ladder, "rungs", lambda self: {"locked towers": self.locked_towers, "LiT": self.lit})
    monkeypatch.setattr(store, "free_space", mock.Mock(side_effect=[1]))  # a second look would raise
    changes = {"image.feature_blocks": (1,), "text.feature_blocks": (0,), "log_every": 1}

    def lits_steps(callback):
        rows = search(toy, toy.table, tmp_path, callbacks=[callback], **changes).results["candidates"]
        return json.loads((tmp_path / rows["LiT"]["folder"] / "results.json").read_text())["step"]

    assert lits_steps(lambda step, metrics: step == 2) == 2
    assert lits_steps(lambda step, metrics: "only True stops it") == 4
    shutil.rmtree(tmp_path / "candidates")
    export.run(str(tmp_path), None, "lit_jax", tmp_path / "exported")
    assert lit_jax.load(tmp_path / "exported").bundle.spec.text_head.kind == "linear"
