"""Heads over two locked towers: taps, the caption store, the closed form and anchors."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.special
from sklearn.cross_decomposition import CCA
from sklearn.linear_model import Ridge

import lit_jax
from input_pipeline.embeddings import store
from input_pipeline.errors import InputError
from input_pipeline.text import packing
from lit_jax import config as configs
from lit_jax.formats import export
from lit_jax.model import Model
from lit_jax.models import two_tower
from lit_jax.models.layers import Compute
from lit_jax.models.taps import Taps
from lit_jax.modes import dedup
from lit_jax.modes import export as export_mode
from lit_jax.training import build, run
from lit_jax.training.init import closed_form
from tests import exported, toys
from tests.training.steps import Setup, assert_close

JOINED = {"locking": "LL", "image.head": "joined", "text.head": "joined", "embed_dim": 16, "head_init": "closed_form"}
JOINED |= {"image.feature_blocks": (1,), "text.feature_blocks": (0,), "image.anchor_blocks": 2, "text.anchor_blocks": 2}


def related(seed, images=60, a=7, b=5):
    rng = np.random.default_rng(seed)
    x, image = rng.normal(3, 1, (images, a)), np.sort(np.r_[:images, rng.integers(images, size=2 * images)])
    return x, x[image] @ rng.normal(size=(a, b)) + 2 * rng.normal(size=(len(image), b)), image


def moments_of(x, y, image, cut=25):
    moments, at = closed_form.Moments(x.shape[1], y.shape[1]), np.searchsorted(image, cut)
    moments.add(x[:cut], y[:at], image[:at])
    moments.add(x[cut:], y[at:], image[at:] - cut)
    return moments


@pytest.mark.parametrize("seed", range(3))
def test_the_streamed_closed_form_gives_the_logits_of_the_dense_formula(seed):
    x, y, image = related(seed)
    a, b = (z - z.mean(0) for z in (x[image], y))
    covariances = [z.T @ z / len(z) for z in (a, b)]
    white = [scipy.linalg.inv(scipy.linalg.sqrtm(c + 0.3 * np.trace(c) / len(c) * np.eye(len(c)))) for c in covariances]
    u, s, v = np.linalg.svd(white[0] @ a.T @ b @ white[1] / len(a))
    wanted = (a @ white[0] @ u[:, :3] * s[:3]) @ (b @ white[1] @ v[:3].T * s[:3]).T
    first, second = closed_form.canonical(moments_of(x, y, image), 3, 0.3)
    np.testing.assert_allclose(
        (x[image] @ first.kernel + first.bias) @ (y @ second.kernel + second.bias).T, wanted, atol=1e-4
    )


def test_without_a_ridge_the_closed_form_is_scikit_learns():
    x, y, image = related(0)
    theirs = CCA(2, tol=1e-12, max_iter=5000).fit_transform(x[image], y)
    heads = closed_form.canonical(moments_of(x, y, image), 9, 1e-9)
    for z, head, their in zip((x[image], y), heads, theirs, strict=True):
        assert abs(np.corrcoef(z @ head.kernel[:, 0], their[:, 0])[0, 1]) == pytest.approx(1, abs=1e-5)
        assert head.kernel.shape[1] == 9 and not head.kernel[:, 5:].any()


@pytest.mark.parametrize("bias", [True, False])
def test_one_head_alone_is_a_ridge_regression(bias):
    x, y, image = related(1)
    moments, variance = moments_of(x, y, image), np.mean((y - y.mean(0) * bias) ** 2)
    head = closed_form.regression(moments, moments.text, moments.image, 0.3, bias)
    theirs = Ridge(0.3 * variance * len(y), fit_intercept=bias).fit(y, x[image])
    np.testing.assert_allclose(y @ head.kernel + head.bias, theirs.predict(y), atol=1e-4)


def test_a_tap_gives_what_a_tower_that_ends_there_pools():
    model, pixels = toys.model(), np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), np.uint8)

    def features(depth=2, **changes):
        spec = model.spec.image
        spec = dataclasses.replace(spec, encoder=dataclasses.replace(spec.encoder, depth=depth), **changes)
        return np.asarray(two_tower.image_features(spec, model.weights, pixels, Compute()))

    tapped = features(taps=Taps((1, 2), 5))
    wanted = np.hstack([features(depth, pooling=pooling) for pooling in ("first", "mean") for depth in (1, 2)])
    np.testing.assert_allclose(tapped[:, :64], wanted, atol=1e-5)
    tokens = tapped[:, 64:].reshape(3, 5, 16)
    np.testing.assert_allclose(
        np.hstack([tokens[:, 0], tokens[:, 1:].mean(1)]), wanted[:, np.r_[16:32, 48:64]], atol=1e-5
    )


def test_a_captions_tokens_do_not_depend_on_packing_and_end_in_zeros():
    model = toys.model()
    spec, tokens = (
        dataclasses.replace(model.spec.text, taps=Taps((0, 1), 12)),
        model.tokenizer(["a red cat", "dog", "a"]),
    )
    starts = packing.place(tokens.lengths, 12)[None]
    layouts = packing.one_to_a_row(tokens, 12), packing.pack_parts(tokens, starts, packing.Shape(rows=2, width=12))
    apart, packed = (np.asarray(two_tower.text_features(spec, model.weights, x, Compute())) for x in layouts)
    np.testing.assert_allclose(packed, apart, atol=1e-5)
    each = apart[:, 32:].reshape(3, 12, 16)
    np.testing.assert_array_equal(each.any(axis=2).sum(axis=1), tokens.lengths)
    plain = two_tower.text_features(model.spec.text, model.weights, layouts[0], Compute())
    np.testing.assert_allclose(each.sum(axis=1) / tokens.lengths[:, None], plain, atol=1e-5)


@pytest.fixture(scope="module")
def trained(toy, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("joined")
    config = toy.config(data__eval=toy.table, steps=20, least_aligned=3, optimizer__learning_rate=1e-2, **JOINED)
    return config, workdir, run.train(config, workdir, toys.mesh(1))


def test_a_joined_head_is_its_formula(trained):
    model = lit_jax.load(trained[1])
    w = {name.removeprefix("text_head."): np.float64(x) for name, x in model.bundle.weights.items()}
    (features,) = model.run_text_tower(["a very red cat"])

    def unit(x):
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    parts, tokens = [0.8**0.5 * unit(features[:32] @ w["matrix"] + w["shift"])], features[32:].reshape(12, 2, 16)[:6]
    for block in range(2):
        cosines = unit(tokens[:, block] - w["mean_token"].reshape(2, 16)[block]) @ unit(w["anchors"][block]).T
        pooled = (scipy.special.softmax(cosines / 0.03, axis=0) * cosines).sum(axis=0)
        parts.append(unit(pooled - w["offset"].reshape(2, -1)[block]))
    wanted = unit(np.concatenate(parts))
    np.testing.assert_allclose(model.encode_texts("a very red cat")[0], wanted, atol=1e-5)


def test_only_the_anchors_train_and_the_loaded_model_scores_as_the_stored_one(toy, trained, tmp_path):
    config, workdir, results = trained
    run.train(configs.build(config, {"steps": 0, "data.store": workdir / "store"}), tmp_path, toys.mesh(1))
    start, end = (lit_jax.load(folder).bundle.weights for folder in (tmp_path, workdir))
    moved = {name.split(".")[-1] for name in end if not np.array_equal(start[name], end[name])}
    assert moved == {"anchors", "offset", "log_scale"} and start["image_head.mean_token"].any()
    assert results["scores"]["validation_loss"] < results["scores_before"]["validation_loss"]
    live = lit_jax.evaluate(lit_jax.load(workdir), pairs=toy.table, include_trained=True).scores
    assert live["validation_loss"] == pytest.approx(results["scores"]["validation_loss"], abs=0.02)
    assert_close(export_mode.at_step(workdir, "latest")[0].weights, end)


def test_another_fit_on_a_filled_store_runs_no_tower(trained, tmp_path, monkeypatch):
    config, workdir, _ = trained
    for tower in ("image_features", "text_features"):
        monkeypatch.setattr(f"lit_jax.inference.encoders.{tower}", None)
        monkeypatch.setattr(two_tower, tower, None)
    config = configs.build(config, {"data.store": workdir / "store", "steps": 2, "seed": 1, "loss.name": "psd"})
    assert run.train(config, tmp_path, toys.mesh(2))["step"] == 2


@pytest.mark.parametrize("format", ["onnx", "stablehlo"])
def test_graph_exports_hold_joined_heads(trained, tmp_path, format):
    model, paths = lit_jax.load(trained[1]).bundle, exported.images(tmp_path)
    export.export(model, format, tmp_path / "out")
    wanted = exported.embed(model, paths, exported.TEXTS)
    assert exported.largest_difference(exported.consumer(format, tmp_path / "out"), paths, wanted) < 1e-4


@pytest.mark.parametrize("loss", ["psd", "sigmoid", "distill"])
def test_gradients_from_stores_on_a_mesh_equal_the_dense_formula_from_pixels(toy, tmp_path, loss):
    anchors = {"locking": "LL", "image.head": "anchors", "text.head": "anchors", "loss.name": loss, "batch_size": 32}
    config = toy.config(data__store_dtype="float32", fsdp=2, **anchors)
    stored = Setup(config, 8, tmp_path)
    assert isinstance(stored.host_batch.student.text, np.ndarray) and not stored.frozen.locked
    assert_close(stored.gradients(), Setup(config).dense_gradients(), 1e-4)


def test_the_closed_form_starts_a_linear_head_whose_tower_trains(toy, tmp_path):
    fitted = build.Run(toy.config(head_init="closed_form", head_bias=True), toys.mesh(1))
    model, (names, captions) = fitted.model(fitted.trained), zip(*toy.rows, strict=True)
    texts = Model.run_text_tower(model, captions).astype(float)
    pixels = model.preprocess([toy.folder / name for name in names])
    images = two_tower.image_features(model.bundle.spec.image, model.bundle.weights, pixels, Compute())
    theirs = Ridge(1.2 * 16 / 32 * texts.var(axis=0).mean() * len(texts)).fit(texts, jax.device_get(images))
    fitted.fit_heads()
    np.testing.assert_allclose(fitted.trained["text_head.out.kernel"], theirs.coef_.T, atol=1e-3)


def test_going_on_from_a_model_keeps_its_heads_and_no_steps_need_no_whole_batch(trained, tmp_path):
    config, workdir, _ = trained
    changes = {
        "init": workdir / "model",
        "steps": 0,
        "batch_size": 256,
        "head_ridge": 9.0,
        "eval.include_trained": True,
    }
    run.train(configs.build(config, changes), tmp_path, toys.mesh(1))
    assert_close(*(lit_jax.load(folder).bundle.weights for folder in (tmp_path, workdir)))


def test_dedup_compares_the_pooled_features_of_a_run_with_tokens(toy, tmp_path):
    dedup.run(toy.config(data__eval=toy.table, **JOINED), tmp_path)
    assert {np.load(shard).shape[1] for shard in tmp_path.glob("*/*.embeddings.npy")} == {16}
    assert not (tmp_path / "store").exists()


def test_without_room_for_tokens_a_run_stops_at_once_and_goes_on_when_there_is_room(toy, tmp_path, monkeypatch):
    config = toy.config(**JOINED)
    with monkeypatch.context() as patch:
        patch.setattr(store, "free_space", lambda path: 20_000)
        with pytest.raises(InputError, match=r"data\.store.*lit_fast:closed_form"):
            run.train(config, tmp_path, toys.mesh(1))
    assert not list(tmp_path.rglob("*.npy"))
    run.train(config, tmp_path, toys.mesh(1))
    assert lit_jax.load(tmp_path).bundle.spec.text_head.kind == "joined"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image.head": "anchors"}, "the same on both"),
        ({"image.feature_blocks": (3,)}, "has 2 blocks"),
        ({"head_init": "closed_form", "text.head": "mlp"}, "fits linear heads"),
    ],
)
def test_heads_that_cannot_work_are_refused_at_once(toy, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        run.train(toy.config(**changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()
