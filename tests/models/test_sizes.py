"""The from-scratch towers against open_clip's, on the same random weights."""

import dataclasses

import numpy as np
import open_clip
import pytest
import torch

from input_pipeline.text.tokenizer import Tokens
from lit_jax.models import sizes, two_tower
from lit_jax.models.layers import Compute
from tests import towers


def reference(**text):
    torch.manual_seed(0)
    vision = {"image_size": 16, "patch_size": 8, "width": 192, "layers": 2}
    text |= {"context_length": 6, "vocab_size": 50, "width": 192, "heads": 3, "layers": 2}
    model = open_clip.CustomTextCLIP(192, vision, text, quick_gelu="act_kwargs" not in text).eval()
    for weight in model.parameters():
        weight.data += 0.03 * torch.randn_like(weight)
    return model


def shallow(spec):
    return dataclasses.replace(spec, encoder=dataclasses.replace(spec.encoder, depth=2))


def named(part, tower, norms, **others):
    layers = {f"encoder.{name}": norm for name, norm in norms.items()}
    for number, block in enumerate(tower.transformer.resblocks):
        stem = f"encoder.blocks.{number}."
        inside = {"attention_norm": block.ln_1, "mlp_norm": block.ln_2, "out": block.attn.out_proj}
        layers |= {stem + name: x for name, x in (inside | {"up": block.mlp.c_fc, "down": block.mlp.c_proj}).items()}
        thirds = block.attn.in_proj_weight.chunk(3), block.attn.in_proj_bias.chunk(3)
        for name, kernel, bias in zip(("query", "key", "value"), *thirds, strict=True):
            others |= {f"{stem}{name}.kernel": kernel.T, f"{stem}{name}.bias": bias}
    for name, layer in layers.items():
        others[f"{name}.bias"] = layer.bias
        others |= {f"{name}.scale": layer.weight} if "norm" in name else {f"{name}.kernel": layer.weight.T}
    return {f"{part}.{name}": weight.detach().numpy() for name, weight in others.items()}


def test_clips_vit():
    tower, spec = reference().visual, shallow(sizes.image_tower("clip", "Ti/8", 16))
    stem = {"class_token": tower.class_embedding, "positions": tower.positional_embedding}
    stem["patches.kernel"] = tower.conv1.weight.permute(2, 3, 1, 0).reshape(-1, 192)
    weights = named("image", tower, {"input_norm": tower.ln_pre, "output_norm": tower.ln_post}, **stem)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
    scaled = (pixels / 255 - open_clip.OPENAI_DATASET_MEAN) / open_clip.OPENAI_DATASET_STD
    ours = two_tower.image_features(spec, weights, pixels, Compute()) @ tower.proj.detach().numpy()
    np.testing.assert_allclose(ours, tower(torch.tensor(scaled).float().permute(0, 3, 1, 2)).detach(), atol=1e-4)


@pytest.mark.parametrize("family", ["clip", "plain"])
def test_text_towers(family):
    plain = {"no_causal_mask": True, "pool_type": "last", "act_kwargs": {"approximate": "tanh"}}
    tower = reference(**plain, norm_kwargs={"eps": 1e-6}).text if family == "plain" else reference().text
    tables = {"tokens": tower.token_embedding.weight, "positions": tower.positional_embedding}
    weights = named("text", tower, {"output_norm": tower.ln_final}, **tables)
    ids = np.array([[48, 3, 49, 0, 0, 0], [48, 7, 8, 9, 2, 49], [48, 49, 0, 0, 0, 0]])
    text = towers.packed(Tokens(ids, np.array([3, 6, 2] if family == "clip" else [6] * 3)), 12)
    features = two_tower.text_features(shallow(sizes.text_tower(family, "Ti", 50, 6)), weights, text, Compute())
    ours = features @ tower.text_projection.detach().numpy()
    np.testing.assert_allclose(ours, tower(torch.tensor(ids)).detach(), atol=1e-4)
