import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import torch
import transformers

import lit_jax
from input_pipeline.errors import InputError
from input_pipeline.text.learn_vocabulary import learn_sentencepiece
from lit_jax import formats
from lit_jax.formats import layout, model_folder
from lit_jax.formats.huggingface import names
from lit_jax.models import two_tower
from lit_jax.models.layers import Compute
from lit_jax.training import run
from lit_jax.training.init import initial_model
from tests import towers, toys

TINY = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "layer_norm_eps": 1e-3}
TINY_RESNET = {"depths": [1, 2], "hidden_sizes": [32, 64], "embedding_size": 8}
TEXTS = ["A red cat.", "", "the very very grey lamp of a boat", "Ünïcode  猫", "dog"]
heavy, slow = pytest.mark.heavy, pytest.mark.slow


def save(model, folder):
    towers.disturb(model).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"size": 32, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]})
    )
    (folder / "vocab.txt").write_text("\n".join([*toys.model().tokenizer.vocabulary.pieces(), "[MASK]"]))
    return str(folder)


def their_image_features(model, pixels):
    kind = model.config.model_type
    resized = {"interpolate_pos_encoding": True} if kind in ("vit", "clip", "siglip") else {}
    output = getattr(model, "vision_model", model)(pixels, **resized)
    return (output.last_hidden_state[:, 0] if kind == "vit" else output.pooler_output).flatten(1).detach()


def check_image_tower(toy, name, size):
    tower, pixels = initial_model.image_tower(toy.config(image__init=name, image__size=size), None), towers.pixels(size)
    scaled = towers.for_torch(pixels, tower.spec.mean, tower.spec.std)
    theirs = their_image_features(transformers.AutoModel.from_pretrained(name), scaled)
    np.testing.assert_allclose(towers.features(tower, pixels), theirs, atol=1e-4)


def check_text_tower(name, tokenizer, pooling, texts=TEXTS, width=24, compute=Compute(), within=1e-4):  # noqa: B008
    """From raw text, packed on our side and padded on theirs. Gradients too."""
    tower, model = formats.load_text_tower(name), transformers.AutoModel.from_pretrained(name)
    model = model.encoder if "t5" in model.config.model_type else model
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")
    mask = inputs["attention_mask"]
    tokens = model(inputs["input_ids"], attention_mask=mask).last_hidden_state
    theirs = tokens[:, 0] if pooling == "first" else (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    text = towers.packed(tower.tokenizer(texts), width)
    assert len(text.ids) < len(texts)

    def features(table, weights):
        ours = two_tower.text_features(tower.spec, weights | {"text.tokens": table}, text, compute)
        return ours[:, 0].sum(), ours

    gradient, ours = jax.jit(jax.grad(features, has_aux=True))(tower.weights["text.tokens"], tower.weights)
    np.testing.assert_allclose(ours, theirs.detach(), atol=within)
    theirs[:, 0].sum().backward()
    table = model.get_input_embeddings()
    used = sorted(set(text.ids[text.caption >= 0].tolist()) - {table.padding_idx})  # PyTorch gives that no gradient
    wanted = table.weight.grad.numpy()[used]
    np.testing.assert_allclose(np.asarray(gradient)[used], wanted, atol=within * np.abs(wanted).max())


def check_whole_model(model, name, processor, texts):
    theirs = transformers.AutoModel.from_pretrained(name)
    with torch.no_grad():
        output = theirs(**processor(texts))
    images, texts = model.encode_images(towers.STRIPES), model.encode_texts(texts)
    np.testing.assert_allclose(images, output.image_embeds, atol=1e-4)
    np.testing.assert_allclose(texts, output.text_embeds, atol=1e-4)
    logits = model.scale * images @ texts.T + model.bundle.weights.get("logit_bias", 0)
    np.testing.assert_allclose(logits, output.logits_per_image, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "settings", "size"),
    [
        ("ViTModel", {"intermediate_size": 40}, 32),
        ("ViTForImageClassification", {"intermediate_size": 40, "hidden_act": "quick_gelu", "qkv_bias": False}, 56),
        ("Dinov2Model", {"hidden_act": "gelu_new"}, 27),
        ("Dinov2WithRegistersModel", {"use_swiglu_ffn": True}, 24),
        ("DINOv3ViTModel", {"num_register_tokens": 2, "use_gated_mlp": True, "intermediate_size": 40}, 40),
    ],
)
def test_random_vits_equal_transformers(toy, tmp_path, kind, settings, size):
    model = getattr(transformers, kind)
    check_image_tower(
        toy, save(model(model.config_class(image_size=32, patch_size=8, **TINY, **settings)), tmp_path), size
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ResNetForImageClassification", {}),
        pytest.param("ResNetModel", {"layer_type": "basic", "embedding_size": 32}, marks=heavy),
        ("BitForImageClassification", {"num_groups": 4}),
    ],
)
def test_random_resnets_equal_transformers(toy, tmp_path, kind, settings):
    model = getattr(transformers, kind)
    check_image_tower(toy, save(model(model.config_class(**TINY_RESNET | settings)), tmp_path), 30)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("BertForMaskedLM", {}),
        ("MPNetForMaskedLM", {}),
        pytest.param("XLMRobertaForMaskedLM", {"pad_token_id": 0, "type_vocab_size": 1}, marks=heavy),
    ],
)
def test_random_berts_equal_transformers(tmp_path, kind, settings):
    model = getattr(transformers, kind)
    name = save(model(model.config_class(vocab_size=300, intermediate_size=40, **TINY, **settings)), tmp_path)
    towers.edit(tmp_path / "tokenizer_config.json", tokenizer_class="BertTokenizer", unk_token="[MASK]")
    check_text_tower(name, transformers.BertTokenizer.from_pretrained(name), "first")


