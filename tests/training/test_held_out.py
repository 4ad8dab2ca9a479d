"""A held-out score is of unseen images: from the split, through the model's memory, to the results."""

import json
import shutil

import numpy as np
import pytest

import lit_jax
from input_pipeline import seen
from input_pipeline.errors import InputError
from input_pipeline.sources import Options, mixture
from lit_jax import config as configs
from lit_jax.modes import evaluate, export, sweep
from lit_jax.training import build, held_out, run, seen_images
from lit_jax.training.data import open_data
from lit_jax.workdir import Workdir
from tests import markup, toys

# Heads in closed form learn from every training pair, and need no step to be compiled.
FITTED = {"locking": "LL", "head_init": "closed_form", "image__head": "linear", "text__head": "linear", "steps": 0}


def table(folder, numbers, seed=int, name="pairs.csv"):
    """Image n is n.png, and shows `toys.picture(seed(n))`. Two images are an item."""
    for number in numbers:
        toys.picture(seed(number)).save(folder / f"{number}.png")
    rows = (f"{n}.png,{toys.COLOURS[n % 4]} {toys.THINGS[n // 4 % 8]},item {n // 2}\n" for n in numbers)
    (folder / name).write_text("filepath,caption,item\n" + "".join(rows))
    return folder / name


def retaken(folder):
    """A table of 90 images. Image n + 30 is a copy of n, and n + 60 is the same shot in other bytes."""
    pairs = table(folder, range(90), seed=lambda number: number % 30)
    for number in range(60, 90):
        image = toys.picture(number % 30)
        image.putpixel((0, 0), tuple(value ^ 1 for value in image.getpixel((0, 0))))
        image.save(folder / f"{number}.png")
    return pairs


def train(toy, workdir, accept_changes=False, **fields):
    return run.train(toy.config(**FITTED | fields), workdir, toys.mesh(1), accept_changes=accept_changes, show=False)


def listed(workdir):
    lines = (workdir / "held_out.jsonl").read_text().splitlines()
    return {int(json.loads(line)["filepath"].rpartition("/")[2].removesuffix(".png")) for line in lines}


def numbers(pairs):
    return {int(pairs.pictures.name(image).removesuffix(".png")) for image in pairs.picture}


def scored(results):
    return results["tasks"]["retrieval"]["pictures"]


def assert_told_everywhere(workdir, words):
    [caveat] = [each for each in Workdir(workdir).read_results()["caveats"] if words in each]
    assert caveat in markup.Page(workdir / "report.html").texts
    assert words in (workdir / "model/README.md").read_text()


@pytest.fixture(scope="module")
def trained(toy, tmp_path_factory):
    """A run on the images 0 to 39, whose own training table is its data.eval."""
    folder = tmp_path_factory.mktemp("trained")
    train(toy, folder / "run", data__train=table(folder, range(40)), data__eval=folder / "pairs.csv")
    return folder / "run"


@pytest.fixture
def shots(tmp_path):
    """Embeddings of 60 products in three shots each, of which row n shows product n % 60."""
    rng = np.random.default_rng(0)
    rows = 5 + np.tile(rng.normal(size=(60, 32)), (3, 1)) + 0.05 * rng.normal(size=(180, 32))
    np.save(tmp_path / "shots.npy", rows.astype(np.float32))
    lines = (f"/{n}.png,{toys.THINGS[n % 60 % 8]}\n" for n in range(180))
    (tmp_path / "shots.csv").write_text("filepath,caption\n" + "".join(lines))
    return tmp_path / "shots.npy"


def test_copies_and_near_copies_in_the_store_stay_on_one_side_also_on_resuming(toy, tmp_path):
    fields = {"data__train": retaken(tmp_path), "data__eval_share": 0.3, "data__near_copy_cosine": 0.999}
    by_content = numbers(open_data(toy.config(**fields)).draw.split.held_out)
    assert all((n in by_content) == (n + 30 in by_content) for n in range(30))
    assert any((n in by_content) != (n + 60 in by_content) for n in range(30))

    results = train(toy, tmp_path / "run", **fields)
    held = listed(tmp_path / "run")
    assert held == {(number + 30) % 90 for number in held} and scored(results) >= 10 and not results["caveats"]
    assert numbers(open_data(toy.config(**fields), Workdir(tmp_path / "run")).train) == set(range(90)) - held
    assert train(toy, tmp_path / "run", **fields) == results


