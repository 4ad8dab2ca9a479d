"""Weights in and out, with the preprocessing and tokenizer that belong to them."""

from lit_jax.formats.bundle import Bundle, ImageTower, TextTower
from lit_jax.formats.loading import load_image_tower, load_model, load_text_tower, load_vocabulary

__all__ = ["Bundle", "ImageTower", "TextTower", "load_image_tower", "load_model", "load_text_tower", "load_vocabulary"]
