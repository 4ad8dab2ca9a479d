import dataclasses
import itertools
import json
import os
import re
import shutil

import markdown_it
import numpy as np
import pytest

import lit_jax
from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax import formats
from lit_jax.formats import export, model_card, model_folder
from lit_jax.formats.bundle import digest
from lit_jax.models import two_tower
from lit_jax.models.layers import Compute
from tests import damage, markup, toys
from tests.bucket import bucket  # noqa: F401


@pytest.fixture(scope="module")
def models():
    """A model, the same one later in its run, and one of other settings."""
    return toys.model(), toys.model(seed=1), toys.model(seed=2, max_tokens=6)


def held(folder):
    return digest(formats.load_model(str(folder)).weights) if model_folder.is_one(folder) else None


def states(monkeypatch, write, look):
    """What a kill would leave before each change of a name on disk, and what is there in the end."""
    seen = []
    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            step = getattr(os, name)
            patch.setattr(os, name, lambda *args, step=step, **kwargs: (seen.append(look()), step(*args, **kwargs)))
        write()
    return [state for state, _ in itertools.groupby([*seen, look()])]


def test_a_kill_leaves_a_whole_model(models, tmp_path, monkeypatch):
    folder = tmp_path / "model"
    first, later, other = (digest(model.weights) for model in models)
    (tmp_path / ".model.partial").mkdir()
    (tmp_path / ".model.partial/left by a kill").touch()

    def during(model, look):
        return states(monkeypatch, lambda: model_folder.write(model, folder), look)

    assert during(models[0], lambda: held(folder)) == [None, first]
    assert during(models[1], lambda: held(folder)) == [first, later]
    assert during(models[2], lambda: held(folder)) == [later, None, other]
    assert os.listdir(tmp_path) == ["model"]
    assert sorted(os.listdir(folder)) == ["README.md", "model.json", "model.safetensors", "tokenizer.json"]
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1


def test_in_a_bucket_settings_never_stand_beside_other_weights(models, bucket, monkeypatch):  # noqa: F811
    folder, put, seen = files.path(f"{bucket.url}/run/model"), bucket.put, []

    def watch(name, data):
        seen.append((name.rpartition("/")[2], "run/model/model.json" in bucket.objects))
        return put(name, data)

    monkeypatch.setattr(bucket, "put", watch)
    for model, stays_whole in zip(models, (False, True, False), strict=True):
        seen.clear()
        model_folder.write(model, folder)
        assert held(folder) == digest(model.weights)
        assert {whole for name, whole in seen if not name.startswith(".")} == {stays_whole}
        assert seen[-1][0] == ("README.md" if stays_whole else "model.json")


def test_settings_are_read_without_the_weights(models, tmp_path):
    model_folder.write(models[0], tmp_path / "model")
    (tmp_path / "model/model.safetensors").unlink()
    read = model_folder.read(tmp_path / "model", weights=False)
    assert (read.spec, read.weights) == (models[0].spec, {})


def with_seen(model, seed=0):
    return dataclasses.replace(model, seen=np.random.default_rng(seed).integers(0, 256, 500, np.uint8))


def test_the_record_of_training_pairs_goes_with_its_model(models, tmp_path, bucket):  # noqa: F811
    model = with_seen(models[0])
    for folder in tmp_path / "model", files.path(f"{bucket.url}/model"):
        model_folder.write(model, folder)
        for weights in True, False:
            np.testing.assert_array_equal(formats.load_model(str(folder), weights).seen, model.seen, strict=True)
        model_folder.write(models[1], folder)
        assert formats.load_model(str(folder)).seen is None

    lit_jax.Model(model, Compute()).save(tmp_path / "saved")
    np.testing.assert_array_equal(formats.load_model(str(tmp_path / "saved")).seen, model.seen)


def test_a_kill_never_leaves_weights_with_another_models_record(models, tmp_path, monkeypatch):
    folder, old, new = tmp_path / "model", with_seen(models[0]), with_seen(models[1], seed=1)
    model_folder.write(old, folder)

    def look():
        return held(folder) and (held(folder), model_folder.read(folder).seen.tobytes())

    before, after = ((digest(model.weights), model.seen.tobytes()) for model in (old, new))
    assert states(monkeypatch, lambda: model_folder.write(new, folder), look) == [before, None, after]


