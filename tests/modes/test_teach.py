import dataclasses
import itertools
import json
import logging
import shutil
import socket

import numpy as np
import pytest

import lit_jax
from input_pipeline import contents
from input_pipeline.seen import Seen
from input_pipeline.sources import Options, read_pairs
from lit_jax import config as configs
from lit_jax import main
from lit_jax.formats import model_folder
from lit_jax.models import two_tower
from lit_jax.modes import encode, teach, teach_data
from lit_jax.training import loop
from tests import toys

GERMAN = ["rot", "grün", "blau", "grau", "Katze", "Hund", "Boot", "Baum", "Hut", "Tasse", "Weg", "Lampe"]
WORDS = dict(zip(toys.COLOURS + toys.THINGS, GERMAN, strict=True))
PHRASES = [(colour, *things) for colour in toys.COLOURS for things in itertools.combinations(toys.THINGS, 2)]
SENTENCES = [(" ".join(words), " ".join(map(WORDS.get, words[::-1]))) for words in PHRASES]
HELD_OUT = SENTENCES[::15]  # new combinations of known words


@pytest.fixture(scope="module")
def folder(tmp_path_factory, toy):
    """Tables, and a teacher with all that a student must leave alone: an image head, a scale, a bias and a record."""
    folder, model = tmp_path_factory.mktemp("teach"), toys.model()
    heads = dict.fromkeys(("image_head", "text_head"), two_tower.HeadSpec("linear", 16, 12))
    spec, rng = dataclasses.replace(model.spec, logit_bias=True, **heads), np.random.default_rng(0)
    weights = {name: np.asarray(rng.normal(size=x.shape), np.float32) for name, x in two_tower.shapes(spec).items()}
    weights |= {name: x for name, x in model.weights.items() if name.startswith(("image.", "text."))}
    weights["text.tokens"] = 10 * weights["text.tokens"]  # so that its sentences lie well apart
    seen = Seen.of(contents.of(read_pairs(str(toy.table), Options()).pictures)[:5]).to_bytes()
    model_folder.write(dataclasses.replace(model, spec=spec, weights=weights, seen=seen), folder / "teacher")
    for name, rows in {"train": [row for row in SENTENCES if row not in HELD_OUT], "val": HELD_OUT}.items():
        (folder / f"{name}.tsv").write_text("".join(f"{en}\t{de}\n" for en, de in [("en", "de"), *rows]))
    return folder


def fields(folder, **changes):
    student = {"locking": "Lu", "text.init": folder / "teacher", "text.tokenizer": "wordpiece", "text.max_tokens": 8}
    data = {"data.train": folder / "train.tsv", "data.eval": folder / "val.tsv"}
    rates = {"optimizer.learning_rate": 1e-2, "optimizer.text_rate": 1e-2}
    return student | data | rates | {"steps": 150, "batch_size": 16, "checkpoint_every": 100} | changes


def flags(folder, workdir, **changes):
    given = [f"--config.{name}={value}" for name, value in fields(folder, **changes).items()]
    return ["--mode=teach", "--config=new_language", f"--model={folder}/teacher", f"--workdir={workdir}", *given]


def run(folder, workdir, teacher=None, **changes):
    config = configs.build(configs.recipe("new_language"), fields(folder, **changes))
    return teach.run(config, str(teacher or folder / "teacher"), workdir, mesh=toys.mesh(2, 2))


@pytest.fixture(scope="module")
def taught(folder):
    return run(folder, folder / "run")


def test_held_out_translations_land_on_the_teachers_embeddings(folder, taught):
    teacher, student = lit_jax.load(folder / "teacher"), lit_jax.load(folder / "run")
    english, german = zip(*HELD_OUT, strict=True)
    targets = teacher.encode_texts(english)
    for language, texts in {"source": english, "de": german}.items():
        cosines = student.encode_texts(texts) @ targets.T
        assert np.diag(cosines).mean() > 0.95
        assert taught["scores"][f"{language}/finds_source_r1"] == np.mean(cosines.argmax(1) == range(8)) >= 7 / 8
    untaught = np.mean((teacher.encode_texts(german) @ targets.T).argmax(1) == range(8))
    assert taught["scores_teacher"]["de/finds_source_r1"] == untaught < 0.7
    assert student.results == taught

    gain, low, high = taught["gains"]["teacher"]["de/finds_source_r1"]
    assert gain == pytest.approx(taught["scores"]["de/finds_source_r1"] - untaught) and low < gain <= high
    gain, _, _ = taught["gains"]["before"]["de/finds_source_r1"]
    assert gain == pytest.approx(taught["scores"]["de/finds_source_r1"] - taught["scores_before"]["de/finds_source_r1"])
    report = (folder / "run/student/report.html").read_text().partition("<body")[2]
    assert "gain over teacher" in report and "8 source sentences" in report
    assert "image" not in report.lower() and "image" not in json.dumps(taught)


