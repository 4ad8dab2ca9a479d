"""Adapting a published model, against dense float64 formulas."""

import dataclasses

import numpy as np
import pytest
import scipy.linalg

import lit_jax
from input_pipeline.errors import InputError
from lit_jax import config as configs
from lit_jax.config import AdaptConfig
from lit_jax.formats import model_folder
from lit_jax.models import two_tower
from lit_jax.training import adaptation, build
from lit_jax.workdir import Workdir
from tests import toys


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def fitted(toy, tmp_path_factory):
    """A run whose text head has a bias, with its heads fitted, and the published embeddings of its pairs."""
    folder, plain = tmp_path_factory.mktemp("adapt"), toys.model()
    spec = dataclasses.replace(plain.spec, text_head=two_tower.HeadSpec("linear", 16, 16, bias=True))
    weights = plain.weights | {"text_head.out.bias": np.linspace(-1, 1, 16, dtype=np.float32)}
    model_folder.write(dataclasses.replace(plain, spec=spec, weights=weights), folder / "published")
    changes = {"init": folder / "published", "data.train": toy.table, "batch_size": 16, "data.store_dtype": "float32"}
    run = build.Run(configs.build(configs.recipe("adapt"), changes), toys.mesh(1), Workdir(folder / "run"))
    run.precompute()
    run.fit_heads()
    inputs = [toy.folder / name for name, _ in toy.rows], [caption for _, caption in toy.rows]
    return run, inputs, embed(lit_jax.load(folder / "published"), inputs)


def embed(model, inputs):
    return model.encode_images(inputs[0]).astype(float), model.encode_texts(inputs[1]).astype(float)


def centred(x):
    direction = unit(x.mean(axis=0))
    return x - np.outer(x @ direction, direction)


def test_without_a_strength_it_is_the_published_model_and_with_one_it_is_centred(fitted):
    run, inputs, published = fitted
    np.testing.assert_allclose(embed(run.model(run.trained, AdaptConfig()), inputs), published, atol=1e-5)
    ours = embed(run.model(run.trained, AdaptConfig(strength=1, closed_form=0)), inputs)
    np.testing.assert_allclose(ours, [unit(centred(side)) for side in published], atol=1e-4)


def test_the_cosines_are_those_of_the_residual_beside_a_generalised_eigenproblem(fitted):
    run, inputs, published = fitted
    residuals = np.random.default_rng(0).normal(0, 0.1, (2, 16, 16)).astype(np.float32)
    trained = run.trained | {"image_head.residual": residuals[0], "text_head.residual": residuals[1]}
    ours = embed(run.model(trained, AdaptConfig(strength=1, closed_form=0.3)), inputs)

    x, y = map(centred, published)
    xx, yy = (c + adaptation.RIDGE * np.trace(c) / 16 * np.eye(16) for c in (x.T @ x, y.T @ y))
    both = np.block([[np.zeros((16, 16)), x.T @ y], [y.T @ x, np.zeros((16, 16))]])
    correlations, directions = scipy.linalg.eigh(both, scipy.linalg.block_diag(xx, yy), subset_by_index=[16, 31])
    matrices = np.split(directions * np.abs(correlations) ** adaptation.POWER, 2)
    wanted = []
    for side, residual, matrix in zip((x, y), residuals, matrices, strict=True):
        closed_form = side @ matrix * np.linalg.norm(side) / np.linalg.norm(side @ matrix)
        wanted.append(unit(np.hstack([0.7**0.5 * (side + side @ residual), 0.3**0.5 * closed_form])))
    np.testing.assert_allclose(ours[0] @ ours[1].T, wanted[0] @ wanted[1].T, atol=2e-3)


def test_the_head_that_trains_is_the_one_that_is_saved(fitted):
    run, inputs, _ = fitted
    trained = run.trained | {"text_head.residual": np.random.default_rng(1).normal(0, 0.3, (16, 16)).astype(np.float32)}
    saved = run.model(trained, AdaptConfig(strength=1, closed_form=0))
    in_training = two_tower.project(run.start.spec, run.locked | trained, "text", saved.run_text_tower(inputs[1]))
    np.testing.assert_allclose(saved.encode_texts(inputs[1]), in_training, atol=1e-4)


def test_a_lower_strength_stays_nearer_to_the_published_model(fitted):
    run, inputs, published = fitted
    distances = []
    for strength in 0.01, 0.3, 1:
        images, texts = embed(run.model(run.trained, AdaptConfig(strength)), inputs)
        distances.append(np.abs(images @ texts.T - published[0] @ published[1].T).mean())
    assert distances == sorted(distances) and distances[0] < 0.02


def test_the_recipe_trains_only_the_residuals_and_compares_with_the_published_model(toy, tmp_path):
    changes = {"init": toy.model, "steps": 4, "batch_size": 16, "data.eval_share": 0.3}
    model = lit_jax.train(toy.table, "adapt", None, tmp_path, changes)
    towers = [name for name in toys.model().weights if name.startswith(("image.", "text."))]
    assert all(np.array_equal(model.bundle.weights[name], toys.model().weights[name]) for name in towers[::7])
    published = lit_jax.evaluate(lit_jax.load(toy.model), pairs=tmp_path / "held_out.jsonl").scores
    assert model.results["scores_before"] == pytest.approx(published, abs=0.01)
    assert model.bundle.spec.image_head == two_tower.HeadSpec("linear", 16, 32)


@pytest.mark.parametrize(("width", "outputs"), [(768, 896), (960, 1024), (1152, 1152)])
def test_the_closed_form_makes_no_model_wider_than_1024(width, outputs):
    shapes = two_tower.part_shapes("text_head", two_tower.HeadSpec("adapting", width, width))
    assert width + sum(shape.shape[1] for name, shape in shapes.items() if "closed_form" in name) == outputs


def test_adapting_needs_a_model():
    with pytest.raises(InputError, match=r"--config\.init"):
        configs.build(configs.defaults(), {"adapt.strength": 1})