def test_what_a_kill_leaves_is_written_over(models, tmp_path, monkeypatch):
    model_folder.write(with_seen(models[0]), folder := tmp_path / "model")
    numbers = itertools.count()
    left = states(
        monkeypatch,
        lambda: model_folder.write(models[2], folder),
        lambda: shutil.copytree(folder, tmp_path / f"killed{next(numbers)}"),
    )
    for copy in left:
        model_folder.write(models[1], copy)
        assert held(copy) == digest(models[1].weights)
        assert {file.name for file in copy.glob("[!.]*")} == set(os.listdir(folder))


@pytest.mark.parametrize("place", ["local", "link", "bucket"])
def test_a_new_model_leaves_the_users_files(models, tmp_path, bucket, place):  # noqa: F811
    folder = files.path(f"{bucket.url}/model") if place == "bucket" else tmp_path / "model"
    if place == "link":
        (tmp_path / "elsewhere").mkdir()
        folder.symlink_to(tmp_path / "elsewhere")
    model_folder.write(models[0], folder)
    card = (folder / "README.md").read_bytes().replace(b"An image-text model", b"Ann's model")
    theirs = {"notes.txt": b"notes", "onnx/text.onnx": b"graph", "sentencepiece.model": b"other", "README.md": card}
    files.make_folder(folder / "onnx")
    for name, content in theirs.items():
        (folder / name).write_bytes(content)

    for step, model in enumerate(models[1:]):
        model_folder.write(model, folder, {"step": step})
        assert {name: (folder / name).read_bytes() for name in theirs} == theirs
        assert digest(formats.load_model(str(folder)).weights) == digest(model.weights)
        assert f"| Steps | `{step}` |" in (folder / "README.2.md").read_text()
    assert place != "link" or folder.is_symlink()


@pytest.mark.parametrize("name", ["model.json", "model.safetensors", "tokenizer.json"])
def test_a_file_of_the_users_under_one_of_our_names_is_refused(models, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=f"did not write .*{name}"):
        model_folder.check_output(tmp_path)
    with pytest.raises(InputError, match=f"did not write .*{name}"):
        model_folder.write(models[0], tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "{}"}


def test_a_model_that_holds_another_is_not_guessed_at(models, tmp_path):
    model_folder.write(models[0], folder := tmp_path / "outer")
    model_folder.write(models[1], folder / "model")
    for load in formats.load_model, formats.load_image_tower, formats.load_text_tower:
        with pytest.raises(InputError, match="is a model, and holds another") as caught:
            load(str(folder))
    advised = re.search("Name (.*) for the first, or (.*) for the second", str(caught.value)).groups()
    assert [digest(formats.load_model(name).weights) for name in advised] == [digest(x.weights) for x in models[:2]]

    (folder / "model.json").unlink()  # as in another library's folder
    with pytest.raises(InputError, match="is a model, and holds another"):
        formats.load_model(str(folder))


def rows(card, tmp_path):
    (tmp_path / "card.html").write_text(markdown_it.MarkdownIt("commonmark").enable("table").render(card))
    page = markup.Page(tmp_path / "card.html")
    assert not {"script", "img", "a", "em"} & {tag for tag, _ in page.tags}
    return {row[0]: row[1:] for row in page.rows if row}


def test_the_card_gives_the_runs_facts_and_no_private_path(models, tmp_path):
    train = "/home/ann/train.tsv::https://example.org/secret/shard.tar?token=a/b"
    config = {"image": {"init": "facebook/dinov2-small"}, "text": {"init": "/home/ann/bert"}, "data": {"train": train}}
    model_folder.write(models[0], tmp_path / "model", {"config": config, "step": 300, "scores": {"top1": 0.4567}})
    card = (tmp_path / "model/README.md").read_text()
    found = rows(card, tmp_path)
    assert found["Image tower from"] == ["facebook/dinov2-small"] and found["Text tower from"] == ["bert"]
    assert found["Pairs"] == ["train.tsv", ",", "shard.tar"]
    assert found["Steps"] == ["300"] and found["top1"] == ["0.457"]
    assert f"{sum(weight.size for weight in models[0].image.weights.values()):,} parameters" in found["Image tower"][0]
    assert "/home" not in card and "secret" not in card


