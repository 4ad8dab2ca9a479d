import dataclasses
import shutil

import numpy as np
import pyarrow as pa
import pytest

from input_pipeline.errors import InputError
from lit_jax.evaluation import probes
from lit_jax.evaluation.run import evaluate, open_alone
from lit_jax.evaluation.tasks import embedder
from lit_jax.inference import encoders
from lit_jax.inference.encoders import ImageEncoder
from lit_jax.model import Model
from lit_jax.models.layers import Compute
from tests import toys


def open_tasks(toy, **fields):
    config = toy.config(**fields)
    return open_alone(config.data, config.eval)


@pytest.fixture(scope="module")
def model():
    return Model(toys.model(), Compute(), toys.mesh(1))


def table(path, rows, header=("filepath", "title")):
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in [header, *rows]))
    return path


@pytest.mark.heavy
def test_103_examples_score_alike_at_any_batch_size_on_any_devices(toy, tmp_path):
    rows = []
    for n in range(103):
        (tmp_path / toys.THINGS[n % 7]).mkdir(exist_ok=True)
        toys.picture(n).save(path := tmp_path / f"{toys.THINGS[n % 7]}/{n}.png")
        rows.append((path, f"{'very ' * (n // 32)}{toys.COLOURS[n // 8 % 4]} {toys.THINGS[n % 8]}"))
    fields = {"data.eval": table(tmp_path / "pairs.tsv", rows), "data.zero_shot": tmp_path}
    found = []
    for devices in (1, 8):
        for batch in (1, 16, 128):
            model = Model(toys.model(), Compute(), toys.mesh(devices))
            model.image_encoder.batch_size = max(batch, devices)
            found.append(open_tasks(toy, **fields, batch_size=max(batch, 2)).evaluate(model, None))
    for other in found:
        assert other.tasks["retrieval"]["captions"] == other.tasks["zero_shot"]["pictures"] == 103
        assert other.scores == found[0].scores | {"validation_loss": pytest.approx(found[0].scores["validation_loss"])}


def test_equal_captions_are_embedded_once_so_they_tie_across_batches(model, monkeypatch):
    monkeypatch.setattr(embedder, "TEXTS_AT_ONCE", 3)
    captions, seen, encode = [toys.THINGS[n % 5] for n in range(20)], [], encoders.encode_texts
    monkeypatch.setattr(encoders, "encode_texts", lambda *given: seen.append(list(given[1])) or encode(*given))
    found = embedder.Embedder(model, None, (embedder.Cache(), embedder.Cache()), False).captions(pa.array(captions))
    assert seen == [captions[:3], captions[3:5]]
    np.testing.assert_allclose(found, model.encode_texts(captions), atol=1e-5)


