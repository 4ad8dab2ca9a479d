"""Towers and whole models from Transformers' folders, read without PyTorch.

With `weights=False` only the settings are read, and the weights are empty.
"""

import dataclasses
from pathlib import Path
from typing import Any

from tokenizers import normalizers

from input_pipeline.errors import InputError
from input_pipeline.images import Preprocessing
from input_pipeline.text import vocabulary
from input_pipeline.text.tokenizer import Framing, Tokenizer
from lit_jax.formats import hub, huggingface_names, layout
from lit_jax.formats.bundle import Bundle, ImageTower, TextTower
from lit_jax.formats.huggingface_specs import IMAGE_TOWERS, TEXT_TOWERS
from lit_jax.formats.settings import Settings
from lit_jax.models.text import TextSpec
from lit_jax.models.two_tower import HeadSpec, TwoTowerSpec

WHOLE_MODELS = ("clip", "siglip")
INTERPOLATIONS: dict[int, Any] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
# By tokenizer: the id that fills a text, and its cleaning. Gemma's is SigLIP 2's, which was trained on lower case.
_SIGLIP_TEXTS: dict[str, Any] = {
    "SiglipTokenizer": (1, "canonical"),
    "Siglip2Tokenizer": (0, "lower"),
    "GemmaTokenizer": (0, "lower"),
}


def is_whole_model(folder: Path) -> bool:
    return Settings.read(folder / "config.json", optional=True).get("model_type") in WHOLE_MODELS


def read_model(folder: Path, weights: bool = True) -> Bundle:
    config = Settings.read(folder / "config.json")
    kind = config.one_of("model_type", WHOLE_MODELS)
    image, text = read_image_tower(folder, weights=False), read_text_tower(folder, weights=False)
    if kind == "clip":
        heads = [HeadSpec("linear", tower.spec.width, config.get("projection_dim", 512)) for tower in (image, text)]
    else:
        shared = image.spec.width
        heads = [HeadSpec("none", shared, shared), HeadSpec("linear", text.spec.width, shared, bias=True)]
    spec = TwoTowerSpec(image.spec, text.spec, heads[0], heads[1], logit_bias=kind == "siglip")
    if image.preprocessing.size != getattr(image.spec, "size", None):
        raise InputError(f"In {folder}, config.json and preprocessor_config.json disagree on the pictures' size.")
    ours = {}
    if weights:
        theirs = {name: x for name, x in hub.read_weights(folder).items() if not name.endswith(".position_ids")}
        ours = layout.read(folder, theirs, huggingface_names.model_places(spec))
    return Bundle(spec, ours, image.preprocessing, text.tokenizer)


def read_image_tower(folder: Path, weights: bool = True) -> ImageTower:
    config = Settings.read(folder / "config.json")
    spec, names = IMAGE_TOWERS[config.one_of("model_type", IMAGE_TOWERS)](config)
    processor = _image_processor(folder)
    if processor.get("do_normalize", True):
        spec = dataclasses.replace(spec, mean=tuple(processor["image_mean"]), std=tuple(processor["image_std"]))
    else:
        spec = dataclasses.replace(spec, mean=(0, 0, 0), std=(1, 1, 1))
    preprocessing = _preprocessing(processor)
    return ImageTower(
        spec, names.read(folder, hub.read_weights(folder), "image", spec) if weights else {}, preprocessing
    )


def read_text_tower(folder: Path, weights: bool = True) -> TextTower:
    config = Settings.read(folder / "config.json")
    kind = config.one_of("model_type", TEXT_TOWERS)
    spec, names = TEXT_TOWERS[kind](config)
    # Sentence Transformers note how they pool.
    if Settings.read(folder / "1_Pooling/config.json", optional=True).get("pooling_mode_mean_tokens"):
        spec = dataclasses.replace(spec, pooling="mean")
    ours = names.read(folder, hub.read_weights(folder), "text", spec) if weights else {}
    if names is huggingface_names.ROBERTA:  # it counts positions from the id after padding's
        skipped = config.get("pad_token_id", 1) + 1
        spec = dataclasses.replace(spec, positions=spec.positions - skipped)
        ours = {name: x[skipped:] if name == "text.positions" else x for name, x in ours.items()}
    return TextTower(spec, ours, _tokenizer(folder, kind, spec))


def read_vocabulary(folder: Path) -> vocabulary.Vocabulary:
    rules = Settings.read(folder / "tokenizer_config.json", optional=True)
    found = [*folder.glob("tokenizer.json"), *folder.glob("vocab.txt"), *folder.glob("*piece.model")]
    if not found:
        raise InputError(f"{folder} has no tokenizer.json, vocab.txt or SentencePiece model.")
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=rules.get("tokenize_chinese_chars", True),
        strip_accents=rules.get("strip_accents"),
        lowercase=rules.get("do_lower_case", True),
    )
    # SigLIP's tokenizer reads the SentencePiece model, whatever lies beside it.
    return vocabulary.read(found[-1 if rules.get("tokenizer_class") == "SiglipTokenizer" else 0], normalizer)


def _tokenizer(folder: Path, kind: str, spec: TextSpec) -> Tokenizer:
    # CLIP and SigLIP keep their own length. BERT's 512 would be far more than captions need.
    length = spec.positions if kind.startswith(WHOLE_MODELS) else min(64, spec.positions or 64)
    pieces = read_vocabulary(folder)
    if not kind.startswith("siglip"):
        return Tokenizer(pieces, Framing(length, pieces.start, pieces.end))
    rules = Settings.read(folder / "tokenizer_config.json")
    fill, cleaning = _SIGLIP_TEXTS[rules.one_of("tokenizer_class", _SIGLIP_TEXTS)]
    return Tokenizer(pieces, Framing(length, pieces.start, pieces.end, fill, cleaning))


def _image_processor(folder: Path) -> Settings:
    """A processor of both images and texts may keep the first's settings within its own."""
    both = Settings.read(folder / "processor_config.json", optional=True)
    if "image_processor" in both:
        return Settings(both.path, both["image_processor"])
    return Settings.read(folder / "preprocessor_config.json")


def _preprocessing(processor: Settings) -> Preprocessing:
    def side(key: str) -> int:
        size = processor[key]
        return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]

    interpolation = INTERPOLATIONS[processor.one_of("resample", INTERPOLATIONS, 2)]
    if processor.get("do_center_crop"):
        return Preprocessing(side("crop_size"), "crop", interpolation, min(1, side("crop_size") / side("size")))
    size = side("size")
    if processor.get("crop_pct") and size < 384:  # ResNet's processor, which squashes from 384 up
        return Preprocessing(size, "crop", interpolation, size / int(size / processor["crop_pct"]))
    return Preprocessing(size, "squash", interpolation)
