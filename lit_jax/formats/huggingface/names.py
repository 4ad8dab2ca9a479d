"""Our names of weights beside Transformers', one table an architecture."""

import dataclasses

from lit_jax.formats.layout import PATCHES, Layout, Places, leading_ones, scalar, within
from lit_jax.models.two_tower import TwoTowerSpec

BLOCK = "encoder.blocks.{i}."
UNIT = "stages.{i}.{j}."

_VIT_STEM = {
    "patches": "embeddings.patch_embeddings.projection",
    "class_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "registers": "embeddings.register_tokens",
    "encoder.output_norm": "layernorm",
}
_VIT_ATTENTION = {
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "out": "attention.output.dense",
}
_VIT_BLOCK = _VIT_ATTENTION | {
    "attention_norm": "layernorm_before",
    "mlp_norm": "layernorm_after",
    "up": "intermediate.dense",
    "down": "output.dense",
}
VIT_FORMS = PATCHES | {"class_token": leading_ones(2), "positions": leading_ones(1), "registers": leading_ones(1)}
VIT = Layout(
    _VIT_STEM | within(BLOCK, "encoder.layer.{i}.", _VIT_BLOCK),
    VIT_FORMS,
    root="vit.",
    unused=r"pooler\.|embeddings\.mask_token",
)


_DINO_BLOCK = {
    "attention_norm": "norm1",
    "attention_gain": "layer_scale1.lambda1",
    "mlp_norm": "norm2",
    "mlp_gain": "layer_scale2.lambda1",
}


def _dinov2(mlp: dict[str, str]) -> Layout:
    block = within(BLOCK, "encoder.layer.{i}.", _VIT_ATTENTION | _DINO_BLOCK | mlp)
    return Layout(_VIT_STEM | block, VIT_FORMS, root="dinov2.", unused=r"embeddings\.mask_token")


DINOV2 = _dinov2({"up": "mlp.fc1", "down": "mlp.fc2"})
GATED_DINOV2 = _dinov2({"gate": "mlp.weights_in", "up": "mlp.weights_in", "down": "mlp.weights_out"})

_DINOV3_BLOCK = {
    **_DINO_BLOCK,
    **within("", "attention.", {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "o_proj"}),
    **within("", "mlp.", {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}),
}
DINOV3 = Layout(
    _VIT_STEM
    | {"patches": "embeddings.patch_embeddings", "encoder.output_norm": "norm"}
    | within(BLOCK, "layer.{i}.", _DINOV3_BLOCK),
    VIT_FORMS,
    root="dinov3_vit.",
    unused=r"embeddings\.mask_token",
    respellings=((r"^model\.layer\.", "layer."),),
)

_BERT_BLOCK = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_BERT_STEM = {
    "tokens": "embeddings.word_embeddings.weight",
    "positions": "embeddings.position_embeddings.weight",
    "segments": "embeddings.token_type_embeddings.weight",
    "encoder.input_norm": "embeddings.LayerNorm",
}
BERT = Layout(
    _BERT_STEM | within(BLOCK, "encoder.layer.{i}.", _BERT_BLOCK),
    root="bert.",
    unused=r"pooler\.|embeddings\.(position|token_type)_ids",
    respellings=((r"Norm\.gamma", "Norm.weight"), (r"Norm\.beta", "Norm.bias")),
)
ROBERTA = dataclasses.replace(BERT, root="roberta.")

_MPNET_BLOCK = {
    **_BERT_BLOCK,
    **within("", "attention.attn.", {"query": "q", "key": "k", "value": "v", "out": "o"}),
    "attention_norm": "attention.LayerNorm",
}
MPNET = dataclasses.replace(
    BERT,
    names=_BERT_STEM
    | {"encoder.relative_bias.table": "encoder.relative_attention_bias.weight"}
    | within(BLOCK, "encoder.layer.{i}.", _MPNET_BLOCK),
    root="mpnet.",
)

_DISTILBERT_BLOCK = {
    **within("", "attention.", {"query": "q_lin", "key": "k_lin", "value": "v_lin", "out": "out_lin"}),
    "attention_norm": "sa_layer_norm",
    "up": "ffn.lin1",
    "down": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
}
DISTILBERT = dataclasses.replace(
    BERT, names=_BERT_STEM | within(BLOCK, "transformer.layer.{i}.", _DISTILBERT_BLOCK), root="distilbert."
)

