import csv
import json
import statistics

import numpy as np
import pytest
from flax import nnx
from jax.errors import JaxRuntimeError

import lit_jax
from input_pipeline.images import decoding
from lit_jax.evaluation import gains
from lit_jax.models import registry
from lit_jax.modes import sweep, trials
from lit_jax.reports import report
from lit_jax.training import run
from lit_jax.workdir import Workdir
from tests import toys

NO_STEPS = {"locking": "LL", "steps": 0, "data.eval_share": 0.4, "sweep.seeds": [0]}


@pytest.fixture
def decodes(monkeypatch):
    seen, real = set(), decoding._open
    monkeypatch.setattr(decoding, "_open", lambda image, stack: seen.add(image) or real(image, stack))
    monkeypatch.setattr(report, "write", lambda *_: None)  # its thumbnails would count
    return seen


def rows_of(workdir, score):
    rows = csv.DictReader((workdir / "sweep.csv").read_text("utf-8-sig").splitlines())
    return {row["variant"]: row for row in rows if row["score"] == score}


def store_of(trial):
    return json.loads((trial / "config.json").read_text())["data"]["store"]


def test_a_sweep_shares_a_store_resumes_and_tabulates_paired_gains(toy, tmp_path, decodes, capsys):
    variants = [{"name": "random"}, {"name": "fitted", "head_init": "closed_form"}]
    fields = NO_STEPS | {"sweep.variants": variants}
    sweep.sweep(toy.config(**fields), tmp_path, toys.mesh(1))
    first = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/seed_0/results.json")}
    decodes.clear()
    table = sweep.sweep(toy.config(**fields | {"sweep.seeds": [0, 1]}), tmp_path, toys.mesh(1))
    assert not decodes and len(list(tmp_path.glob("store_*"))) == 1
    assert len(first) == 2 and first == {path: path.stat().st_mtime_ns for path in first}

    score = "text_to_image_mrr"
    runs = {name: [Workdir(tmp_path / name / f"seed_{seed}") for seed in (0, 1)] for name in table}
    values = {name: [each.read_results()["scores"][score] for each in runs[name]] for name in table}
    rows = rows_of(tmp_path, score)
    for name, row in rows.items():
        assert table[name][score] == values[name]
        assert float(row["mean"]) == statistics.mean(values[name])
        assert float(row["standard_deviation"]) == statistics.stdev(values[name])

    gain, low, high = (float(rows["fitted"][column]) for column in ("gain", "gain_low", "gain_high"))
    assert gain == pytest.approx(np.mean(values["fitted"]) - np.mean(values["random"])) and gain != 0
    paired = zip(runs["random"], runs["fitted"], strict=True)
    by_seed = [gains.between(gains.read(one.outcomes), gains.read(other.outcomes))[score] for one, other in paired]
    np.testing.assert_allclose([gain, low, high], np.mean(by_seed, axis=0))
    assert rows["random"]["gain"] == "" and "Paired gain over random" in capsys.readouterr().out


def test_a_failed_trial_is_tried_again_and_caveats_reach_the_table(toy, tmp_path, monkeypatch, capsys):
    real = run.fit

    def fails(built, workdir, *rest):
        if "second" in str(workdir):
            raise JaxRuntimeError("RESOURCE_EXHAUSTED: no room")
        return real(built, workdir, *rest)

    def qualified(*arguments):
        outcome = real(*arguments)
        outcome.evaluation.caveats.append("Few images were scored.")
        return outcome

    config = toy.config(**NO_STEPS, sweep__variants=[{"name": "first"}, {"name": "second"}, {"name": "third"}])
    monkeypatch.setattr(run, "fit", fails)
    with pytest.raises(lit_jax.InputError, match=r"1 of 3 trials failed.* second, seed 0: Out of memory"):
        sweep.sweep(config, tmp_path, toys.mesh(1))
    assert list(rows_of(tmp_path, "mean_r1")) == ["first", "third"]

    monkeypatch.setattr(run, "fit", qualified)
    sweep.sweep(config, tmp_path, toys.mesh(1))
    rows = rows_of(tmp_path, "mean_r1")
    assert [name for name, row in rows.items() if "Few images were scored." in row["caveats"]] == ["second"]
    assert "second: Few images were scored." in capsys.readouterr().out


def test_registered_towers_and_their_options_get_stores_of_their_own(toy, tmp_path, monkeypatch):
    class Pixels(nnx.Module):
        def __init__(self, spec, rngs):
            self.spec = spec

        def __call__(self, pixels, compute):
            row = self.spec.options.get("row", 0)
            return pixels[:, row, :, 0].astype(np.float32) / 255

    for family in ("one", "other"):
        monkeypatch.setitem(registry.IMAGE_TOWERS, family, Pixels)
    variants = [
        {"name": "a", "image.family": "one"},
        {"name": "b", "image.family": "one", "image.options.row": 7},
        {"name": "c", "image.family": "other"},
        {"name": "d", "image.family": "one", "head_bias": True},
    ]
    fields = NO_STEPS | {"image.init": None, "image.size": 8, "sweep.variants": variants}
    with pytest.raises(lit_jax.InputError, match="a and b have different image towers"):
        sweep.sweep(toy.config(**fields, data__store=tmp_path / "named"), tmp_path, toys.mesh(1))
    assert not any(tmp_path.iterdir())

    sweep.sweep(toy.config(**fields), tmp_path, toys.mesh(1))
    a, b, c, d = (store_of(tmp_path / name / "seed_0") for name in "abcd")
    assert len({a, b, c}) == 3 and a == d


def test_a_sweep_of_the_first_release_finds_its_store_and_new_trials_are_scored_as_its_own(toy, tmp_path, decodes):
    fields = NO_STEPS | {"head_init": "closed_form", "eval.protocol": "papers", "loss.mask_equal_captions": False}
    sweep.sweep(toy.config(**fields), tmp_path, toys.mesh(1))
    (store,) = tmp_path.glob("store_*")
    store = store.rename(tmp_path / "store_0a1b2c")  # it named a store after some of the config's fields
    started = Workdir(tmp_path / "base/seed_0")
    settings = started.read_settings()
    del settings["eval"]["protocol"], settings["loss"]["mask_equal_captions"]
    started.config.write_text(json.dumps(settings))

    decodes.clear()
    sweep.sweep(toy.config(**NO_STEPS | {"head_init": "closed_form", "sweep.seeds": [0, 1]}), tmp_path, toys.mesh(1))
    added, _ = Workdir(tmp_path / "base/seed_1").read_config()
    assert not decodes and added.data.store == str(store)
    assert (added.eval.protocol, added.loss.mask_equal_captions) == ("papers", False)


def test_a_trial_raises_a_bug_and_does_not_take_it_for_a_failure(toy, tmp_path, monkeypatch):
    trial = trials.Trial("a bug", toy.config(), Workdir(tmp_path))

    def bug(*arguments, **keywords):
        raise JaxRuntimeError("INTERNAL: a bug")

    monkeypatch.setattr(run, "train", bug)
    with pytest.raises(JaxRuntimeError):
        trials.run(trial)
