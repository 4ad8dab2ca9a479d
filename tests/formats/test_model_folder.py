import dataclasses
import itertools
import json
import os

import markdown_it
import numpy as np
import pytest

from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax import formats
from lit_jax.formats import export, model_card, model_folder
from lit_jax.formats.bundle import digest
from lit_jax.models import two_tower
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
    folder, old = tmp_path / "model", tmp_path / ".model.old"
    first, later, other = (digest(model.weights) for model in models)
    (tmp_path / ".model.partial").mkdir()
    (tmp_path / ".model.partial/left by a kill").touch()

    def during(model, look):
        return states(monkeypatch, lambda: model_folder.write(model, folder), look)

    assert during(models[0], lambda: held(folder)) == [None, first]
    assert during(models[1], lambda: held(folder)) == [first, later]
    assert during(models[2], lambda: held(folder) or held(old)) == [later, other]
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
        assert {whole for _, whole in seen} == {stays_whole}
        assert seen[-1][0] == ("README.md" if stays_whole else "model.json")


def test_settings_are_read_without_the_weights(models, tmp_path):
    model_folder.write(models[0], tmp_path / "model")
    (tmp_path / "model/model.safetensors").unlink()
    read = model_folder.read(tmp_path / "model", weights=False)
    assert (read.spec, read.weights) == (models[0].spec, {})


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


@pytest.mark.parametrize("text", [markup.HOSTILE, "a|b", "`` <img src=x> `", "*a* [b](c)\n\n# <script>", "\udcff.tsv"])
def test_users_text_stays_text_in_the_card(text, models, tmp_path):
    card = model_card.render(dataclasses.replace(models[0], weights={}), {"scores": {text: 0.5}})
    assert rows(card, tmp_path)[" ".join(text.replace("\udcff", "?").split())] == ["0.500"]


@pytest.mark.parametrize(
    ("file", "count"), [("model.safetensors", 80), ("model.json", 80), ("tokenizer.json", 10), ("model.npz", 60)]
)
def test_damage_anywhere_is_refused_or_harmless(models, tmp_path, file, count):
    if file == "model.npz":
        export.export(plain_model(), "npz", tmp_path / "model")
    else:
        model_folder.write(models[0], tmp_path / "model")

    def read():
        model = formats.load_model(str(tmp_path / "model"))
        return model.spec, model.preprocessing, model.tokenizer.framing, digest(model.weights)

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
