"""What a release wrote opens in every later one. The files in released/ are never regenerated: add new ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lit_jax
from lit_jax.training import precompute, run
from tests import toys

RELEASED = sorted((Path(__file__).parent / "released").iterdir())


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
def test_a_released_model_store_and_checkpoint_open_whole(toy, tmp_path, folder):
    wanted, workdir = json.loads((folder / "expected.json").read_text()), shutil.copytree(folder, tmp_path / "run")
    model = lit_jax.load(workdir / "model")
    np.testing.assert_allclose(model.encode_texts("a red cat")[0], wanted["text"], atol=1e-5)
    np.testing.assert_allclose(model.encode_images(toys.picture(0))[0], wanted["image"], atol=1e-5)

    config = toy.config(image__init=folder / "model", text__init=folder / "model", **wanted["config"])
    store = precompute.open_store(config.data, config.augment, config.locking, workdir, model.bundle.image)
    stored = model.project("image", store.read(store.find(np.array([wanted["identity"]], np.uint64))))
    np.testing.assert_allclose(stored[0], wanted["image"], atol=1e-3)

    # The folder holds the checkpoint of step 3 of 6, so this resumes it.
    assert run.train(config, workdir, toys.mesh(1))["loss"] == pytest.approx(wanted["last_loss"], rel=1e-3)
    assert (workdir / "metrics.jsonl").read_text().startswith((folder / "metrics.jsonl").read_text())
