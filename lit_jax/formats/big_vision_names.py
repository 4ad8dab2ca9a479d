"""Our names of weights beside those in the .npz files of big_vision, vit_jax and big_transfer."""

from lit_jax.formats.bundle import built_in
from lit_jax.formats.huggingface.names import BLOCK, UNIT, VIT_FORMS
from lit_jax.formats.layout import FLAX, PATCHES, Form, Layout, Places, Style, leading_ones, scalar, within
from lit_jax.models.text import TextSpec
from lit_jax.models.two_tower import ImageSpec, TwoTowerSpec

# Flax's attention keeps the heads on an axis of their own.
_BY_HEAD: dict[str, Form] = {
    **{
        f"{layer}.{leaf}": lambda shape, spec: (*shape[:-1], spec.encoder.heads, spec.encoder.head_width)
        for layer in ("query", "key", "value")
        for leaf in ("kernel", "bias")
    },
    "out.kernel": lambda shape, spec: (spec.encoder.heads, spec.encoder.head_width, shape[1]),
}
_HEADS = {stem + name: form for stem in (BLOCK, "pool.") for name, form in _BY_HEAD.items()}

_ATTENTION_AND_MLP = {
    **{name: f"MultiHeadDotProductAttention_0/{name}" for name in ("query", "key", "value", "out")},
    "up": "MlpBlock_0/Dense_0",
    "down": "MlpBlock_0/Dense_1",
}
_BLOCK = _ATTENTION_AND_MLP | {"attention_norm": "LayerNorm_0", "mlp_norm": "LayerNorm_1"}
# Flax once numbered a block's layers in one sequence.
_OLD_NUMBERS = (("Attention_1/", "Attention_0/"), ("LayerNorm_2/", "LayerNorm_1/"), ("MlpBlock_3/", "MlpBlock_0/"))

VIT = Layout(
    {
        "patches": "embedding",
        "class_token": "cls",
        "positions": "Transformer/posembed_input/pos_embedding",
        "encoder.output_norm": "Transformer/encoder_norm",
        **within(BLOCK, "Transformer/encoderblock_{i}/", _BLOCK),
        **within("pool.", "MAPHead_0/", _ATTENTION_AND_MLP | {"probe": "probe", "mlp_norm": "LayerNorm_0"}),
    },
    VIT_FORMS | _HEADS | {"pool.probe": leading_ones(2)},
    FLAX,
    root="img/",
    unused="head/|pre_logits/",
    respellings=(*_OLD_NUMBERS, ("^(Transformer/)?pos_embedding", "Transformer/posembed_input/pos_embedding")),
)

_MIXER_BLOCK = {
    "token_norm": "LayerNorm_0",
    "token_up": "token_mixing/Dense_0",
    "token_down": "token_mixing/Dense_1",
    "mlp_norm": "LayerNorm_1",
    "up": "channel_mixing/Dense_0",
    "down": "channel_mixing/Dense_1",
}
MIXER = Layout(
    {"patches": "stem", "output_norm": "pre_head_layer_norm"} | within("blocks.{i}.", "MixerBlock_{i}/", _MIXER_BLOCK),
    PATCHES,
    FLAX,
    root="img/",
    unused="head/",
)

_BIT_UNIT = {
    "convs.{k}": "{letter}/standardized_conv2d",
    "norms.{k}": "{letter}/group_norm",
    "shortcut": "a/proj/standardized_conv2d",
}
BIT = Layout(
    {
        "stem": "resnet/root_block/standardized_conv2d",
        "output_norm": "resnet/group_norm",
        **within(UNIT, "resnet/block{I}/unit{J:02}/", _BIT_UNIT),
    },
    style=Style({"kernel": "/kernel", "scale": "/gamma", "bias": "/beta"}, {}),
    root="img/",
    unused="resnet/head/|head/",
    respellings=((r"conv2d_\d+/", "conv2d/"),),
)

_BERT_BLOCK = {
    **{name: f"attention_block/attention_layer/{name}" for name in ("query", "key", "value")},
    "out": "attention_block/dense_layer",
    "attention_norm": "attention_block/layer_norm",
    "up": "mlp_block/mlp/dense_layer",
    "down": "mlp_block/dense_layer",
    "mlp_norm": "mlp_block/layer_norm",
}
BERT = Layout(
    {
        "tokens": "BertEncoder_0/embedder/embedders_token_ids/embedding",
        "positions": "BertEncoder_0/embedder/embedders_position_ids/embedding",
        "segments": "BertEncoder_0/embedder/embedders_segment_ids/embedding",
        "encoder.input_norm": "BertEncoder_0/layer_norm",
        **within(BLOCK, "BertEncoder_0/encoder_block/layer_sequence/layers_{i}/", _BERT_BLOCK),
    },
    style=FLAX,
    root="txt/",
    unused="head/",
)

PLAIN_TEXT = Layout(
    {
        "tokens": "Embed_0/embedding",
        "positions": "pos_embedding",
        "encoder.output_norm": "Encoder_0/encoder_norm",
        **within(BLOCK, "Encoder_0/encoderblock_{i}/", _BLOCK),
    },
    _HEADS | {"positions": leading_ones(1)},
    FLAX,
    root="txt/",
    unused="head/",
    respellings=_OLD_NUMBERS,
)

HEAD = Layout({"out": "head"}, style=FLAX)


def image_layout(spec: ImageSpec) -> Layout:
    return {"vit": VIT, "mixer": MIXER, "bit": BIT}[spec.kind]


def text_layout(spec: TextSpec) -> Layout:
    return BERT if spec.encoder.post_norm else PLAIN_TEXT


def model_places(spec: TwoTowerSpec) -> Places:
    """A whole model, as the released LiT files hold it."""
    return {
        **image_layout(spec.image).places("image", spec.image, "img/"),
        **text_layout(built_in(spec.text)).places("text", spec.text, "txt/"),
        **HEAD.places("image_head", spec.image_head, "img/"),
        **HEAD.places("text_head", spec.text_head, "txt/"),
        "t": scalar("log_scale", (1,)),
        **({"b": scalar("logit_bias", (1,))} if spec.logit_bias else {}),
    }
