"""Reads towers and whole models from the folders of Transformers and Sentence Transformers.

With `weights=False` only the settings are read, and the weights are empty.
"""

import dataclasses
from pathlib import Path

from input_pipeline.errors import InputError
from input_pipeline.text.tokenizer import Framing
from lit_jax.formats import hub, layout
from lit_jax.formats.bundle import Bundle, ImageTower, TextTower
from lit_jax.formats.huggingface import harmless, names, processor, sentence_transformers, specs, tokenizer
from lit_jax.formats.huggingface.specs import IMAGE_TOWERS, TEXT_TOWERS, WHOLE_MODELS
from lit_jax.formats.settings import Index, Settings, Width
from lit_jax.models.two_tower import HeadSpec, TwoTowerSpec


def is_whole_model(folder: Path) -> bool:
    config = Settings.read(_transformer_folder(folder) / "config.json", optional=True)
    return config.get("model_type", str, "") in WHOLE_MODELS


def read_model(folder: Path, weights: bool = True) -> Bundle:
    inner = _transformer_folder(folder)
    config = Settings.read(inner / "config.json")  # the towers' readers account for its keys
    kind = config.one_of("model_type", WHOLE_MODELS)
    image = read_image_tower(folder, weights=False)
    text = read_text_tower(folder, weights=False)
    if image.preprocessing.size != getattr(image.spec, "size", None):
        raise InputError(f"In {folder}, config.json and preprocessor_config.json disagree on the images' size.")

    if kind != "siglip":
        width = config.get("projection_dim", Width, 512)
        image_head = HeadSpec("linear", image.spec.width, width)
        text_head = HeadSpec("linear", text.spec.width, width)
    else:
        width = image.spec.width
        image_head = HeadSpec("none", width, width)
        text_head = HeadSpec("linear", text.spec.width, width, bias=True)
    spec = TwoTowerSpec(image.spec, text.spec, image_head, text_head, logit_bias=kind == "siglip")

    ours = {}
    if weights:
        theirs = {name: x for name, x in hub.read_weights(inner).items() if not name.endswith(".position_ids")}
        ours = layout.read(inner, theirs, names.model_places(spec))
    return Bundle(spec, ours, image.preprocessing, text.tokenizer)


def read_image_tower(folder: Path, weights: bool = True) -> ImageTower:
    transformer, *following = sentence_transformers.modules(folder)
    with _config(transformer.folder) as config:
        kind = config.one_of("model_type", IMAGE_TOWERS)
        spec, table = IMAGE_TOWERS[kind](config)
    for module in following:
        if module.kind != "Normalize":
            raise InputError(f"{folder} has a {module.kind} module, which lit_jax follows only after a text tower.")
    preprocessing, mean, std = processor.read(transformer.folder, kind)
    spec = dataclasses.replace(spec, mean=mean, std=std)

    ours = {}
    if weights:
        ours = table.read(transformer.folder, hub.read_weights(transformer.folder), "image", spec)
    return ImageTower(spec, ours, preprocessing)


def read_text_tower(folder: Path, weights: bool = True) -> TextTower:
    transformer, *following = sentence_transformers.modules(folder)
    with _config(transformer.folder) as config:
        kind = config.one_of("model_type", TEXT_TOWERS)
        stored, table = TEXT_TOWERS[kind](config)
        skipped = specs.skipped_positions(config, table)
    if skipped and skipped >= stored.positions:
        config.refuse("max_position_embeddings", f"the first {skipped} are never used")
    spec = dataclasses.replace(stored, positions=stored.positions - skipped)

    # CLIP and SigLIP keep their own length. BERT's 512 would be far more than captions need.
    longest = 2048 if kind.startswith(WHOLE_MODELS) else 64
    length = min(longest, spec.positions or 64)
    options = sentence_transformers.transformer_options(transformer.folder)
    reader = tokenizer.read(transformer.folder, config, length, **options)
    if table is names.CLIP_TEXT and spec.causal:
        _check_pooled_token(config, kind, reader.framing)

    ours = {}
    if weights:
        ours = table.read(transformer.folder, hub.read_weights(transformer.folder), "text", stored)
        if skipped:
            ours["text.positions"] = ours["text.positions"][skipped:]
    return sentence_transformers.extend(TextTower(spec, ours, reader), folder, following, weights)


def _check_pooled_token(config: Settings, kind: str, framing: Framing) -> None:
    """Transformers pools the token `eos_token_id`. Its CLIP also takes the 2 of older files to mean the end."""
    if kind in WHOLE_MODELS:
        config = config.section("text_config")
    if kind.startswith("clip"):
        pools_end = config.get("eos_token_id", Index, 2) in (2, *framing.end)
    else:
        pools_end = config.get("eos_token_id", Index, 49_407) in framing.end
    if not pools_end:
        config.refuse("eos_token_id", f"the tokenizer ends a text with {list(framing.end)}")


def _transformer_folder(folder: Path) -> Path:
    """Returns where Transformers' own files are. Sentence Transformers may keep them in a subfolder."""
    return sentence_transformers.modules(folder)[0].folder


def _config(folder: Path) -> Settings:
    if (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} has an adapter_config.json. Merge the adapter in PEFT, and save the result.")
    config = Settings.read(folder / "config.json")
    config.ignore(harmless.MODEL)
    return config
