"""Towers and whole models from the folders of Transformers and Sentence Transformers, read without PyTorch.

With `weights=False` only the settings are read, and the weights are empty.
"""

import dataclasses
from pathlib import Path

from input_pipeline.errors import InputError
from lit_jax.formats import hub, layout
from lit_jax.formats.bundle import Bundle, ImageTower, TextTower
from lit_jax.formats.huggingface import harmless, names, processor, sentence_transformers, specs, tokenizer
from lit_jax.formats.huggingface.specs import IMAGE_TOWERS, TEXT_TOWERS, WHOLE_MODELS
from lit_jax.formats.settings import Index, Settings, Width
from lit_jax.models.two_tower import HeadSpec, TwoTowerSpec


def is_whole_model(folder: Path) -> bool:
    return Settings.read(folder / "config.json", optional=True).get("model_type", str, "") in WHOLE_MODELS


def read_model(folder: Path, weights: bool = True) -> Bundle:
    config = Settings.read(folder / "config.json")  # the towers' readers account for its keys
    kind = config.one_of("model_type", WHOLE_MODELS)
    image, text = read_image_tower(folder, weights=False), read_text_tower(folder, weights=False)
    if kind == "clip":
        shared = config.get("projection_dim", Width, 512)
        heads = [HeadSpec("linear", tower.spec.width, shared) for tower in (image, text)]
    else:
        shared = image.spec.width
        heads = [HeadSpec("none", shared, shared), HeadSpec("linear", text.spec.width, shared, bias=True)]
    spec = TwoTowerSpec(image.spec, text.spec, heads[0], heads[1], logit_bias=kind == "siglip")
    if image.preprocessing.size != getattr(image.spec, "size", None):
        raise InputError(f"In {folder}, config.json and preprocessor_config.json disagree on the images' size.")
    ours = {}
    if weights:
        theirs = {name: x for name, x in hub.read_weights(folder).items() if not name.endswith(".position_ids")}
        ours = layout.read(folder, theirs, names.model_places(spec))
    return Bundle(spec, ours, image.preprocessing, text.tokenizer)


def read_image_tower(folder: Path, weights: bool = True) -> ImageTower:
    with _config(folder) as config:
        kind = config.one_of("model_type", IMAGE_TOWERS)
        spec, table = IMAGE_TOWERS[kind](config)
    for module in sentence_transformers.modules(folder):
        if module.kind not in ("Transformer", "Normalize"):
            raise InputError(f"{folder} has a {module.kind} module, which lit_jax follows only after a text tower.")
    preprocessing, mean, std = processor.read(folder, kind)
    spec = dataclasses.replace(spec, mean=mean, std=std)
    ours = table.read(folder, hub.read_weights(folder), "image", spec) if weights else {}
    return ImageTower(spec, ours, preprocessing)


def read_text_tower(folder: Path, weights: bool = True) -> TextTower:
    (_, inner), *following = sentence_transformers.modules(folder)
    with _config(inner) as config:
        kind = config.one_of("model_type", TEXT_TOWERS)
        stored, table = TEXT_TOWERS[kind](config)
        skipped = specs.skipped_positions(config, table)
    if skipped and skipped >= stored.positions:
        config.refuse("max_position_embeddings", f"the first {skipped} are never used")
    spec = dataclasses.replace(stored, positions=stored.positions - skipped)

    # CLIP and SigLIP keep their own length. BERT's 512 would be far more than captions need.
    length = min(2048 if kind.startswith(WHOLE_MODELS) else 64, spec.positions or 64)
    reader = tokenizer.read(inner, config, length, **sentence_transformers.transformer_options(inner))
    if kind.startswith("clip"):  # Transformers pools the token with this id, except at 2, which older files hold
        own = config.section("text_config") if kind == "clip" else config
        if own.get("eos_token_id", Index, 2) not in (2, *reader.framing.end):
            own.refuse("eos_token_id", f"the tokenizer ends a text with {list(reader.framing.end)}")

    ours = table.read(inner, hub.read_weights(inner), "text", stored) if weights else {}
    ours = {name: x[skipped:] if name == "text.positions" else x for name, x in ours.items()}
    return sentence_transformers.extend(TextTower(spec, ours, reader), folder, following, weights)


def _config(folder: Path) -> Settings:
    if (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} has an adapter_config.json. Merge the adapter in PEFT, and save the result.")
    config = Settings.read(folder / "config.json")
    config.ignore(harmless.MODEL)
    return config
