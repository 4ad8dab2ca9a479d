"""Captions to packed token ids: vocabularies, the tokenizer and its tensorflow-text twin, and packing."""
