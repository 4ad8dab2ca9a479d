"""A model that Transformers loads without remote code: a VisionTextDualEncoderModel, or else a SiglipModel."""

from pathlib import Path

from input_pipeline.io import files
from lit_jax.formats import layout, model_folder
from lit_jax.formats.bundle import Bundle, built_in
from lit_jax.formats.export import fast_tokenizer, heads, transformers_towers
from lit_jax.formats.export.settings import require_known
from lit_jax.formats.export.target import Notes, require
from lit_jax.formats.export.transformers_towers import Config
from lit_jax.formats.layout import Layout
from lit_jax.models.two_tower import Weights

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


def write(model: Bundle, folder: Path, hub_id: str | None) -> Notes:
    (image, image_table), (text, text_table) = _towers(model)
    if text["model_type"] == "siglip_text_model":
        weights, config = _siglip(model, image, image_table, text, text_table)
        processor = {"processor_class": "SiglipProcessor"}
    else:
        weights, config = _dual_encoder(model, image, image_table, text, text_table)
        processor = {"processor_class": "VisionTextDualEncoderProcessor"}
    files.write_json(folder / "config.json", config | {"dtype": "float32"})
    model_folder.save_weights(weights, folder / "model.safetensors", {"format": "pt"})
    files.write_json(folder / "preprocessor_config.json", transformers_towers.image_processor(model) | processor)
    fast_tokenizer.write(model.tokenizer, folder, **processor)
    return Notes(transformers_towers.crop_caveat(model))


def _towers(model: Bundle) -> tuple[tuple[Config, Layout], tuple[Config, Layout]]:
    spec = model.spec
    require_known(spec)
    fast_tokenizer.check(model.tokenizer)
    image, image_table = transformers_towers.image_tower(model)
    text, text_table = transformers_towers.text_tower(built_in(spec.text), model.tokenizer)
    pooling = built_in(spec.text).pooling
    siglip_image = image["model_type"] == "siglip_vision_model"
    require(text["model_type"] != "mt5", "its text tower is a T5, which has no pooler")
    if text["model_type"] == "bert":
        require(pooling == "first", f"its text tower has {pooling} pooling, where BERT's is first")
    if siglip_image:
        require(not heads.has_bias(model, "image"), "its image head has a bias")
    if text["model_type"] == "siglip_text_model":
        fits = siglip_image and spec.image_head.kind == "none"
        require(fits, "a text tower without a mask needs SigLIP's image tower")
    else:
        require(not spec.logit_bias, "it has a logit bias, which Transformers' dual encoder would drop")
    return (image, image_table), (text, text_table)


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