def test_a_random_modernbert_equals_transformers_when_scanned_and_recomputed(tmp_path):
    sizes = TINY | {"num_hidden_layers": 5, "intermediate_size": 40, "local_attention": 4, "pad_token_id": 0}
    name = save(transformers.ModernBertForMaskedLM(transformers.ModernBertConfig(vocab_size=300, **sizes)), tmp_path)
    check_text_tower(
        name, transformers.BertTokenizer.from_pretrained(name), "first", compute=Compute(remat=True, scan=True)
    )


@slow
def test_the_rotary_towers_train_at_another_size_and_come_back_from_the_model_folder(toy, tmp_path):
    sizes = TINY | {"num_hidden_layers": 4, "intermediate_size": 40}
    image = transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(patch_size=8, num_register_tokens=2, **sizes))
    text = transformers.ModernBertModel(transformers.ModernBertConfig(vocab_size=300, pad_token_id=0, **sizes))
    starts = {"image__init": save(image, tmp_path / "image"), "text__init": save(text, tmp_path / "text")}
    config = toy.config(**starts, image__size=16, text__prefix="a photo ", locking="UU", scan_layers=True, remat=True)
    run.train(config, tmp_path / "run")
    model = lit_jax.load(tmp_path / "run")
    start = (
        formats.load_image_tower(starts["image__init"]).weights | formats.load_text_tower(starts["text__init"]).weights
    )
    assert all(np.abs(model.bundle.weights[name] - x).max() > 0 for name, x in start.items())
    assert (model.bundle.preprocessing.size, model.bundle.tokenizer.framing.prefix) == (16, "a photo ")
    assert np.isfinite(model.encode_images(towers.STRIPES) @ model.encode_texts(TEXTS).T).all()


@pytest.mark.parametrize("kind", ["MT5ForConditionalGeneration", pytest.param("T5EncoderModel", marks=heavy)])
def test_random_t5_encoders_equal_transformers(tmp_path, kind):
    model, sizes = getattr(transformers, kind), {"d_model": 24, "d_kv": 5, "d_ff": 40, "num_layers": 2, "num_heads": 2}
    buckets = {"relative_attention_num_buckets": 16, "relative_attention_max_distance": 20}
    towers.disturb(model(model.config_class(vocab_size=200, **sizes, **buckets))).save_pretrained(tmp_path)
    (tmp_path / "spiece.model").write_bytes(learn_sentencepiece(TEXTS, 60).to_bytes())
    tokenizer = transformers.T5Tokenizer.from_pretrained(tmp_path, extra_ids=0)
    check_text_tower(str(tmp_path), tokenizer, "mean", [*TEXTS, "a grey dog " * 30], width=96)


@pytest.mark.parametrize("kind", ["Siglip", pytest.param("CLIP", marks=heavy)])
def test_random_whole_models_equal_transformers_and_go_back_unchanged(toy, tmp_path, kind):
    tower, folder = TINY | {"intermediate_size": 40}, tmp_path / "theirs"
    folder.mkdir()
    if kind == "Siglip":
        (folder / "spiece.model").write_bytes(learn_sentencepiece(TEXTS, 60).to_bytes())
        tokenizer = transformers.SiglipTokenizer(str(folder / "spiece.model"), model_input_names=["input_ids"])
        resizer = transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    else:
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        pieces = [*letters, *(letter + "</w>" for letter in letters), "ca", "<|startoftext|>", "<|endoftext|>"]
        tokenizer = transformers.CLIPTokenizer({piece: i for i, piece in enumerate(pieces)}, [("c", "a")])
        resizer = transformers.CLIPImageProcessorPil(size={"shortest_edge": 36}, crop_size=32)
    config = getattr(transformers, f"{kind}Config")(
        text_config=tower | {"vocab_size": 520, "max_position_embeddings": 16, "eos_token_id": tokenizer.eos_token_id},
        vision_config=tower | {"image_size": 32, "patch_size": 8},
        projection_dim=12,
    )
    for part in (towers.disturb(getattr(transformers, f"{kind}Model")(config)), tokenizer, resizer):
        part.save_pretrained(folder)

    def processor(texts):
        tokens = tokenizer(texts, padding="max_length", truncation=True, max_length=16, return_tensors="pt")
        return tokens | resizer(towers.STRIPES, return_tensors="pt")

    bundle = formats.load_model(str(folder))
    model_folder.write(bundle, tmp_path / "ours")  # which must keep the cleaning of texts
    check_whole_model(lit_jax.load(tmp_path / "ours"), folder, processor, [*TEXTS, "RED, (very) red!"])
    check_image_tower(toy, str(folder), 48)
    assert formats.load_text_tower(str(folder)).spec == bundle.spec.text
    np.testing.assert_equal(formats.load_text_tower(str(folder)).weights, bundle.text.weights)
    written = layout.write(bundle.weights, names.model_places(bundle.spec))
    np.testing.assert_equal(written, safetensors.numpy.load_file(folder / "model.safetensors"))


