"""Who may write in a workdir, and what it knows of the runs in it."""

import json
import shutil

import pytest

import lit_jax
from lit_jax.config import Config
from lit_jax.main import main
from lit_jax.training import run
from lit_jax.workdir import Kind, Workdir
from tests import toys

RELEASED = toys.ROOT / "tests/released/v2"


def write(path, content="the user's"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("held_out.jsonl", {"data.eval_share": 0.25}),
        ("ranks.csv", {"data.eval_share": 0.25}),
        ("parameters.txt", {}),
        ("config.json", {}),
        ("kernels.json", {}),
        ("model/notes.txt", {}),
        ("checkpoints/1/weights.pt", {}),
        ("held_out.jsonl", {"auto.minutes": 1}),
    ],
)
def test_a_run_refuses_to_replace_a_users_file_and_writes_nothing(toy, tmp_path, name, changes):
    write(tmp_path / name)
    before = toys.contents(tmp_path)
    with pytest.raises(lit_jax.InputError, match=f"holds a {name.split('/')[0]} that no run of lit_jax recorded"):
        lit_jax.train(toy.table, toy.recipe, workdir=tmp_path, overrides=toy.fields(**changes))
    assert toys.contents(tmp_path) == before


@pytest.mark.parametrize(
    ("mode", "name"), [("sweep", "sweep.csv"), ("dedup", "duplicates.html"), ("eval", "report.html")]
)
def test_the_other_modes_refuse_too(toy, tmp_path, capsys, mode, name):
    write(tmp_path / name)
    flags = [f"--mode={mode}", *toy.flags(tmp_path, data__eval=toy.table)]
    if mode == "eval":
        flags.append(f"--model={toy.model}")
    assert main(flags) == 1 and f"holds a {name}" in capsys.readouterr().err
    assert toys.contents(tmp_path) == {tmp_path / name: b"the user's"}


def test_a_run_among_the_users_files_records_all_that_it_writes(toy, tmp_path):
    write(tmp_path / "auto.json")
    write(tmp_path / "sweep.csv")
    config = toy.config(data__eval_share=0.25, least_aligned=3, baseline=toy.teacher, steps=1)
    run.train(config, tmp_path, toys.mesh(1))
    record = json.loads((tmp_path / "workdir.json").read_text())
    others = {path.name for path in tmp_path.iterdir() if not path.name.startswith("events.")} - set(record["files"])
    assert (record["kind"], others) == ("train", {"auto.json", "sweep.csv", "store", "workdir.json"})
    assert (tmp_path / "auto.json").read_text() == (tmp_path / "sweep.csv").read_text() == "the user's"

    cleaned = toy.config(data__eval_share=0.25, least_aligned=3, data__exclude=tmp_path / "least_aligned.csv")
    with pytest.raises(
        lit_jax.InputError, match=r"would replace .*least_aligned\.csv, which it reads as data\.exclude"
    ):
        run.train(cleaned, tmp_path, accept_changes=True)


def test_a_name_that_a_run_did_not_use_stays_free_for_the_user(toy, tmp_path):
    workdir, config = Workdir(tmp_path), toy.config(data__eval=toy.table)
    with workdir.claim(Kind.TRAIN, config):
        workdir.write_config(config, {})
    write(workdir.ranks)
    write(workdir.held_out_pairs)
    workdir.check(Kind.TRAIN, toy.config())
    with pytest.raises(lit_jax.InputError, match=r"holds a ranks\.csv"):
        workdir.check(Kind.TRAIN, config)


@pytest.mark.parametrize("kind", [Kind.TRAIN, Kind.AUTO, Kind.TEACH])
def test_a_model_folder_is_no_workdir(toy, kind):
    with pytest.raises(lit_jax.InputError, match="is a model's folder"):
        Workdir(toy.model).check(kind, toy.config())


def test_a_workdir_keeps_its_kind_once_its_run_has_started(toy, tmp_path):
    workdir, config = Workdir(tmp_path), toy.config()
    with workdir.claim(Kind.AUTO, config):
        workdir.write_config(config, {})
    with workdir.claim(Kind.TRAIN, config):
        write(workdir.metrics, '{"step": 1}\n')
    with workdir.claim(Kind.DEDUP, config):
        write(workdir.duplicates_page)
    assert workdir.kind() is Kind.TRAIN and workdir.for_evaluation().path == tmp_path / "eval"
    for kind in Kind.AUTO, Kind.SWEEP, Kind.TEACH, Kind.EVAL:
        with pytest.raises(lit_jax.InputError, match="belongs to a run without --config=auto"):
            workdir.check(kind, config)


