"""A model that Transformers loads without remote code: a VisionTextDualEncoderModel, or else a SiglipModel."""

import logging
from pathlib import Path

from input_pipeline.io import files
from lit_jax.formats import layout, model_folder
from lit_jax.formats.bundle import Bundle, built_in
from lit_jax.formats.export import fast_tokenizer, heads, transformers_towers
from lit_jax.formats.export.settings import require_known
from lit_jax.formats.export.target import require
from lit_jax.formats.export.transformers_towers import Config
from lit_jax.formats.layout import Layout
from lit_jax.models.two_tower import Weights

log = logging.getLogger(__name__)

USAGE = """```python
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

folder = "."  # or its hub id
model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
processor = AutoImageProcessor.from_pretrained(folder, backend="pil")  # torchvision resizes a little differently

pixels = processor([Image.open("photo.jpg")], return_tensors="pt")
tokens = tokenizer(["a dog on a beach", "a cat"], padding="max_length", truncation=True, return_tensors="pt")
with torch.inference_mode():
    output = model(**pixels, **tokens)
probabilities = output.logits_per_image.softmax(dim=1)  # output also has image_embeds and text_embeds
```"""

Files = tuple[Weights, Config]  # model.safetensors and config.json

_SHRINK = 2.0**-10  # BERT's pooler ends in tanh, which is as good as linear for inputs this small


def check(model: Bundle) -> None:
    _towers(model)


def write(model: Bundle, folder: Path, home: str) -> None:
    image, text = _towers(model)
    siglip = text[0]["model_type"] == "siglip_text_model"
    weights, config = (_siglip if siglip else _dual_encoder)(model, *image, *text)
    files.write_json(folder / "config.json", config | {"dtype": "float32"})
    model_folder.save_weights(weights, folder / "model.safetensors", {"format": "pt"})
    processor = {"processor_class": "SiglipProcessor" if siglip else "VisionTextDualEncoderProcessor"}
    files.write_json(folder / "preprocessor_config.json", transformers_towers.image_processor(model) | processor)
    fast_tokenizer.write(model.tokenizer, folder, **processor)
    if model.spec.logit_bias and not siglip:
        log.warning("The dual encoder has no logit bias. Add the one in export.json to its logits.")


def _towers(model: Bundle) -> tuple[tuple[Config, Layout], tuple[Config, Layout]]:
    spec = model.spec
    require_known(spec)
    fast_tokenizer.check(model.tokenizer)
    image = transformers_towers.image_tower(model)
    text = transformers_towers.text_tower(built_in(spec.text), model.tokenizer)
    kind, pooling = text[0]["model_type"], built_in(spec.text).pooling
    probed = image[0]["model_type"] == "siglip_vision_model"
    require(kind != "mt5", "its text tower is a T5, which has no pooler")
    require(kind != "bert" or pooling == "first", f"its text tower has {pooling} pooling, where BERT's is first")
    require(not probed or not heads.has_bias(model, "image"), "its image head has a bias")
    if kind == "siglip_text_model":
        require(probed and spec.image_head.kind == "none", "a text tower without a mask needs SigLIP's image tower")
    return image, text


def _dual_encoder(model: Bundle, image: Config, image_table: Layout, text: Config, text_table: Layout) -> Files:
    spec = model.spec
    image_weights, image_kernel = heads.without_bias(model, "image")
    text_weights, text_kernel = heads.without_bias(model, "text")
    weights = layout.write(image_weights, image_table.places("image", spec.image, "vision_model."))
    weights |= transformers_towers.text_weights(built_in(spec.text), text_weights, text_table, "text_model.")
    if image["model_type"] == "vit":
        weights |= transformers_towers.pooler("vision_model.", spec.image.width)
    if text["model_type"] == "bert":
        weights |= transformers_towers.pooler("text_model.", spec.text.width, _SHRINK)
        text_kernel = text_kernel / _SHRINK
    weights |= {"visual_projection.weight": image_kernel.T, "text_projection.weight": text_kernel.T}
    config = {"model_type": "vision-text-dual-encoder", "architectures": ["VisionTextDualEncoderModel"]}
    sizes = {"vision_config": image, "text_config": text, "projection_dim": spec.text_head.outputs}
    return weights | {"logit_scale": model.weights["log_scale"]}, config | sizes


def _siglip(model: Bundle, image: Config, image_table: Layout, text: Config, text_table: Layout) -> Files:
    spec = model.spec
    places = image_table.places("image", spec.image, "vision_model.")
    places |= text_table.places("text", spec.text, "text_model.")
    kernel, bias = heads.linear(model, "text")
    weights = layout.write(model.weights, places) | {
        "text_model.head.weight": kernel.T,
        "text_model.head.bias": bias,
        "logit_scale": [model.weights["log_scale"]],
        "logit_bias": [model.weights.get("logit_bias", 0)],
    }
    config = {"model_type": "siglip", "architectures": ["SiglipModel"]}
    return weights, config | {"vision_config": image, "text_config": text | {"projection_size": spec.image.width}}