def test_the_card_gives_intervals_gains_and_caveats_beside_the_scores(models, tmp_path):
    config = {"data": {"eval": "/home/ann/my secret/val.tsv"}}
    results = {
        "step": 300,
        "scores": {"top1": 0.5, "top5": 0.75},
        "intervals": {"top1": [0.4, 0.6]},
        "gains": {"baseline": {"top1": [-0.01, -0.05, 0.03]}, "before": {"top1": [0.3, 0.2, 0.4]}},
        "caveats": ["3 of /home/ann/my secret/val.tsv are in /home/ann/a.tsv, and/or (gs://secret/b.tsv?secret=1)."],
    }
    card = model_card.render(models[0], model_card.facts_of(config, results))
    found = rows(card, tmp_path)
    assert found["top1"] == ["0.500", "0.400 to 0.600", "+0.300 (+0.200 to +0.400)", "-0.010 (-0.050 to +0.030)"]
    assert found["Measure"][2:] == ["Gain over the start (95% interval)", "Gain over the baseline (95% interval)"]
    assert found["top5"] == ["0.750"]
    assert "3 of val.tsv are in a.tsv, and/or (b.tsv)." in card.partition("## Scores")[2]
    assert "/home" not in card and "secret" not in card


@pytest.mark.parametrize(
    ("more", "count"),
    [
        ({}, 0),
        ({"optimistic": False}, 0),
        ({"optimistic": True}, 1),
        ({"optimistic": True, "caveats": ["The scores are optimistic."]}, 1),
    ],
)
def test_the_card_says_optimistic_where_the_results_do(more, count, models):
    results = {"step": 300, "scores": {"top1": 0.5}} | more
    card = model_card.render(models[0], model_card.facts_of({}, results))
    assert card.partition("## Scores")[2].count("optimistic") == count


@pytest.mark.parametrize(
    "text", [markup.HOSTILE, "a|b", "`` <img src=x> `", "*a* _a_ [b](c)\n\n# <script>", "\udcff.tsv"]
)
def test_users_text_stays_text_in_the_card(text, models, tmp_path):
    card = model_card.render(dataclasses.replace(models[0], weights={}), {"scores": {text: 0.5}, "caveats": [text]})
    assert rows(card, tmp_path)[" ".join(text.replace("\udcff", "?").split())] == ["0.500"]


@pytest.mark.parametrize(
    ("file", "count"),
    [
        ("model.safetensors", 80),
        ("model.json", 80),
        ("tokenizer.json", 10),
        ("model.npz", 60),
        ("seen.safetensors", 30),
    ],
)
def test_damage_anywhere_is_refused_or_harmless(models, tmp_path, file, count):
    if file == "model.npz":
        export.export(plain_model(), "npz", tmp_path / "model")
    else:
        model_folder.write(with_seen(models[0]), tmp_path / "model")

    def read():
        model = formats.load_model(str(tmp_path / "model"))
        return (
            model.spec,
            model.preprocessing,
            model.tokenizer.framing,
            digest(model.weights),
            np.asarray(model.seen).tolist(),
        )

    assert len(damage.refusals(tmp_path / "model" / file, read, count)) > count / 2


def plain_model():
    """One that big_vision's layout can hold."""
    model = toys.model()
    text = dataclasses.replace(model.spec.text, encoder=model.spec.image.encoder)
    spec, framing = dataclasses.replace(model.spec, text=text), dataclasses.replace(model.tokenizer.framing, fill=0)
    weights = {name: np.ones(like.shape, np.float32) for name, like in two_tower.shapes(spec).items()}
    return formats.Bundle(spec, weights, model.preprocessing, dataclasses.replace(model.tokenizer, framing=framing))


def test_settings_may_be_reformatted_and_without_their_checksum_edited(models, tmp_path):
    model_folder.write(models[0], folder := tmp_path / "model")
    record = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(record, sort_keys=True))
    assert model_folder.read(folder).spec == models[0].spec
    record["framing"]["max_tokens"] = 8
    (folder / "model.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match='remove its "checksum"'):
        model_folder.read(folder)
    del record["checksum"]
    (folder / "model.json").write_text(json.dumps(record))
    assert model_folder.read(folder).tokenizer.framing.max_tokens == 8


@pytest.mark.parametrize("limit", [100, 20_000])  # within the settings, and within the weights
def test_a_full_disk_gives_one_line_and_keeps_the_old_model(models, tmp_path, limit):
    model_folder.write(models[0], folder := tmp_path / "model")
    with pytest.raises(InputError) as caught, damage.file_size_limit(limit):
        model_folder.write(models[1], folder)
    assert str(caught.value).startswith(f"Cannot write the model {folder}: File too large. Make room.")
    assert os.listdir(tmp_path) == ["model"] and held(folder) == digest(models[0].weights)