@pytest.mark.parametrize("content", ["{", {"kind": "train"}, {"format_version": 1}, {"format_version": 2}])
def test_a_record_that_is_damaged_foreign_or_newer_is_refused(tmp_path, content):
    write(tmp_path / "workdir.json", content)
    with pytest.raises(lit_jax.InputError, match=r"workdir\.json"):
        Workdir(tmp_path).check(Kind.EVAL, Config())


def test_a_released_run_is_recorded_once_without_the_users_files(toy, tmp_path):
    workdir = Workdir(shutil.copytree(RELEASED, tmp_path / "run"))
    write(workdir.held_out_pairs)
    with workdir.claim(Kind.TRAIN, toy.config()):
        pass
    files = ["checkpoints", "config.json", "metrics.jsonl", "model"]
    assert json.loads(workdir.record.read_text()) == {"format_version": 1, "kind": "train", "files": files}


def test_an_unfinished_released_search_does_not_own_the_users_held_out_pairs(toy, tmp_path):
    workdir = Workdir(tmp_path)
    write(workdir.config, json.loads((RELEASED / "config.json").read_text()) | {"auto": {"minutes": 5}})
    write(workdir.held_out_pairs)
    with pytest.raises(lit_jax.InputError, match=r"holds a held_out\.jsonl"):
        workdir.check(Kind.AUTO, toy.config())


def test_the_kinds_of_released_workdirs_and_the_runs_that_trained_their_models(tmp_path):
    auto, teach, sweep, evaluation = (Workdir(tmp_path / name) for name in "abcd")
    settings = json.loads((RELEASED / "config.json").read_text())
    write(auto.config, settings | {"auto": {"minutes": 5}})
    write(auto.results, {"format_version": 1, "winner": "LiT", "candidates": {"LiT": {"folder": "candidates/lit"}}})
    write(teach.targets / "0.npy")
    write(sweep.sweep_table, "\ufeffvariant,score,seeds,mean,standard_deviation\r\n")
    write(evaluation.results, {"format_version": 1, "model": "m", "weights": "0"})
    for inner in auto.candidates / "lit", teach.student.path, sweep.path / "base/seed_0":
        shutil.copytree(RELEASED, inner)

    workdirs = [auto, teach, sweep, evaluation]
    assert [workdir.kind() for workdir in workdirs] == [Kind.AUTO, Kind.TEACH, Kind.SWEEP, Kind.EVAL]
    assert all(workdir.has_started() for workdir in workdirs) and Workdir(tmp_path).kind() is None
    assert (
        auto.training_run().path == auto.path / "candidates/lit" and teach.training_run().path == teach.path / "student"
    )
    assert [workdir.for_evaluation().path.name for workdir in workdirs] == ["eval", "eval", "eval", "d"]


def test_a_workdir_in_a_bucket_is_claimed_and_guarded_alike(bucket, toy):
    workdir, config = Workdir(f"{bucket.url}/run"), toy.config()
    with workdir.claim(Kind.TRAIN, config):
        workdir.write_config(config, {})
        assert not workdir.has_started()
        bucket.put("run/checkpoints/3/checkpoint.json", b"{}")
    assert workdir.has_weights() and workdir.read_config() == (config, {})
    assert sorted(bucket.objects) == ["run/checkpoints/3/checkpoint.json", "run/config.json", "run/workdir.json"]
    bucket.put("run/model/notes.txt", b"the user's")
    with pytest.raises(lit_jax.InputError, match="holds a model that"):
        workdir.check(Kind.TRAIN, config)


def test_a_models_name_leads_to_its_workdir(toy, tmp_path):
    (tmp_path / "link").symlink_to(RELEASED / "model")
    for name in RELEASED, RELEASED / "model", tmp_path / "link":
        assert Workdir.of_model(name).path == RELEASED.resolve()
    assert Workdir.of_model(toy.model) is None and Workdir.of_model("google/siglip-base-patch16-224") is None
