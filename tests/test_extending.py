"""Runs the examples of docs/extending.md from the page."""

import re
import sqlite3

import numpy as np
import optax
import pytest
from flax import nnx

import lit_jax
from lit_jax import config
from lit_jax.main import main
from lit_jax.models import registry
from lit_jax.training import build
from tests import toys
from tests.training.steps import Setup, assert_close

EXAMPLES = re.findall(r"```python\n(.*?)```", (toys.ROOT / "docs/extending.md").read_text(), re.DOTALL)
MINE = {"loss.name": "triplet", "loss.options.margin": "0.3", "text.head": "gated", "head_options.factor": 2}
MINE |= {"image.family": "convnet", "image.size": 16, "image.options.width": 12, "image.init": None}
MINE |= {"text.family": "bag_of_words", "text.options.width": 8, "text.max_tokens": 12, "text.dropout": 0.1}
MINE |= {"locking": "Lu", "optimizer.learning_rate": 0.01}


@pytest.fixture(scope="module", autouse=True)
def page():
    names = {}
    exec("\n".join(EXAMPLES), names)
    return names


def test_the_examples_are_short():
    assert len(EXAMPLES) == 6 and all(len(example.splitlines()) < 30 for example in EXAMPLES)


def test_the_users_parts_get_sharding_and_microbatches(toy):
    mine = MINE | {"locking": "uu"}
    whole, split = Setup(toy.config(**mine)), Setup(toy.config(fsdp=2, microbatch_size=2, **mine), devices=4)
    wanted = whole.gradients()
    assert wanted["text_head.gate.kernel"].shape == (8, 16) and np.abs(wanted["image.stem.kernel"]).max() > 0
    assert not split.state.weights["image.conv.kernel"].is_fully_replicated
    assert_close(split.gradients(), wanted)


def test_they_get_the_store_and_resuming_and_the_model_asks_for_their_code(toy, tmp_path, monkeypatch, capsys):
    with sqlite3.connect(tmp_path / "pairs.db") as database:
        database.execute("CREATE TABLE pairs (image, caption)")
        rows = [((toy.folder / name).read_bytes(), caption) for name, caption in toy.rows]
        database.executemany("INSERT INTO pairs VALUES (?, ?)", rows)
    mine, seen = toy.config(data__format="sqlite", **MINE), {}

    def train(workdir, *callbacks):
        return lit_jax.train(tmp_path / "pairs.db", mine, workdir=tmp_path / workdir, callbacks=callbacks)

    unbroken = train("unbroken", seen.__setitem__)
    assert 0 < seen[1]["violated"] <= 1 and list((tmp_path / "unbroken/store").glob("*.npy"))
    assert train("resumed", lambda step, _: step == 2).results["step"] < 6
    assert_close(train("resumed").weights, unbroken.weights)

    monkeypatch.delitem(registry.IMAGE_TOWERS, "convnet")
    with pytest.raises(lit_jax.InputError, match="image tower, 'convnet', needs code"):
        lit_jax.load(tmp_path / "unbroken")
    (tmp_path / "mine.py").write_text(EXAMPLES[2])
    encode = ["--mode=encode", f"--model={tmp_path}/unbroken", f"--source={toy.table}", f"--output={tmp_path}/x.npy"]
    assert main(encode) == 1 and "--import" in capsys.readouterr().err
    assert main([*encode, f"--import={tmp_path}/mine.py"]) == 0
    wanted = unbroken.encode_images(toy.folder / toy.rows[0][0])[0]
    np.testing.assert_allclose(np.load(tmp_path / "x.npy")[0], wanted, atol=2e-3)


def test_the_users_own_loop_learns(toy, page):
    model, (names, captions) = lit_jax.load(toy.model), zip(*toy.rows[:16:2], strict=True)
    images = [toy.folder / name for name in names]
    tuned = page["tune"](model, [(images, captions)] * 30, optax.adam(0.03))
    before, after = (
        np.trace(each.encode_images(images) @ each.encode_texts(captions).T)
        - (each.encode_images(images) @ each.encode_texts(captions).T).mean() * 8
        for each in (model, tuned)
    )
    assert after > before + 0.1 and tuned.digest("image") == model.digest("image")


@pytest.mark.parametrize(
    ("field", "known"),
    [
        ("loss.name", "distill, psd, regression, sigmoid, softmax, triplet"),
        ("image.head", "gated, joined, linear, mlp, none"),
        ("image.family", "convnet"),
        ("text.family", "bag_of_words, bert"),
        ("data.format", "sqlite"),
    ],
)
def test_an_unknown_name_lists_the_known_ones(field, known):
    with pytest.raises(lit_jax.InputError, match=f"named 'nothing'.*{known}"):
        config.build(config.defaults(), {field: "nothing"})


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (lambda spec, rngs: nnx.BatchNorm(spec.inputs, rngs=rngs), "layer.mean is not an nnx.Param"),
        (lambda spec, rngs: nnx.Linear(spec.inputs, 3, rngs=rngs), "returns 3 features"),
    ],
)
def test_a_module_that_cannot_work_is_refused(toy, monkeypatch, layer, words):
    class Faulty(nnx.Module):
        def __init__(self, spec, rngs):
            self.layer = layer(spec, rngs)

        def __call__(self, x):
            return self.layer(x)

    monkeypatch.setitem(registry.HEADS, "faulty", Faulty)
    with pytest.raises(lit_jax.InputError, match=words):
        build.Run(toy.config(text__head="faulty"))
