"""What the tests of imported towers share."""

import json
import lzma
import shutil
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from input_pipeline.text import packing
from lit_jax.models import two_tower
from lit_jax.models.layers import Compute

CASES = Path(__file__).parent / "formats/cases"
STRIPES = Image.fromarray(np.indices((301, 453, 3)).sum(0).astype("u1") * 85)  # shows any fault in resizing

_image_features = jax.jit(two_tower.image_features, static_argnums=(0, 3))
_text_features = jax.jit(two_tower.text_features, static_argnums=(0, 3))


def pixels(size):
    return np.random.default_rng(0).integers(0, 256, (2, size, size, 3), np.uint8)


def features(tower, pixels):
    return np.asarray(_image_features(tower.spec, tower.weights, pixels, Compute()))


def for_torch(pixels, mean=0.5, std=0.5):
    import torch

    return torch.tensor((pixels / 255 - mean) / std).float().permute(0, 3, 1, 2)


def disturb(model, by=0.2):
    """No bias, gain or statistic of a PyTorch model stays at a value that would hide it."""
    import torch

    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data += by * torch.randn_like(weight) * (weight[0].numel() ** -0.5 if weight.ndim == 4 else 1)
    for name, statistic in model.named_buffers():
        if "running" in name:
            statistic += 0.5 * torch.rand_like(statistic)
    return model.eval()


def random_weights(shapes):
    rng = np.random.default_rng(0)
    return {
        name: np.asarray(rng.normal(name.endswith(("scale", "variance")), 0.1, like.shape), np.float32)
        for name, like in shapes.items()
    }


def text_features(tower, texts, width=64):
    """Of captions that share rows."""
    text = packed(tower.tokenizer(texts), width)
    return np.asarray(_text_features(tower.spec, tower.weights, text, Compute()))


def ids(tokenizer, texts):
    return [row[:length].tolist() for row, length in zip(*tokenizer(texts), strict=True)]


def unit(x):
    return np.asarray(x) / np.linalg.norm(x, axis=1, keepdims=True)


def edit(path, **changes):
    """Changes keys of a JSON file, which need not exist."""
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def copy_case(name, folder):
    """A copy of the model in tests/formats/cases/`name`."""
    shutil.copytree(CASES / name / "model", folder)
    for packed in folder.glob("*.xz"):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
    return folder


def packed(tokens, width):
    start = packing.place(tokens.lengths, width)
    return packing.pack(tokens, start, packing.holding(packing.Shape(1, width), start.max()))
