import json

import numpy as np
import pytest
from scipy import stats

import lit_jax
from lit_jax.evaluation import gains, outcomes
from lit_jax.evaluation.outcomes import Queries
from lit_jax.evaluation.results import Evaluation
from lit_jax.model import Model
from lit_jax.models.layers import Compute
from lit_jax.reports import comparison, report
from tests import markup, toys


def scored(values, name="validation_loss", keys=None, groups=None, gallery=range(50)):
    keys = np.arange(len(values)) if keys is None else keys
    queries = Queries(keys.astype(np.uint64), keys if groups is None else groups, np.array(gallery, np.uint64))
    return Evaluation.of(queries, {name: values})


@pytest.fixture
def two(toy):
    models = [Model(toys.model(seed), Compute(), toys.mesh(1)) for seed in (0, 1)]
    return [lit_jax.evaluate(model, pairs=toy.table, classes=toy.folder / "classes") for model in models]


def test_a_gain_is_scipys_paired_t_interval_in_whatever_order_the_queries_come():
    rng = np.random.default_rng(0)
    before = rng.normal(5, size=40)
    after, order = before + rng.normal(0.1, 0.2, 40), rng.permutation(40)
    (gain,) = gains.between(scored(before), scored(after[order], keys=order)).values()
    assert gain == pytest.approx((np.mean(after - before), *stats.ttest_rel(after, before).confidence_interval()))


def test_the_interval_covers_the_true_gain_when_captions_share_an_image():
    rng, group, covered = np.random.default_rng(0), np.arange(100).repeat(5), 0
    truth = stats.norm.cdf(0.3 / 3**0.5) - 0.5
    for _ in range(300):
        ease = rng.normal(size=100)[group]
        hits = [ease + rng.normal(size=100)[group] + rng.normal(size=500) + lead > 0 for lead in (0, 0.3)]
        (gain,) = gains.between(*(scored(each, "text_to_image_r1", groups=group) for each in hits)).values()
        covered += gain.low <= truth <= gain.high
    assert 0.92 < covered / 300 < 0.98


def test_agreement_on_a_few_queries_is_no_proof_and_other_data_gives_no_gain():
    few = scored(np.ones(10), "text_to_image_r1")
    (gain,) = gains.between(few, few).values()
    assert gain.value == 0 and gain.high > 0.2
    values = np.arange(40.0)
    assert gains.between(scored(values), scored(values[1:] + 1, keys=np.arange(1, 40)))["validation_loss"].value == 1
    assert not gains.between(scored(values), scored(values, keys=np.arange(20, 60)))
    assert not gains.between(scored(values), scored(values, gallery=range(100)))


def test_the_gain_of_a_mean_over_sets_is_the_mean_of_their_gains():
    rng = np.random.default_rng(0)
    before, after = (
        Evaluation.average({"small": scored(rng.random(10)), "large": scored(rng.random(90))}, independent=True)
        for _ in range(2)
    )
    wanted = after.scores["validation_loss"] - before.scores["validation_loss"]
    assert gains.between(before, after)["validation_loss"].value == pytest.approx(wanted)


def test_every_mean_has_a_gain_which_survives_the_file(two, tmp_path):
    before, after = two
    found = gains.between(before, after)
    means = [name for name in after.scores if "median" not in name]
    wanted = {name: after.scores[name] - before.scores[name] for name in means}
    assert {name: gain.value for name, gain in found.items()} == pytest.approx(wanted)
    gains.write(tmp_path / "outcomes.npz", before)
    again = gains.read(tmp_path / "outcomes.npz")
    assert gains.between(again, after) == found and again.estimates == before.estimates
    assert outcomes.text_keys(["red cat"]).tolist() == [11916615960912888787]  # workdirs store these


def test_a_missing_file_gives_no_gains_and_a_damaged_one_a_message(tmp_path):
    path, evaluation = tmp_path / "outcomes.npz", scored(np.arange(9.0))
    assert gains.between(gains.read(path), evaluation) == {}
    gains.write(path, evaluation)
    whole = path.read_bytes()
    for content in (b"", b"mine", whole[:200], whole[:-30]):
        path.write_bytes(content)
        with pytest.raises(lit_jax.InputError, match="is damaged"):
            gains.read(path)


def shown(gain):
    value, low, high = (f"{100 * number:+z.1f}" for number in gain)
    return [value, f"{low} to {high}"]


def test_the_report_shows_gains_and_caveats(two, tmp_path):
    before, after = two
    found = gains.between(before, after)
    results = after.record() | {"scores_before": before.scores, "gains": {"before": gains.record(found)}}
    report.write(tmp_path, json.loads(json.dumps(results | {"caveats": [markup.HOSTILE]})), after)
    page = markup.Page(tmp_path / "report.html")
    assert ["before", "score", "95% interval", "gain over before"] in page.rows
    (row,) = [row for row in page.rows if row[:1] == ["text to image R@5, %"]]
    assert row[-2:] == shown(found["text_to_image_r5"])
    assert markup.HOSTILE in page.texts and page.is_inert()


def test_a_comparison_shows_each_gain_over_the_first_run_and_names_the_runs_without(two, tmp_path):
    first, second = two
    released = first.record()
    released = {"scores": released["scores"], "tasks": {"retrieval": {"kind": "retrieval"}}}
    runs = [
        comparison.Run("a", first.record(), {}, [], first),
        comparison.Run("b", second.record() | {"caveats": ["It is <optimistic>."]}, {}, [], second),
        comparison.Run("old", released, {}, []),
    ]
    comparison.write(tmp_path / "all.html", runs)
    page = markup.Page(tmp_path / "all.html")
    assert ["2. b", *shown(gains.between(first, second)["text_to_image_r1"])] in [row[:3] for row in page.rows]
    assert "Gain over 1. a" in page.texts and "no paired gain for 3. old." in page.text
    assert "2. b: It is <optimistic>." in page.texts and "3. old: by the papers' protocol" in page.texts