def test_near_copies_among_given_embeddings_stay_on_one_side_in_every_trial_of_a_sweep(toy, tmp_path, shots):
    variants = ({"name": "fitted"}, {"name": "untrained", "head_init": "random"})
    config = toy.config(**FITTED, data__train=shots, data__eval_share=0.2, sweep__variants=variants, sweep__seeds=(0,))
    sweep.sweep(config, tmp_path / "sweep", toys.mesh(1))
    held = listed(tmp_path / "sweep/fitted/seed_0")
    assert 15 < len(held) < 60 and held == {(number + 60) % 180 for number in held}
    assert listed(tmp_path / "sweep/untrained/seed_0") == held


def test_a_trial_without_embeddings_takes_the_split_of_one_that_has_them(toy, tmp_path):
    variants = ({"name": "live", "data.store": "off"}, {"name": "stored"})
    fields = {"data__train": retaken(tmp_path), "data__eval_share": 0.3, "data__near_copy_cosine": 0.999}
    sweep.sweep(
        toy.config(**FITTED, **fields, sweep__variants=variants, sweep__seeds=(0,)), tmp_path / "s", toys.mesh(1)
    )
    held = listed(tmp_path / "s/live/seed_0")
    assert held == listed(tmp_path / "s/stored/seed_0") == {(number + 30) % 90 for number in held}


def test_a_run_that_trains_its_last_blocks_finds_near_copies_by_its_starting_tower(toy, tmp_path):
    fields = {"data__train": retaken(tmp_path), "data__eval_share": 0.3, "data__near_copy_cosine": 0.999}
    config = toy.config(locking="UL", image__trained_blocks=1, **fields)
    held = numbers(run.settle_split(build.Run(config, toys.mesh(1), Workdir(tmp_path / "run"))).split.held_out)
    assert held == {(number + 30) % 90 for number in held}


def test_scores_of_the_training_data_say_so_in_the_results_the_report_and_the_card(trained):
    assert scored(Workdir(trained).read_results()) == 40
    assert_told_everywhere(trained, "trained on 40 of the 40 images")


def test_copies_of_training_images_are_left_out_of_a_runs_score(toy, tmp_path):
    tested = table(tmp_path, range(100, 120), seed=lambda number: number - 65, name="val.csv")
    assert scored(train(toy, tmp_path / "run", data__train=table(tmp_path, range(40)), data__eval=tested)) == 15
    assert_told_everywhere(tmp_path / "run", "trained on 5 of the 20 images")


@pytest.mark.parametrize("field", ["init", "image__init", "text__init"])
def test_a_later_run_holds_out_nothing_that_its_start_was_trained_on(toy, trained, tmp_path, field):
    fields = {field: trained / "model", "data__eval_share": 0.4, "data__near_copy_cosine": None}
    with pytest.raises(InputError, match=r"none is left to hold out.*include_trained"):
        train(toy, tmp_path / "run", data__train=table(tmp_path, range(40)), **fields)
    train(toy, tmp_path / "run", data__train=table(tmp_path, range(20, 70)), **fields)
    assert min(listed(tmp_path / "run")) >= 40
    assert_told_everywhere(tmp_path / "run", "would have been held out")
    learned = 0 if field == "init" else 30 - len(listed(tmp_path / "run"))  # init keeps its heads, and takes no step
    assert len(seen_images.of_model(str(tmp_path / "run"))) == 40 + learned


def test_a_student_remembers_what_its_teacher_saw(toy, trained):
    config = configs.build(toy.config(loss__name="distill"), {"loss.teacher": str(trained / "model")})
    assert len(seen_images.before(config)) == 40