def test_a_real_dinov2_equals_transformers_at_another_size(toy):
    check_image_tower(toy, "facebook/dinov2-small", 112)


@slow
@pytest.mark.parametrize(
    "name",
    [
        "facebook/dinov2-small",
        "facebook/dinov2-with-registers-small",
        "google/vit-base-patch16-224",
        "microsoft/resnet-50",
    ],
)
def test_real_image_towers_equal_transformers_from_an_image(toy, name):
    tower = initial_model.image_tower(toy.config(image__init=name), None)
    pixels = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")(towers.STRIPES, return_tensors="pt")
    theirs = their_image_features(transformers.AutoModel.from_pretrained(name), pixels["pixel_values"])
    np.testing.assert_allclose(towers.features(tower, tower.preprocessing(towers.STRIPES)[None]), theirs, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "pooling"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "mean"),
        pytest.param("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "mean", marks=slow),
        pytest.param("google-bert/bert-base-uncased", "first", marks=slow),
        pytest.param("google-bert/bert-base-multilingual-cased", "first", marks=slow),
        pytest.param("FacebookAI/xlm-roberta-base", "first", marks=slow),
        pytest.param("distilbert/distilbert-base-uncased", "first", marks=slow),
        pytest.param("sentence-transformers/all-mpnet-base-v2", "mean", marks=slow),
        pytest.param("answerdotai/ModernBERT-base", "first", marks=slow),
        pytest.param("google-t5/t5-small", "mean", marks=slow),
        pytest.param("google/flan-t5-small", "mean", marks=slow),
    ],
)
def test_real_text_towers_equal_transformers(name, pooling):
    texts = [*TEXTS, "Ein Hund läuft über die Straße.", "一只狗在草地上跑", "a dog runs on wet grass " * 20]
    within = 1e-3 if "ModernBERT" in name else 1e-4  # padding alone moves Transformers' own features of "dog" by 2e-4
    check_text_tower(name, transformers.AutoTokenizer.from_pretrained(name), pooling, texts, 64, within=within)


@slow
@pytest.mark.parametrize("name", ["google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"])
def test_real_siglips_equal_transformers(name):
    both = transformers.AutoProcessor.from_pretrained(name, backend="pil")

    def processor(texts):
        texts = [text.lower() for text in texts] if "siglip2" in name else texts  # as its documentation asks
        return both(towers.STRIPES, texts, padding="max_length", truncation=True, max_length=64, return_tensors="pt")

    check_whole_model(lit_jax.load(name), name, processor, [*TEXTS, "It's 3.5 km_h!", "word " * 99])


def test_missing_unused_misshapen_and_pickled_weights_are_refused(tmp_path):
    name = save(transformers.Dinov2Model(transformers.Dinov2Config(image_size=32, patch_size=8, **TINY)), tmp_path)
    weights = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    weights["extra.bias"] = weights.pop("layernorm.bias")
    safetensors.numpy.save_file(weights | {"layernorm.weight": np.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"layernorm.bias is missing; extra.bias is not used; layernorm.weight has"):
        formats.load_image_tower(name)
    with pytest.raises(InputError, match="model_type=dinov2"):
        formats.load_text_tower(name)
    with pytest.raises(InputError, match="not a lit_jax model"):
        formats.load_model(name)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="never opened"):
        formats.load_image_tower(name)
    assert formats.load_image_tower(name, weights=False).spec.width == 24


def test_a_variant_whose_weights_would_fit_is_refused(tmp_path):
    name = save(
        transformers.ResNetModel(transformers.ResNetConfig(**TINY_RESNET, downsample_in_bottleneck=True)), tmp_path
    )
    with pytest.raises(InputError, match="downsample_in_bottleneck=True"):
        formats.load_image_tower(name)
