"""Weights in and out, with the preprocessing and tokenizer that belong to them.

A name is a folder, a hub id, an .npz file or a released LiT model. With `weights=False` a loader fetches only settings
where it can, and what it returns may have no weights.
"""

from pathlib import Path

from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.text import vocabulary
from lit_jax.formats import big_vision, hub, huggingface, model_folder, open_clip, published, timm
from lit_jax.formats.bundle import Bundle, ImageTower, TextTower

__all__ = ["Bundle", "ImageTower", "TextTower", "load_image_tower", "load_model", "load_text_tower", "load_vocabulary"]


def load_model(name: str, weights: bool = True) -> Bundle:
    """A whole model: ours, a released LiT, open_clip's, or Transformers' SigLIP or CLIP. A workdir will also do."""
    if published.is_npz(name):
        outline = None if weights else published.outline_model(name)
        return outline or big_vision.read_model(published.locate(name, vocabulary=True))
    folder = hub.locate(name, weights=False)
    if not model_folder.is_one(folder) and open_clip.is_one(folder):
        return open_clip.read_model(hub.locate(name, weights, open_clip.WEIGHTS), weights)
    if not model_folder.is_one(folder) and not huggingface.is_whole_model(folder):  # before a download in vain
        raise InputError(
            f"{name} is not a lit_jax model: it has no {model_folder.SETTINGS}. "
            "Nor is it Transformers' SigLIP or CLIP, or open_clip's."
        )
    folder = hub.locate(name, weights)
    return _ours(folder, weights) or huggingface.read_model(folder, weights)


def load_image_tower(name: str, weights: bool = True) -> ImageTower:
    """A pretrained image tower, from a hub id, a folder or an .npz."""
    if published.is_npz(name):
        outline = None if weights else published.outline_image_tower(name)
        return outline or big_vision.read_image_tower(published.locate(name, vocabulary=False))
    folder = hub.locate(name, weights)
    if model := _ours(folder, weights):
        return model.image
    if open_clip.is_one(folder) and not timm.is_one(folder):
        return load_model(name, weights).image
    return (timm if timm.is_one(folder) else huggingface).read_image_tower(folder, weights)


def load_text_tower(name: str, weights: bool = True) -> TextTower:
    """A pretrained text tower with its tokenizer, from a hub id, a folder or an .npz."""
    if published.is_npz(name):
        return load_model(name, weights).text
    folder = hub.locate(name, weights)
    if model := _ours(folder, weights):
        return model.text
    return load_model(name, weights).text if open_clip.is_one(folder) else huggingface.read_text_tower(folder, weights)


def load_vocabulary(name: str) -> vocabulary.Vocabulary:
    """From a tokenizer file, or any model that has one."""
    if published.is_npz(name):
        return load_model(name).tokenizer.vocabulary
    if (path := files.path(name)).is_file():
        return vocabulary.read(files.local(path))
    return huggingface.tokenizer.read_vocabulary(hub.locate(name, weights=False))


def _ours(folder: Path, weights: bool) -> Bundle | None:
    if not model_folder.is_one(folder):
        return None
    if weights and (folder / big_vision.EXPORT).is_file() and not (folder / "model.safetensors").exists():
        return big_vision.read_model(folder / big_vision.EXPORT)
    return model_folder.read(folder, weights)
