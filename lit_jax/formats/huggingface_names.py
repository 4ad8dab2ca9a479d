"""Moved to huggingface/names.py."""

from lit_jax.formats.huggingface.names import *  # noqa: F403
