"""Tiny models with each setting changed in turn, against the library that wrote them."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from input_pipeline.errors import InputError
from input_pipeline.text.learn_vocabulary import learn_sentencepiece
from lit_jax import formats
from tests import towers

heavy, slow = pytest.mark.heavy, pytest.mark.slow
TEXTS = ["A White dot on Red.", "", " two  blue squares ", "a téal 猫dot, snowboard <thing> Teal", "one bar " * 5]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
IMAGE, TEXT = SIZES | {"image_size": 16, "patch_size": 8}, SIZES | {"vocab_size": 30, "max_position_embeddings": 40}
DINO = {key: value for key, value in IMAGE.items() if key != "intermediate_size"}
STAGES = {"depths": [1, 1], "hidden_sizes": [32, 64], "embedding_size": 8}
ARCHITECTURES = {
    "ModernBertModel": TEXT | {"local_attention": 4, "pad_token_id": 0},
    # The rest are slow.
    "DINOv3ViTModel": IMAGE,
    "DistilBertModel": {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24, "vocab_size": 30},
    "MPNetModel": TEXT,
    "BertModel": TEXT,
    "RobertaModel": TEXT | {"pad_token_id": 0},
    "T5EncoderModel": {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": 30},
    "ViTModel": IMAGE,
    "Dinov2Model": DINO,
    "Dinov2WithRegistersModel": DINO,
    "CLIPVisionModel": IMAGE,
    "SiglipVisionModel": IMAGE,
    "ResNetModel": STAGES,
    "BitModel": STAGES | {"num_groups": 2},
}
OTHERWISE = {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {"full_attention": {"rope_theta": 3.0}, "sliding_attention": {"rope_theta": 7.0}},
    "layer_type": "basic",
    "feed_forward_proj": "gated-silu",
    "pad_token_id": 4,
}


def other_value(key, value):
    if key in OTHERWISE or isinstance(value, bool):
        return OTHERWISE.get(key, not value)
    if isinstance(value, int | float):
        return value * 2 if isinstance(value, int) else 0.1 if value < 0.1 else value / 2
    return "silu" if "act" in key else None


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=heavy if place < 1 else slow) for place, kind in enumerate(ARCHITECTURES)]
)
def test_each_key_of_config_json_is_followed_or_refused_by_name(tmp_path, kind):
    architecture, folder = getattr(transformers, kind), towers.copy_case("do_lower_case_overrides", tmp_path / "model")
    towers.edit(folder / "preprocessor_config.json", do_normalize=False)
    towers.edit(folder / "tokenizer_config.json", unk_token="[MASK]" if kind == "MPNetModel" else "[UNK]")  # not id 1
    architecture.config_class(**ARCHITECTURES[kind]).save_pretrained(folder)
    usual, followed = json.loads((folder / "config.json").read_text()), 0
    for key, value in usual.items():
        if (value := other_value(key, value)) is None:
            continue
        try:
            model = towers.disturb(architecture(architecture.config_class.from_dict(usual | {key: value})))
            model.save_pretrained(folder)
        except Exception:  # Transformers refuses this value too
            continue
        try:
            tower = (formats.load_text_tower if "vocab_size" in usual else formats.load_image_tower)(str(folder))
        except InputError as error:
            assert f"{key}=" in str(error)
            continue
        if "vocab_size" in usual:
            ours = towers.text_features(tower, TEXTS)
            tokens = [model(torch.tensor([ids])).last_hidden_state[0] for ids in towers.ids(tower.tokenizer, TEXTS)]
            theirs = torch.stack([x.mean(0) if "T5" in kind else x[0] for x in tokens])
        else:
            pixels = towers.pixels(getattr(tower.spec, "size", 16))
            ours, output = towers.features(tower, pixels), model(towers.for_torch(pixels, 0, 1))
            theirs = output.last_hidden_state[:, 0] if kind == "ViTModel" else output.pooler_output
            theirs = output.last_hidden_state.mean(1) if theirs is None else theirs.flatten(1)
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4, err_msg=key)
        followed += 1
    assert followed >= 1 + 5 * ("depths" not in usual)


PROCESSOR_CHANGES = [
    {},
    *({"size": size} for size in (40, [40, 40], {"height": 40, "width": 40}, {"shortest_edge": 40}, 400)),
    *({"do_center_crop": True, "crop_size": 32, "size": size} for size in (41, [45, 36], {"shortest_edge": 29})),
    *({"resample": number} for number in range(6)),
    {"do_center_crop": False},
    {"do_center_crop": None, "size": [32, 32]},
    {"do_center_crop": True, "crop_size": [32, 32]},
    {"do_rescale": False},
    {"do_rescale": None, "do_normalize": None},
    {"rescale_factor": 1 / 127.5},
    {"do_normalize": False},
    {"image_mean": 0.4, "image_std": 0.2},
    {"image_mean": [0.1, 0.2, 0.3], "image_std": [1, 2, 3]},
    {"size": 40, "crop_pct": 0.7},
    {"do_pad": True, "do_convert_rgb": False},
]


@pytest.mark.parametrize("kind", ["ViT", "DeiT", "Beit", "Bit", "CLIP", "ConvNext", "Siglip"])
def test_each_setting_of_an_image_processor_is_followed_or_refused_by_name(tmp_path, kind):
    folder, followed = towers.copy_case("vit_scalar_mean", tmp_path / "model"), 0
    image = towers.STRIPES.crop((0, 0, 91, 60))
    for change in PROCESSOR_CHANGES:
        settings = change | {"image_processor_type": f"{kind}ImageProcessor"}
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
        try:
            tower = formats.load_image_tower(str(folder), weights=False)
        except InputError as error:
            assert any(key in str(error) for key in change)
            continue
        theirs = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(folder)(image).pixel_values[0]
        ours = towers.for_torch(tower.preprocessing(image)[None], tower.spec.mean, tower.spec.std)[0]
        np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=1e-5, err_msg=str(change))
        followed += 1
    assert followed > len(PROCESSOR_CHANGES) * 2 // 3


def tokenizer_changes(size):
    """Files to change. `size` is the first free id."""
    config, word = "tokenizer_config.json", {"content": "snowboard", "special": False, "normalized": True}
    return [
        {},
        *({config: {key: value}} for key in ("do_lower_case", "add_prefix_space") for value in (True, False)),
        {config: {"strip_accents": False}},
        {config: {"do_lower_case": False, "strip_accents": True}},
        {config: {"tokenize_chinese_chars": False, "do_basic_tokenize": False, "never_split": ["dot,"]}},
        {config: {"model_max_length": 7}},
        {config: {"added_tokens_decoder": {size: word, size + 1: word | {"content": "ot", "single_word": True}}}},
        {config: {"added_tokens_decoder": {size: {"content": "<thing>", "special": True, "lstrip": True}}}},
        {"added_tokens.json": {"teal": size + 1, "snowboard": size}},
        {"added_tokens.json": {"<thing>": size}, "special_tokens_map.json": {"extra_special_tokens": ["<thing>"]}},
    ]


def write_vocabulary(folder, kind):
    """The files of a tokenizer class that are not tokenizer.json."""
    words = "a A white White dot on red Red . , two blue square ##s one bar teal téal 猫 ##dot"
    if kind in ("Bert", "DistilBert", "MPNet"):
        special = "<s> <pad> </s> [UNK] <mask>" if kind == "MPNet" else "[PAD] [UNK] [CLS] [SEP] [MASK]"
        (folder / "vocab.txt").write_text("\n".join(f"{special} {words}".replace(" teal", "").split()))
    elif kind in ("Roberta", "CLIP"):
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|startoftext|>", "<|endoftext|>"]
        tokens = [*special, *letters, *(letter + "</w>" for letter in letters), "do", "Ġdo"]
        (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
        (folder / "merges.txt").write_text("#version: 0.2\nd o\nĠ do\n")
    else:
        name = "spiece.model" if kind == "T5" else "sentencepiece.bpe.model"
        (folder / name).write_bytes(learn_sentencepiece(TEXTS, 60).to_bytes())


@pytest.mark.parametrize("with_json", [False, True], ids=["own files", "tokenizer.json"])
@pytest.mark.parametrize("kind", ["Bert", "DistilBert", "MPNet", "Roberta", "CLIP", "XLMRoberta", "T5"])
def test_each_setting_of_a_tokenizer_is_followed(tmp_path, kind, with_json):
    write_vocabulary(tmp_path, kind)
    towers.edit(tmp_path / "config.json", model_type="bert")
    usual = {"tokenizer_class": f"{kind}Tokenizer", "model_max_length": 64}
    towers.edit(tmp_path / "tokenizer_config.json", **usual)
    plain = transformers.AutoTokenizer.from_pretrained(tmp_path)
    if with_json:
        plain.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    for change in tokenizer_changes(len(plain)):
        for file, values in change.items():
            towers.edit(tmp_path / file, **values)
        theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS, truncation=True).input_ids
        assert towers.ids(formats.load_text_tower(str(tmp_path), weights=False).tokenizer, TEXTS) == theirs, change
        for file in change:
            (tmp_path / file).unlink()
        towers.edit(tmp_path / "tokenizer_config.json", **usual)


@pytest.fixture(scope="module")
def st():
    import sentence_transformers

    return sentence_transformers


def check_sentence_transformer(st, name, texts=TEXTS):
    ours = towers.text_features(formats.load_text_tower(str(name)), texts)
    theirs = st.SentenceTransformer(str(name), device="cpu").encode(texts)
    np.testing.assert_allclose(towers.unit(ours), towers.unit(theirs), atol=1e-5)


PROMPT = {"config_sentence_transformers.json": {"prompts": {"query": "two blue "}, "default_prompt_name": "query"}}
ALL_MODES = ["lasttoken", "mean", "max", "cls", "weightedmean", "mean_sqrt_len_tokens"]


@heavy
@pytest.mark.parametrize(
    "change",
    [
        {"1_Pooling/config.json": {"pooling_mode": "cls"}},
        {"1_Pooling/config.json": {"pooling_mode": ALL_MODES}},
        {"1_Pooling/config.json": {"pooling_mode": ALL_MODES, "include_prompt": False}} | PROMPT,
        {"config_sentence_transformers.json": {"truncate_dim": 8}},
        {"sentence_bert_config.json": {"max_seq_length": 6}},
        {"sentence_bert_config.json": {"do_lower_case": True}, "tokenizer_config.json": {"do_lower_case": False}},
        PROMPT,
    ],
    ids=lambda change: " ".join(key for values in change.values() for key in values),
)
def test_each_setting_of_a_sentence_transformer_is_followed(st, tmp_path, change):
    folder = towers.copy_case("st_pooling_mode_mean", tmp_path / "model")
    for file, values in change.items():
        towers.edit(folder / file, **values)
    check_sentence_transformer(st, folder)


@heavy
def test_the_modules_after_the_pooling_are_followed_in_an_older_layout_too(st, tmp_path):
    modules = st.sentence_transformer.modules
    stack = [
        modules.Transformer(str(towers.CASES / "st_dense/model")),
        modules.Pooling(32),
        modules.Dense(64, 12),
        modules.Normalize(),
        modules.Dropout(),
        modules.Dense(12, 12, False, torch.nn.GELU(), use_residual=True),
        modules.LayerNorm(12),
        modules.Dense(12, 6, True, torch.nn.ReLU(), use_residual=True),
        modules.Normalize(),
    ]
    towers.disturb(st.SentenceTransformer(modules=stack, device="cpu")).save(str(tmp_path), create_model_card=False)
    flags = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(flags))
    (tmp_path / "0_Transformer").mkdir()
    for name in (
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
        "sentence_bert_config.json",
    ):
        (tmp_path / name).rename(tmp_path / "0_Transformer" / name)
    (tmp_path / "modules.json").write_text((tmp_path / "modules.json").read_text().replace('""', '"0_Transformer"'))
    check_sentence_transformer(st, tmp_path)


@slow
def test_a_real_sentence_transformer_with_a_dense_module(st):
    check_sentence_transformer(st, "sentence-transformers/distiluse-base-multilingual-cased-v2")
