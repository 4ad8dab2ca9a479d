"""Position embeddings for another resolution or length. Libraries differ here, so each tower follows its own."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from lit_jax.models.vit import ViTSpec

Mix = Float[np.ndarray, "new old"]  # each new position as a weighted sum of the old ones


def resize_grid(positions: Float[np.ndarray, "old width"], spec: ViTSpec) -> Float[np.ndarray, "new width"]:
    """Resizes a ViT's position embeddings to `spec`'s grid. The class token keeps its own."""
    if len(positions) == spec.length:
        return positions
    class_position, patches = np.split(positions, [spec.class_tokens])
    old = round(len(patches) ** 0.5)
    mix = _RULES[spec.resize_as](old, spec.grid)
    patches = np.einsum("yi,xj,ijd->yxd", mix, mix, patches.reshape(old, old, -1), optimize=True)
    return np.concatenate([class_position, patches.reshape(spec.grid**2, -1)], dtype=np.float32)


def interpolate(positions: Float[np.ndarray, "old width"], length: int) -> Float[np.ndarray, "length width"]:
    """Interpolates a text tower's positions linearly, as open_clip does. Transformers and big_vision have no rule."""
    old = len(positions)
    mix = _linear(_centres(old, length), old)
    return (mix @ positions).astype(np.float32)


def _centres(old: int, new: int) -> Float[np.ndarray, " new"]:
    return (np.arange(new) + 0.5) * old / new - 0.5


def _linear(places: Float[np.ndarray, " new"], old: int) -> Mix:
    return np.maximum(0, 1 - np.abs(places.clip(0, old - 1)[:, None] - np.arange(old)))


def _cubic(offset: np.ndarray, a: float) -> np.ndarray:
    """Evaluates Keys' cubic kernel."""
    x = np.abs(offset).clip(max=2)
    return np.where(x <= 1, ((a + 2) * x - (a + 3)) * x**2 + 1, a * (x - 1) * (x - 2) ** 2)


def _bicubic(old: int, new: int) -> Mix:
    """Follows PyTorch, which repeats the edge."""
    padded = np.arange(-2, old + 2)
    repeat_edge = np.eye(old)[padded.clip(0, old - 1)]
    return _cubic(_centres(old, new)[:, None] - padded, -0.75) @ repeat_edge


def _antialiased_bicubic(old: int, new: int) -> Mix:
    """Follows PyTorch and Pillow: the kernel widens when the grid shrinks, and stops at the edge."""
    offsets = _centres(old, new)[:, None] - np.arange(old)
    mix = _cubic(offsets / max(1, old / new), -0.5)
    return mix / mix.sum(axis=1, keepdims=True)


_RULES: dict[str, Callable[[int, int], Mix]] = {
    "transformers": _bicubic,
    "timm": _antialiased_bicubic,
    "big_vision": lambda old, new: _linear(np.linspace(0, old - 1, new), old),  # scipy.ndimage.zoom
}
