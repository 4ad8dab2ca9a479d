"""Models in the forms in which they are published, and with damaged settings. None of this needs PyTorch."""

import copy
import json
import random

import numpy as np
import pytest

from input_pipeline.errors import InputError
from lit_jax import formats
from lit_jax.formats import Bundle, model_folder, settings
from lit_jax.models import two_tower
from lit_jax.models.two_tower import HeadSpec, TwoTowerSpec
from tests import towers, toys

READABLE = sorted(path.parent.name for path in towers.CASES.glob("*/expected.json") if "japanese" not in str(path))
ODD = [None, True, 0, -1, 3, 1.5, 1e300, 10**40, float("nan"), "", "x", "\ud800", "../..", [], [0], [[1]], {}, {"a": 1}]


def load(name, folder, weights=True):
    return (formats.load_image_tower if name.startswith(("vit", "timm")) else formats.load_text_tower)(
        str(folder), weights
    )


def through_a_model_folder(tower, folder):
    toy = toys.model()
    image, text = (tower, toy.text) if isinstance(tower, formats.ImageTower) else (toy.image, tower)
    spec = TwoTowerSpec(image.spec, text.spec, *(HeadSpec("linear", x.spec.width, 4) for x in (image, text)))
    rest = {name: like for name, like in two_tower.shapes(spec).items() if not name.startswith(("image.", "text."))}
    weights = towers.random_weights(rest) | image.weights | text.weights
    model_folder.write(Bundle(spec, weights, image.preprocessing, text.tokenizer), folder)
    return folder


@pytest.mark.parametrize("name", READABLE)
def test_a_published_form_gives_its_own_librarys_features(tmp_path, name):
    case = json.loads((towers.CASES / name / "expected.json").read_text())
    first = load(name, towers.copy_case(name, tmp_path / "theirs"))
    for tower in first, load(name, through_a_model_folder(first, tmp_path / "ours")):
        if "texts" in case:
            features = towers.text_features(tower, case["texts"])
            assert (
                "ids" not in case["expected"] or towers.ids(tower.tokenizer, case["texts"]) == case["expected"]["ids"]
            )
        else:
            pixels = np.stack([tower.preprocessing(towers.CASES / name / file) for file in case["pictures"]])
            features = towers.features(tower, pixels)
        np.testing.assert_allclose(towers.unit(features), case["expected"]["embeddings"], atol=1e-4)


def test_a_tokenizer_that_needs_mecab_is_refused():
    with pytest.raises(InputError, match="tokenizer_class=BertJapaneseTokenizer"):
        formats.load_text_tower(str(towers.CASES / "japanese_bert/model"))


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("st_dense", "config.json"),
        ("st_dense", "tokenizer_config.json"),
        ("st_dense", "special_tokens_map.json"),
        ("st_dense", "sentence_bert_config.json"),
        ("st_dense", "config_sentence_transformers.json"),
        ("st_dense", "1_Pooling/config.json"),
        ("st_dense", "2_Dense/config.json"),
        ("vit_scalar_mean", "config.json"),
        ("vit_scalar_mean", "preprocessor_config.json"),
        ("vit_scalar_mean", "processor_config.json"),
        ("timm_saved_by_transformers", "config.json"),
    ],
)
def test_an_unknown_key_is_refused_by_name_unless_the_user_vouches_for_it(tmp_path, monkeypatch, name, file):
    folder = towers.copy_case(name, tmp_path / "model")
    spec = load(name, folder, False).spec
    towers.edit(folder / file, novelty=True)
    with pytest.raises(InputError, match=f"{file} has novelty=True.*{settings.IGNORE}=novelty"):
        load(name, folder, False)
    monkeypatch.setenv(settings.IGNORE, "other,novelty")
    assert load(name, folder, False).spec == spec


@pytest.mark.parametrize(
    ("name", "file", "change"),
    [
        ("st_dense", "config.json", {"auto_map": {"AutoModel": "own.Model"}}),
        ("st_dense", "config.json", {"position_embedding_type": "relative_key"}),
        ("st_dense", "config.json", {"num_hidden_layers": 10**9}),
        ("st_dense", "config.json", {"num_attention_heads": 5}),
        ("st_dense", "tokenizer_config.json", {"truncation_side": "left"}),
        ("st_dense", "1_Pooling/config.json", {"pooling_mode": "median"}),
        ("st_dense", "2_Dense/config.json", {"activation_function": "torch.nn.modules.activation.Mish"}),
        ("st_dense", "2_Dense/config.json", {"module_input_name": "token_embeddings"}),
        ("st_dense", "config_sentence_transformers.json", {"model_type": "SparseEncoder"}),
        ("st_dense", "config_sentence_transformers.json", {"default_prompt_name": "absent"}),
        ("added_tokens_json", "added_tokens.json", {"teal": 40}),
        ("clip_vocab_and_merges", "config.json", {"eos_token_id": 5}),
        ("vit_scalar_mean", "config.json", {"image_size": [32, 48]}),
        ("vit_scalar_mean", "preprocessor_config.json", {"do_resize": False}),
        ("vit_scalar_mean", "preprocessor_config.json", {"size": {"shortest_edge": 32}}),
        ("vit_scalar_mean", "preprocessor_config.json", {"image_std": 0}),
        ("vit_scalar_mean", "preprocessor_config.json", {"image_processor_type": "MobileViTImageProcessor"}),
    ],
    ids=str,
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, name, file, change):
    folder = towers.copy_case(name, tmp_path / "model")
    towers.edit(folder / file, **change)
    with pytest.raises(InputError, match=next(iter(change))):
        load(name, folder)


def test_an_unknown_module_is_refused_by_name(tmp_path):
    path = towers.copy_case("st_dense", tmp_path / "model") / "modules.json"
    path.write_text(path.read_text().replace("dense.Dense", "lstm.LSTM"))
    with pytest.raises(InputError, match="LSTM"):
        formats.load_text_tower(str(path.parent))


def damage(value, rng):
    """`value` with one of its parts, at any depth, removed or replaced."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.05:
        return rng.choice(ODD)
    value, key = copy.copy(value), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = damage(value[key], rng)
    return value


@pytest.mark.parametrize("name", READABLE)
def test_damaged_settings_give_a_tower_that_works_or_an_input_error(tmp_path, name):
    folder, rng, refused = towers.copy_case(name, tmp_path / "model"), random.Random(name), 0
    files = sorted(path for path in folder.rglob("*.*") if "safetensors" not in path.name)
    for _ in range(150):
        path = rng.choice(files)
        whole = path.read_bytes()
        if path.suffix == ".json" and rng.random() < 0.9:
            path.write_text(json.dumps(damage(json.loads(whole), rng)))
        else:
            path.write_bytes(rng.choice([b"[" * 100_000, b"", whole[: len(whole) // 2], rng.randbytes(99)]))
        try:
            tower = load(name, folder, weights=False)
        except InputError as error:
            refused += 1
            assert len(str(error).encode()) < 1000
        else:
            if isinstance(tower, formats.TextTower):
                assert tower.tokenizer(["A dot \N{DOG}", ""]).ids.max() < tower.tokenizer.vocabulary.size
            else:
                assert tower.preprocessing(toys.picture(0)).shape[2] == 3
                assert np.isfinite([tower.spec.mean, np.reciprocal(np.float32(tower.spec.std))]).all()
        path.write_bytes(whole)
    assert 30 < refused < 150


def test_a_huge_file_of_settings_is_refused_unread(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(1 << 32)
    with pytest.raises(InputError, match="over the limit"):
        formats.load_image_tower(str(tmp_path))