def test_the_student_keeps_the_teachers_image_side_and_searches_its_index(folder, taught, toy, caplog):
    teacher, student = lit_jax.load(folder / "teacher"), lit_jax.load(folder / "run/model")
    assert student.digest("image") == teacher.digest("image") and student.scale == teacher.scale
    assert teacher.bundle.seen is not None and np.array_equal(student.bundle.seen, teacher.bundle.seen)
    assert student.weights["logit_bias"] == teacher.weights["logit_bias"]
    encode.run(configs.Config(), str(folder / "teacher"), str(toy.table), "images", index := str(folder / "i.parquet"))
    english, german = SENTENCES[1]
    assert student.search(german, index, 1)[0][0].id in [hit.id for hit in teacher.search(english, index, 3)[0]]
    assert "other weights" not in caplog.text


def test_a_stopped_run_resumes_to_the_same_model_and_a_changed_table_is_refused(folder, taught, tmp_path, monkeypatch):
    def stop(self, state, step, full):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Loop, "_evaluate", stop)
        run(folder, tmp_path)
    assert (tmp_path / "student/checkpoints/100").exists() and not (tmp_path / "model").exists()
    with monkeypatch.context() as patch:
        patch.setattr(teach_data, "Embedder", None)  # the teacher embeds nothing again
        assert run(folder, tmp_path) == taught
    assert lit_jax.load(tmp_path).digest("text") == lit_jax.load(folder / "run").digest("text")
    with pytest.raises(lit_jax.InputError, match=r"another run: data\.eval has changed\. "):
        run(folder, tmp_path, **{"data.eval": folder / "train.tsv"})


def test_another_teacher_does_not_replace_the_model(folder, taught, tmp_path):
    workdir, teacher = shutil.copytree(folder / "run", tmp_path / "run"), model_folder.read(folder / "teacher")
    written = (workdir / "model" / model_folder.WEIGHTS).stat().st_mtime_ns
    for side, message in {"image": "image side of another teacher", "text": r"data\.train has changed"}.items():
        name = next(name for name in teacher.weights if name.startswith(f"{side}_head."))
        weights = teacher.weights | {name: teacher.weights[name] + 1}
        model_folder.write(dataclasses.replace(teacher, weights=weights), tmp_path / side)
        with pytest.raises(lit_jax.InputError, match=message):
            run(folder, workdir, tmp_path / side)
    assert run(folder, workdir) == taught
    assert (workdir / "model" / model_folder.WEIGHTS).stat().st_mtime_ns == written


@pytest.mark.parametrize(("include_trained", "scored"), [(False, 8), (True, 11)])
def test_sentences_that_are_trained_on_are_not_scored(folder, tmp_path, caplog, include_trained, scored):
    (one, _), (other, _), (_, german) = SENTENCES[1:4]
    rows = [("en", "de"), *HELD_OUT, (one, "neu"), (other.upper(), "anders"), (toys.THINGS[0], german.lower())]
    (tmp_path / "val.tsv").write_text("".join(f"{en}\t{de}\n" for en, de in rows))
    changes = {"data.eval": tmp_path / "val.tsv", "steps": 0, "eval.include_trained": include_trained}
    with caplog.at_level(logging.INFO):
        results = run(folder, tmp_path / "run", **changes)
    assert results["tasks"]["retrieval"]["source_sentences"] == scored
    sources, translations = results["caveats"]
    assert "trained on 2 of the 11 source sentences" in sources and "trained on a translation of 1 of" in translations
    for page in "model/README.md", "student/report.html":
        assert translations in (tmp_path / "run" / page).read_text()
    assert not [message for message in caplog.messages if "image" in message]


def test_the_command_fits_only_the_head_and_holds_out_sentences_by_itself(folder, tmp_path, capsys):
    changes = {"data.eval": None, "steps": 0, "locking": "LL", "text.tokenizer": None}
    changes |= {"augment.flip": True, "image.size": 64}  # which teaching does not read
    assert main.main(flags(folder, tmp_path, **changes)) == 0
    assert "de: finds source R@1" in capsys.readouterr().out
    held = [json.loads(line)["caption"] for line in (tmp_path / "student/held_out.jsonl").read_text().splitlines()]
    assert len(held) >= 4 and all((en in held) == (de in held) for en, de in SENTENCES)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.train": None}, "Name the parallel sentences"),
        ({"data.zero_shot": "classes"}, "takes no data.zero_shot"),
        ({"text.init": None, "locking": "LU"}, "needs a pretrained text tower"),
    ],
)
def test_errors(folder, tmp_path, changes, message):
    with pytest.raises(lit_jax.InputError, match=message):
        run(folder, tmp_path, **changes)
    assert not any(tmp_path.iterdir())


def test_the_teachers_own_workdir_is_refused(folder, tmp_path):
    model_folder.write(toys.model(), tmp_path / "model")
    with pytest.raises(lit_jax.InputError, match="holds a model that no run of lit_jax recorded"):
        run(folder, tmp_path)


@pytest.mark.slow
def test_two_hosts_teach_as_one_does(folder, taught, tmp_path):
    with socket.create_server(("localhost", 0)) as free:
        cluster = [f"--coordinator=localhost:{free.getsockname()[1]}", "--hosts=2"]
    for host in [toys.start([*flags(folder, tmp_path), *cluster, f"--host={number}"]) for number in range(2)]:
        toys.finish(host)
    texts = [german for _, german in SENTENCES]
    one, two = (lit_jax.load(workdir).encode_texts(texts) for workdir in (folder / "run", tmp_path))
    np.testing.assert_allclose(one, two, atol=0.02)