def test_the_reports_data_agrees_with_the_embeddings(toy, model):
    found = evaluate(model, pairs=toy.table, classes=toy.folder / "classes", templates="a {}")
    names, captions = zip(*toy.rows, strict=True)
    cosine = model.encode_texts(captions) @ model.encode_images([toy.folder / name for name in names[::2]]).T
    gallery = found.galleries["retrieval"]
    for query in gallery.queries:
        row = cosine[captions.index(query.caption)]
        assert [gallery.images.name(hit.image) for hit in query.hits] == [names[2 * i] for i in np.argsort(-row)[:10]]
        assert [hit.right for hit in query.hits] == [place == query.rank for place in range(1, 11)]
    own = cosine[np.arange(64), np.arange(64) // 2]
    assert found.least_aligned["retrieval"].pairs[0].caption == captions[own.argmin()]
    similarities = found.similarities["retrieval"]
    assert similarities.positive == np.histogram(own, similarities.edges)[0].tolist()

    guesses = model.classify([toy.folder / name for name in names[::2]], toys.COLOURS, "a {}").argmax(axis=1)
    mistakes = [(toys.COLOURS[n // 8], toys.COLOURS[guess]) for n, guess in enumerate(guesses) if guess != n // 8]
    confused = found.confusions["zero_shot"].pairs
    assert {(c.true, c.predicted): c.count for c in confused} == {pair: mistakes.count(pair) for pair in mistakes}
    assert found.tasks["zero_shot"]["templates"] == ["a {}"] and "zero-shot top-1" in repr(found)


@pytest.mark.parametrize(
    ("names", "template", "warning"),
    [
        ("blue green grey red", "a {}", None),
        ("blue green red Red", "a {}", "repeats names, which prompts cannot tell apart: red."),
        ("blue green 猫 狗", "a {}", "reads the classes '猫' and '狗' as the same tokens"),
        ("blue green grey red", "very " * 12 + "{}", "too long for text.max_tokens"),
    ],
)
def test_classes_that_cannot_be_told_apart_get_one_warning(toy, model, tmp_path, caplog, names, template, warning):
    (tmp_path / "names.txt").write_text(names.replace(" ", "\n"), encoding="utf-8")
    found = evaluate(model, classes=toy.folder / "classes", class_names=tmp_path / "names.txt", templates=template)
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)
    assert found.caveats == caplog.messages and str(tmp_path) not in str(found.caveats)
    assert found.scores["zero_shot_top5"] == 1 and "top-5" not in repr(found)


def test_numbered_folders_get_a_warning(toy, tmp_path, caplog):
    for number, colour in enumerate(toys.COLOURS):
        shutil.copytree(toy.folder / "classes" / colour, tmp_path / str(number))
    assert open_tasks(toy, data__zero_shot=tmp_path).tasks["data.zero_shot"].test.names == list("0123")
    assert caplog.text.count("--config.eval.class_names") == 1


def test_wordnet_ids_are_refused_as_class_names(toy, tmp_path):
    for number, colour in enumerate(toys.COLOURS):
        shutil.copytree(toy.folder / "classes" / colour, tmp_path / f"n0000000{number}")
    with pytest.raises(InputError, match="are WordNet ids"):
        open_tasks(toy, data__zero_shot=tmp_path)


def test_a_folders_number_is_part_of_its_key_and_not_of_its_prompt(toy, model, tmp_path):
    for number, colour in enumerate(toys.COLOURS):
        shutil.copytree(toy.folder / "classes" / colour, tmp_path / f"set/val/00{number}.{colour}")
    shutil.copytree(tmp_path / "set/val", tmp_path / "set/train")
    record = evaluate(model, classes=tmp_path / "set").tasks["zero_shot"]
    assert (record["class_names"], record["split"]) == (toys.COLOURS, "val")
    (tmp_path / "names.csv").write_text("003.grey,cup\n002.blue,hat\n001.green,dog\n000.red,cat")
    found = evaluate(model, classes=tmp_path / "set", class_names=tmp_path / "names.csv")
    assert found.tasks["zero_shot"]["class_names"] == ["cat", "dog", "hat", "cup"]


def test_each_language_is_a_test_set_of_its_own(toy, model, tmp_path):
    rows = [(toy.folder / name, caption) for name, caption in toy.rows]
    parts = {"en": rows[::2], "de": rows[1:21:2]}
    stated = [(*row, language) for language, part in parts.items() for row in part]
    stated += [(*rows[41], "la"), (*rows[43], "")]
    every = table(tmp_path / "all.tsv", stated, ("filepath", "title", "lang"))
    found = evaluate(model, pairs=every, language_column="lang")
    alone = {name: evaluate(model, pairs=table(tmp_path / f"{name}.tsv", parts[name])).scores for name in parts}
    for name in alone["en"].keys() - {"validation_loss"}:
        assert [found.scores[f"language_{language}/{name}"] for language in parts] == [alone[x][name] for x in parts]
        assert found.scores[f"languages/{name}"] == pytest.approx((alone["en"][name] + alone["de"][name]) / 2)
    assert [counts["pictures"] for counts in found.tasks["retrieval"]["languages"].values()] == [10, 32, 1]


def test_a_table_among_the_named_tasks_scores_as_it_would_alone(toy, model, tmp_path):
    tables = {}
    for name, numbers in {"val": range(6), "test": range(6, 15)}.items():
        for n in numbers:
            toys.picture(n).save(tmp_path / f"{n}.png")
        rows = [(f"{n}.png", "a note", toys.THINGS[n % 7]) for n in numbers]
        tables[name] = table(tmp_path / f"{name}.tsv", rows, ("filepath", "caption", "thing"))
    both = evaluate(model, f"test={tables['test']}", pairs=tables["val"], caption_column="thing")
    val, test = (evaluate(model, pairs=path, caption_column="thing").scores for path in tables.values())
    assert both.scores == val | {f"test/{name}": value for name, value in test.items()}
    assert val != test


def test_an_unreadable_image_is_neither_query_nor_candidate(toy, model, tmp_path):
    (tmp_path / "broken.png").write_text("no image")
    rows = [(toy.folder / name, caption) for name, caption in toy.rows]
    found = evaluate(model, pairs=table(tmp_path / "pairs.tsv", [("broken.png", "red cat"), *rows]))
    assert found.scores == pytest.approx(evaluate(model, pairs=toy.table).scores)
    assert (found.tasks["retrieval"]["pictures"], found.tasks["retrieval"]["unreadable"]) == (32, 1)


def test_a_locked_tower_embeds_once_and_a_trained_one_anew(toy, model, monkeypatch):
    runs, run_tower = [], ImageEncoder.run
    monkeypatch.setattr(ImageEncoder, "run", lambda *given: runs.append(1) or run_tower(*given))
    tasks = open_tasks(toy, data__eval=toy.table)

    def after_training(side):
        other = {name: x for name, x in toys.model(seed=1).weights.items() if name.startswith(side)}
        trained = Model(dataclasses.replace(model.bundle, weights=model.bundle.weights | other), Compute(), model.mesh)
        return tasks.evaluate(trained, None, full=False).scores

    first = tasks.evaluate(model, None, full=False).scores
    assert after_training("text") != first and len(runs) == 1
    assert after_training("image") != first and len(runs) == 2


@pytest.mark.heavy
def test_own_names_templates_and_probes(toy, model, tmp_path):
    for name, _ in toy.rows[::2]:
        _, colour, file = name.split("/")
        folder = tmp_path / ("test" if file < "d" else "train") / colour
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(toy.folder / name, folder)
    shutil.rmtree(tmp_path / "test/blue")  # so that the two folders number their classes differently
    (tmp_path / "names.txt").write_text("猫\nhat\nhat", encoding="utf-8")
    (tmp_path / "templates.txt").write_text("{}的照片", encoding="utf-8")
    fields = {"classes": tmp_path / "test", "probe_train": tmp_path / "train", "linear_probe": True}
    files = {"class_names": tmp_path / "names.txt", "templates": tmp_path / "templates.txt"}
    found = evaluate(model, **fields, **files, few_shot=[1, 5])
    assert (found.tasks["zero_shot"]["class_names"], found.tasks["zero_shot"]["templates"]) == (
        ["猫", "hat", "hat"],
        ["{}的照片"],
    )

    def features(split):
        paths = sorted((tmp_path / split).glob("*/*"))
        labels = [sorted(toys.COLOURS).index(path.parent.name) for path in paths]
        pixels = np.stack([model.bundle.preprocessing(path) for path in paths])
        return next(model.image_encoder([(pixels, [""] * len(paths))], pad_to=32))[0], np.array(labels)

    train, test = features("train"), features("test")
    assert found.scores["few_shot_5"] == probes.ridge(*train, 4).hits(*test, model.mesh).mean()
    fitted = probes.logistic(*train, 4, found.tasks["probes"]["l2"], model.mesh)
    assert found.scores["linear_probe"] == fitted.hits(*test, model.mesh).mean()
    with pytest.raises(InputError, match=r"need 6 training images a class, and .* has 5 of 'blue'"):
        evaluate(model, **fields, few_shot=[6])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "Say what to evaluate on"),
        ({"few_shot": [1]}, "probes need labelled images"),
        ({"class_names": "names.txt"}, "goes with test images"),
        ({"tasks": "cifar-1"}, r"Did you mean cifar10\?"),
        ({"tasks": "pets=nowhere"}, "does not exist"),
        ({"tasks": f"pets={__file__}"}, "is not a folder"),
        ({"classes": [0, 1]}, "data.zero_shot"),
        ({"classes": ".", "templates": [1, 2]}, "data.templates"),
        ({"classes": ".", "templates": []}, "data.templates"),
        ({"tasks": [10]}, "eval.tasks"),
        ({"tasks": "retrieval=."}, "cannot be called"),
    ],
)
def test_what_cannot_be_evaluated_is_refused(model, fields, message):
    with pytest.raises(InputError, match=message):
        evaluate(model, **fields)


def test_damaged_weights_are_an_error_and_no_score(toy, model):
    weights = model.bundle.weights | {"text_head.out.kernel": np.full((16, 16), np.nan, np.float32)}
    with pytest.raises(InputError, match="not finite"):
        evaluate(Model(dataclasses.replace(model.bundle, weights=weights), Compute(), model.mesh), pairs=toy.table)
