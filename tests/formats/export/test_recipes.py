"""Every shipped recipe's model, as a spec without weights, against the formats for PyTorch."""

import dataclasses

import numpy as np
import pytest

from input_pipeline.errors import InputError
from input_pipeline.images.decoding import Preprocessing
from input_pipeline.text.tokenizer import Tokenizer
from lit_jax import config as configs
from lit_jax import formats
from lit_jax.config import checks
from lit_jax.formats import Bundle, ImageTower, TextTower
from lit_jax.formats.export.exporter import PYTORCH, can_hold, export
from lit_jax.models import two_tower
from lit_jax.training import adaptation
from lit_jax.training.init import initial_model
from tests import exported

# auto only runs other recipes, and those of --mode=teach take their image tower from the teacher.
WHOLE_MODELS = sorted(configs.shipped_recipes().keys() - {"auto", "new_language", "query_encoder"})
# Their heads and features are ones that only a graph holds.
NEED_A_GRAPH = ("lit_fast", "quickstart", "quickstart_fast")


@pytest.fixture
def no_downloads(monkeypatch):
    """Tiny towers of the architectures, poolings and preprocessing of those that the recipes name."""
    dinov2, vit, bert = (exported.MODELS[name]() for name in ("dinov2", "vit", "dinov2 and bert"))

    def image(name, weights):
        if "dinov2" in name:
            return ImageTower(dinov2.spec.image, {}, Preprocessing(224, "crop", "bicubic", 0.875))
        assert "vit" in name, f"The recipe names no image tower that we know, but {name}."
        return ImageTower(vit.spec.image, {}, Preprocessing(224))

    def text(name, weights):
        assert "MiniLM" in name or "bert" in name, f"The recipe names no text tower that we know, but {name}."
        model = dinov2 if "MiniLM" in name else bert
        return TextTower(dataclasses.replace(model.spec.text, positions=512), {}, model.tokenizer)

    monkeypatch.setattr(formats, "load_image_tower", image)
    monkeypatch.setattr(formats, "load_text_tower", text)
    monkeypatch.setattr(formats, "load_vocabulary", lambda name: exported.text_tower("clip")[1].vocabulary)
    monkeypatch.setattr(formats, "load_model", lambda name, weights: exported.MODELS["clip"]())


@pytest.mark.parametrize("name", WHOLE_MODELS)
def test_a_recipes_model_reaches_pytorch_or_the_message_says_what_to_change(name, no_downloads, toy, tmp_path):
    one_source = {"data.train": str(toy.table), "data.weights": (), "data.yfcc": None, "data.alternate": False}
    config = checks.as_planned(configs.build(configs.recipe(name), one_source))
    spec, preprocessing, framing = initial_model.outline(config)
    vocabulary = exported.text_tower("bert")[1].vocabulary
    model = Bundle(spec, {}, preprocessing, Tokenizer(vocabulary, framing))
    if config.adapt.strength:  # its heads are linear once it has finished
        weights = {name: np.zeros(x.shape) for name, x in two_tower.shapes(spec).items() if "_head." in name}
        weights |= {"log_scale": 0.0, "published_log_scale": 0.0}
        model = adaptation.multiplied_out(dataclasses.replace(model, weights=weights), config.adapt)
    able = [format for format in PYTORCH if can_hold(format, model)]
    if name in ("lit_small", "lit_multilingual"):
        assert able == ["open_clip", "sentence_transformers"]
    assert bool(able) != (name in NEED_A_GRAPH)
    for format in () if able else PYTORCH:
        with pytest.raises(InputError, match=r"onnx\. For PyTorch, train with .*lit_small"):
            export(model, format, tmp_path / "out")