def test_an_evaluation_leaves_out_what_the_model_saw_or_refuses(toy, trained, tmp_path):
    model = lit_jax.load(trained / "model")
    found = lit_jax.evaluate(model, pairs=table(tmp_path, range(30, 50)))
    assert found.scores == lit_jax.evaluate(model, pairs=table(tmp_path, range(40, 50))).scores
    assert found.caveats == ["The model was trained on 10 of the 20 images of data.eval, so only 10 are scored."]

    fields = {"data__train": None, "data__eval": table(tmp_path, range(20))}
    with pytest.raises(InputError, match=r"nothing is left to score.*include_trained"):
        evaluate.run(toy.config(**fields), str(trained), tmp_path / "eval")
    results = evaluate.run(toy.config(**fields, eval__include_trained=True), str(trained), tmp_path / "eval")
    assert scored(results) == 20 and "trained on 20 of the 20" in results["caveats"][0]


def test_overlap_that_only_a_sample_shows_is_refused(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(seen, "MOST", 20)
    model = lit_jax.load(trained / "model")
    with pytest.raises(InputError, match=r"about \d+ of the 40 images.*only a sample"):
        lit_jax.evaluate(model, pairs=table(tmp_path, range(20, 60)))
    assert not lit_jax.evaluate(model, pairs=table(tmp_path, range(40, 60))).caveats


def test_images_that_the_baseline_saw_are_left_out_of_both_scores_or_refused(toy, trained, tmp_path):
    fields = {"data__train": table(tmp_path, range(100, 120)), "baseline": trained}
    with pytest.raises(InputError, match=r"baseline was trained on 10 of the 10.*nothing is left"):
        train(toy, tmp_path / "run", data__eval=table(tmp_path, range(30, 40), name="val.csv"), **fields)
    results = train(toy, tmp_path / "run", data__eval=table(tmp_path, range(30, 50), name="val.csv"), **fields)
    unseen = lit_jax.evaluate(lit_jax.load(trained), pairs=table(tmp_path, range(40, 50), name="new.csv"))
    assert scored(results) == 10 and results["baseline"]["scores"] == pytest.approx(unseen.scores)
    assert_told_everywhere(tmp_path / "run", "The baseline was trained on 10 of the 20")
    assert len(seen_images.of_model(str(tmp_path / "run"))) == 20


def test_near_copies_of_training_images_in_the_users_own_test_set_are_counted(toy, tmp_path, shots):
    rows = np.load(shots)
    for name, chosen in {"fit": range(50), "scored": [*range(105, 120), 0]}.items():  # five other shots, and a copy
        np.save(tmp_path / f"{name}.npy", rows[list(chosen)])
        lines = (f"/{n}.png,{toys.THINGS[n % 8]}\n" for n in chosen)
        (tmp_path / f"{name}.csv").write_text("filepath,caption\n" + "".join(lines))
    results = train(toy, tmp_path / "run", data__train=tmp_path / "fit.npy", data__eval=tmp_path / "scored.npy")
    assert scored(results) == 15
    assert_told_everywhere(tmp_path / "run", "At least 5 of the scored images")


def test_a_blend_and_each_checkpoint_remember_and_a_chosen_blend_is_called_optimistic(toy, trained, tmp_path):
    fields = {
        "data__train": table(tmp_path, range(100, 120)),
        "data__eval": table(tmp_path, range(50, 60), name="v.csv"),
    }
    train(toy, tmp_path / "run", init=trained, head_init="random", steps=2, blend=(0.3, 0.6), **fields)
    assert_told_everywhere(tmp_path / "run", "a little optimistic")
    (tmp_path / "run/results.json").rename(tmp_path / "results.json")  # as if it were still running
    for step, count in [(None, 60), ("latest", 60), ("0", 40)]:
        export.run(str(tmp_path / "run"), step, "lit_jax", tmp_path / f"step_{step}")
        assert len(seen_images.of_model(str(tmp_path / f"step_{step}"))) == count
    lit_jax.load(tmp_path / "run").save(tmp_path / "saved")
    assert len(seen_images.of_model(str(tmp_path / "saved"))) == 60


def test_eval_mode_takes_the_runs_own_fraction_and_groups(toy, tmp_path, caplog):
    fields = {"data__train": table(tmp_path, range(60)), "data__eval_share": 0.25, "data__group_column": "item"}
    wanted = train(toy, tmp_path / "run", data__store_dtype="float32", **fields)["scores"]
    config = toy.config(data__train=None, data__eval_share=0.5, data__store_dtype="float32")
    again = evaluate.run(config, str(tmp_path / "run/model"), tmp_path / "eval")["scores"]
    assert again == pytest.approx(wanted, rel=1e-4)
    assert "data.eval_share=0.5 has no effect" in caplog.text
    assert scored(evaluate.run(config, str(toy.model), tmp_path / "run")) == len(listed(tmp_path / "run"))

    again = mixture.read_evaluation(str(tmp_path / "run/held_out.jsonl"), Options(group_column="item"))
    assert len(again) == len(listed(tmp_path / "run")) == 2 * len(set(again.group))


def test_replaced_images_are_noticed_and_stay_remembered(toy, tmp_path):
    fields = {"data__train": table(tmp_path, range(20)), "data__eval": table(tmp_path, range(50, 60), name="val.csv")}
    results = train(toy, tmp_path / "run", **fields)
    table(tmp_path, range(20))  # the same images, saved again
    assert train(toy, tmp_path / "run", **fields) == results

    table(tmp_path, range(20), seed=lambda number: number + 100)
    with pytest.raises(InputError, match=r"an image of data\.train has changed"):
        train(toy, tmp_path / "run", **fields)
    assert train(toy, tmp_path / "run", accept_changes=True, **fields) != results
    assert len(seen_images.of_model(str(tmp_path / "run"))) == 40

    toys.picture(200).save(tmp_path / "55.png")
    with pytest.raises(InputError, match=r"an image of data\.eval has changed"):
        train(toy, tmp_path / "run", **fields)


def test_missing_files_that_are_excluded_do_not_stop_a_split(toy, tmp_path):
    config = toy.config(data__train=table(tmp_path, range(40)), data__eval_share=0.25)
    for number in range(10):
        (tmp_path / f"{number}.png").unlink()
    with pytest.raises(InputError, match="cannot be read"):
        open_data(config)
    (tmp_path / "dead.csv").write_text("filepath\n" + "".join(f"{number}.png\n" for number in range(10)))
    config = toy.config(data__train=config.data.train, data__eval_share=0.25, data__exclude=tmp_path / "dead.csv")
    assert min(numbers(open_data(config).train)) >= 10


def released(toy, folder, config, record=None, digest=None):
    """A finished workdir as an earlier release left it, whose model remembers nothing."""
    shutil.copytree(toy.model, folder / "model")
    workdir = Workdir(folder)
    workdir.write_config(config, {"data.train": digest})
    if record:
        workdir.held_out_split.write_text(json.dumps(record))
    return workdir


BY_NAME = {"format_version": 1, "share": 0.2, "up_to": int(0.2 * 2**64)}


@pytest.mark.parametrize("record", [BY_NAME, None])
def test_a_released_run_keeps_its_split_and_hands_it_on(toy, tmp_path, record):
    fields = {"data__train": table(tmp_path, range(60)), "data__eval_share": 0.2}
    config = toy.config(**fields)
    workdir = released(toy, tmp_path / "old", config, record)
    split = open_data(config, workdir).draw.split
    held = numbers(split.held_out)
    assert split.record["format_version"] == 1 and held != numbers(open_data(config).draw.split.held_out)
    held_out.write(split, workdir, config.data)
    assert numbers(open_data(config, workdir).draw.split.held_out) == held

    train(toy, tmp_path / "new", init=workdir.model, data__near_copy_cosine=None, **fields)
    assert listed(tmp_path / "new") == held
    smaller = toy.config(init=workdir.model, **fields | {"data__eval_share": 0.1})
    assert numbers(open_data(smaller).draw.split.held_out) <= held


def test_nothing_is_held_out_of_a_table_that_a_released_run_trained_on_whole(toy, tmp_path):
    whole = toy.config(data__train=table(tmp_path, range(20)))
    workdir = released(toy, tmp_path / "old", whole, digest=open_data(whole).digests()["data.train"])
    with pytest.raises(InputError, match="none is left to hold out"):
        open_data(toy.config(data__train=whole.data.train, data__eval_share=0.25, init=workdir.model))


def test_a_damaged_record_is_refused(toy, tmp_path):
    config = toy.config(data__eval_share=0.2)
    with pytest.raises(InputError, match="damaged"):
        open_data(config, released(toy, tmp_path, config, BY_NAME | {"up_to": "x"}))
