"""Towers and heads by name. Each is a Flax NNX module, built as `Module(spec, rngs)`, and called as:

    image tower   (pixels: uint8 [n, size, size, 3], compute) -> features [n, width]
    text tower    (text: PackedText, compute, dropout) -> features [n, width]
    head          (features [n, spec.inputs]) -> [n, spec.outputs]

`register_image_tower(name)`, `register_text_tower(name)` and `register_head(name)` decorate such a class.
"""

from typing import Any

import jax

from input_pipeline.errors import InputError
from input_pipeline.registry import Registry
from lit_jax.models.anchors import Anchors, Joined
from lit_jax.models.custom import External
from lit_jax.models.heads import Head
from lit_jax.models.mixer import Mixer
from lit_jax.models.resnet import ResNet
from lit_jax.models.text import TextTransformer
from lit_jax.models.vit import ViT


class Modules(Registry[Any]):
    def __setitem__(self, name: str, module: Any) -> None:
        if name in self:
            jax.clear_caches()  # compiled programs are found by spec, and would go on running the old class
        super().__setitem__(name, module)

    def of(self, spec: Any) -> Any:
        """The class that a spec describes."""
        if (name := getattr(spec, "name", spec.kind)) not in self:
            raise InputError(
                f"This model's {self.kind}, {name!r}, needs code that is not part of lit_jax, and a model never runs "
                "code by itself. Import the file that registers it first, or give --import=FILE."
            )
        return self[name]


IMAGE_TOWERS, TEXT_TOWERS, HEADS = Modules("image tower"), Modules("text tower"), Modules("head")
register_image_tower, register_text_tower, register_head = IMAGE_TOWERS.register, TEXT_TOWERS.register, HEADS.register

for _name, _module in dict(vit=ViT, clip=ViT, resnet=ResNet, bit=ResNet, mixer=Mixer, external=External).items():  # noqa: C408
    register_image_tower(_name)(_module)
for _name in ("transformer", "plain", "clip", "bert"):
    register_text_tower(_name)(TextTransformer)
for _name, _head in dict(none=Head, linear=Head, mlp=Head, anchors=Anchors, joined=Joined).items():  # noqa: C408
    register_head(_name)(_head)
