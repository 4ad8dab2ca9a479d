"""Images: decoding, resizing and augmentation, and the loaders that do them in bulk."""

from input_pipeline.images.decoding import decode

__all__ = ["decode"]