_MODERNBERT_BLOCK = {
    "attention_norm": "attn_norm",
    **dict.fromkeys(["query", "key", "value"], "attn.Wqkv"),
    "out": "attn.Wo",
    "mlp_norm": "mlp_norm",
    **dict.fromkeys(["gate", "up"], "mlp.Wi"),
    "down": "mlp.Wo",
}
MODERNBERT = Layout(
    {
        "tokens": "embeddings.tok_embeddings.weight",
        "encoder.input_norm": "embeddings.norm",
        "encoder.output_norm": "final_norm",
        **within(BLOCK, "layers.{i}.", _MODERNBERT_BLOCK),
    },
    root="model.",
)


def _t5(mlp: dict[str, str]) -> Layout:
    attention = within("", "0.SelfAttention.", {"query": "q", "key": "k", "value": "v", "out": "o"})
    norms = {"attention_norm": "0.layer_norm", "mlp_norm": "1.layer_norm"}
    return Layout(
        {
            "tokens": "shared.weight",
            "encoder.relative_bias.table": "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
            "encoder.output_norm": "encoder.final_layer_norm",
            **within(BLOCK, "encoder.block.{i}.layer.", attention | norms | within("", "1.DenseReluDense.", mlp)),
        },
        unused=r"decoder\.|lm_head\.",
        respellings=((r"^encoder\.embed_tokens\.", "shared."),),  # one table under two names
    )


T5 = _t5({"up": "wi", "down": "wo"})
GATED_T5 = _t5({"gate": "wi_0", "up": "wi_1", "down": "wo"})

_CLIP_BLOCK = {
    "attention_norm": "layer_norm1",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}
_SIGLIP_POOL = {
    "probe": "probe",
    **{f"{name}.kernel": "attention.in_proj_weight" for name in ("query", "key", "value")},
    **{f"{name}.bias": "attention.in_proj_bias" for name in ("query", "key", "value")},
    "out": "attention.out_proj",
    "mlp_norm": "layernorm",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}
# SigLIP's towers have the same names as CLIP's.
CLIP_IMAGE = Layout(
    {
        "patches": "embeddings.patch_embedding",
        "class_token": "embeddings.class_embedding",
        "positions": "embeddings.position_embedding.weight",
        "encoder.input_norm": "pre_layrnorm",  # sic
        "encoder.output_norm": "post_layernorm",
        **within(BLOCK, "encoder.layers.{i}.", _CLIP_BLOCK),
        **within("pool.", "head.", _SIGLIP_POOL),
    },
    PATCHES | {"pool.probe": leading_ones(2)},
    root="vision_model.",
    unused=r"embeddings\.position_ids",
)
CLIP_TEXT = Layout(
    {
        "tokens": "embeddings.token_embedding.weight",
        "positions": "embeddings.position_embedding.weight",
        "encoder.output_norm": "final_layer_norm",
        **within(BLOCK, "encoder.layers.{i}.", _CLIP_BLOCK),
    },
    root="text_model.",
    unused=r"embeddings\.position_ids|head\.",
)

_RESNET_UNIT = {
    "convs.{k}": "layer.{k}.convolution",
    "norms.{k}": "layer.{k}.normalization",
    "shortcut": "shortcut.convolution",
    "shortcut_norm": "shortcut.normalization",
}
RESNET = Layout(
    {
        "stem": "embedder.embedder.convolution",
        "stem_norm": "embedder.embedder.normalization",
        **within(UNIT, "encoder.stages.{i}.layers.{j}.", _RESNET_UNIT),
    },
    root="resnet.",
    unused=r".*\.num_batches_tracked",
)

BIT_UNIT = {"convs.{k}": "conv{K}", "norms.{k}": "norm{K}", "shortcut": "downsample.conv"}
BIT = Layout(
    {"stem": "embedder.convolution", "output_norm": "norm"} | within(UNIT, "encoder.stages.{i}.layers.{j}.", BIT_UNIT),
    root="bit.",
)


def model_places(spec: TwoTowerSpec) -> Places:
    """A whole SiglipModel if the model has a logit bias, and otherwise a CLIPModel."""
    towers = CLIP_IMAGE.places("image", spec.image, "vision_model.") | CLIP_TEXT.places(
        "text", spec.text, "text_model."
    )
    if spec.logit_bias:
        head = Layout({"out": "text_model.head"}).places("text_head", spec.text_head)
        return towers | head | {"logit_scale": scalar("log_scale", (1,)), "logit_bias": scalar("logit_bias", (1,))}
    image_head = Layout({"out": "visual_projection"}).places("image_head", spec.image_head)
    text_head = Layout({"out": "text_projection"}).places("text_head", spec.text_head)
    return towers | image_head | text_head | {"logit_scale": scalar("log_scale")}
