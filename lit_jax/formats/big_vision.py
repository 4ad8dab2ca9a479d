"""Towers and whole models from .npz files. These hold no settings, so the architecture is told from the shapes."""

import dataclasses
import math
import re
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np

from input_pipeline.errors import InputError
from input_pipeline.images.decoding import Preprocessing
from input_pipeline.text import vocabulary
from input_pipeline.text.tokenizer import Framing, Tokenizer
from lit_jax.formats import big_vision_names as names
from lit_jax.formats import layout, model_folder
from lit_jax.formats.bundle import Bundle, ImageTower, built_in
from lit_jax.formats.layout import Shape, under
from lit_jax.models.mixer import MixerSpec
from lit_jax.models.resnet import ResNetSpec
from lit_jax.models.text import TextSpec
from lit_jax.models.transformer import TransformerSpec
from lit_jax.models.two_tower import HeadSpec, ImageSpec, TwoTowerSpec, Weights
from lit_jax.models.vit import ViTSpec

EXPORT = "model.npz"
_POSITIONS = names.VIT.names["positions"]


def read_image_tower(path: Path) -> ImageTower:
    """Reads the image tower of a classifier or of a whole model."""
    if _is_our_export(path):
        return read_model(path).image
    theirs = _arrays(path)
    spec = _image_spec(path, under("img/", theirs) or theirs)
    return ImageTower(spec, _image_weights(path, theirs, spec), preprocessing(spec))


def read_model(path: Path) -> Bundle:
    """Reads a whole model. Its vocabulary lies beside it as NAME.txt for BERT, or NAME.model for SentencePiece."""
    theirs = _arrays(path)
    if _is_our_export(path):
        model = model_folder.read(path.parent, weights=False)
        return dataclasses.replace(model, weights=layout.read(path, theirs, names.model_places(model.spec)))
    spec = model_spec(path, theirs)
    in_a_tower = re.compile("(img|txt)/(?!head/|pre_logits/)").match
    places = {name: pieces for name, pieces in names.model_places(spec).items() if not in_a_tower(name)}
    weights = layout.read(path, {name: x for name, x in theirs.items() if not in_a_tower(name)}, places)
    text = built_in(spec.text)
    weights |= _image_weights(path, theirs, spec.image) | _text_weights(path, theirs, text)

    beside = path.with_suffix(vocabulary_suffix(text))
    if not beside.is_file():
        raise InputError(f"{path} needs its vocabulary beside it, as {beside.name}.")
    vocab = vocabulary.read(beside)
    if vocab.size > text.vocab_size:
        raise InputError(f"{beside} has {vocab.size} ids, but the text tower in {path.name} only {text.vocab_size}.")
    return Bundle(spec, weights, preprocessing(spec.image), tokenizer(text, vocab))


def model_spec(source: object, theirs: Weights) -> TwoTowerSpec:
    if not under("txt/", theirs):
        raise InputError(f"{source} has no text tower, so it is not a whole model. An image tower goes in image.init.")
    image = _image_spec(source, under("img/", theirs))
    text = _text_spec(source, under("txt/", theirs))
    image_head = _head(theirs, "img", image.width)
    text_head = _head(theirs, "txt", text.width)
    if image_head.outputs != text_head.outputs:
        raise InputError(f"In {source}, images come out {image_head.outputs} wide and texts {text_head.outputs}.")
    return TwoTowerSpec(image, text, image_head, text_head, logit_bias="b" in theirs)


def model_weights(model: Bundle) -> Weights:
    """Returns the arrays of an .npz, which records no activation, pooling or preprocessing. A reader assumes LiT's."""
    return layout.write(model.weights, names.model_places(model.spec))


def vocabulary_suffix(spec: TextSpec) -> str:
    return ".txt" if spec.encoder.post_norm else ".model"


def tokenizer(spec: TextSpec, vocab: vocabulary.Vocabulary) -> Tokenizer:
    """LiT's BERT reads 16 tokens and no [SEP]. Its plain transformer reads the end token in every spare slot."""
    if spec.encoder.post_norm:
        return Tokenizer(vocab, Framing(min(16, spec.positions), vocab.start))
    fill = vocab.end[-1] if vocab.end else 0
    return Tokenizer(vocab, Framing(spec.positions, (), vocab.end, fill=fill, cleaning="lower"))


def preprocessing(spec: ImageSpec) -> Preprocessing:
    return Preprocessing(getattr(spec, "size", 224))


def _is_our_export(path: Path) -> bool:
    """Tells whether lit_jax exported the .npz, which then has its settings beside it."""
    return path.name == EXPORT and model_folder.is_one(path.parent)


def _arrays(path: Path) -> Weights:
    """Reads the weights in float32, without an optimizer's state, and with scanned blocks taken apart."""
    try:
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as file:
            root = _weights_root(file.files)
            stored = {name.removeprefix(root): file[name] for name in file if name.startswith(root)}
        arrays: Weights = {}
        for name, array in stored.items():
            if array.dtype == "V2":  # how NumPy stores a type that it does not know
                array = array.view(ml_dtypes.bfloat16)
            array = array.astype(np.float32, copy=False)
            if "/encoderblock/" in name:
                arrays |= {name.replace("/encoderblock/", f"/encoderblock_{i}/"): x for i, x in enumerate(array)}
            else:
                arrays[name] = array
    except (OSError, ValueError, AttributeError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read as weights: {getattr(error, 'strerror', None) or error}.") from None
    return arrays


def _weights_root(stored: list[str]) -> str:
    """Returns the prefix of the weights' names, which a checkpoint with an optimizer's state has."""
    for root in ("params/", "opt/target/"):
        if any(name.startswith(root) for name in stored):
            return root
    return ""


def _image_weights(path: Path, theirs: Weights, spec: ImageSpec) -> Weights:
    table = names.image_layout(spec)
    theirs = table.select(theirs)
    if isinstance(spec, ViTSpec) and theirs[_POSITIONS].shape[1] < spec.length:
        theirs[_POSITIONS] = np.pad(theirs[_POSITIONS], [(0, 0), (1, 0), (0, 0)])  # newer class tokens have none
    return layout.read(path, theirs, table.places("image", spec))


def _text_weights(path: Path, theirs: Weights, spec: TextSpec) -> Weights:
    table = names.text_layout(spec)
    second = "Encoder_0/pos_embedding"  # some models add positions twice
    theirs = table.select(theirs)
    if second in theirs and theirs[second].shape == np.shape(theirs.get("pos_embedding", ())):
        theirs["pos_embedding"] = theirs["pos_embedding"] + theirs.pop(second)
    return layout.read(path, theirs, table.places("text", spec))


@dataclasses.dataclass(frozen=True)
class _Shapes:
    """What a file's arrays say of its architecture."""

    source: object
    arrays: Weights

    def __call__(self, name: str, rank: int) -> Shape:
        if name not in self.arrays or self.arrays[name].ndim != rank:
            fault = f"has shape {self.arrays[name].shape}" if name in self.arrays else "is missing"
            raise InputError(
                f"The weights in {self.source} are not of an architecture that lit_jax reads: {name} {fault}."
            )
        return self.arrays[name].shape

    def count(self, stem: str) -> int:
        """Counts the numbered layers whose names start with `stem`."""
        return len({match[1] for name in self.arrays if (match := re.match(rf"{stem}(\d+)/", name))})

    def encoder(self, stem: str) -> TransformerSpec:
        width, heads, _ = self(f"{stem}/encoderblock_0/MultiHeadDotProductAttention_0/query/kernel", 3)
        _, mlp_width = self(f"{stem}/encoderblock_0/MlpBlock_0/Dense_0/kernel", 2)
        return TransformerSpec(width, self.count(f"{stem}/encoderblock_"), heads, mlp_width)


def _image_spec(source: object, theirs: Weights) -> ImageSpec:
    if under("resnet/", theirs):
        return _bit(_Shapes(source, names.BIT.select(theirs)))
    if under("MixerBlock_", theirs):
        return _mixer(_Shapes(source, theirs))
    return _vit(_Shapes(source, names.VIT.select(theirs)))


def _vit(shape: _Shapes) -> ViTSpec:
    patch = shape("embedding/kernel", 4)[0]
    grid = math.isqrt(shape(_POSITIONS, 3)[1])
    spec = ViTSpec(shape.encoder("Transformer"), grid * patch, patch, resize_as="big_vision")
    if "cls" in shape.arrays:
        return spec
    return dataclasses.replace(spec, class_token=False, pooling="attention" if shape.count("MAPHead_") else "mean")


def _mixer(shape: _Shapes) -> MixerSpec:
    patches, token_mlp_width = shape("MixerBlock_0/token_mixing/Dense_0/kernel", 2)
    width, mlp_width = shape("MixerBlock_0/channel_mixing/Dense_0/kernel", 2)
    patch = shape("stem/kernel", 4)[0]
    return MixerSpec(width, shape.count("MixerBlock_"), token_mlp_width, mlp_width, math.isqrt(patches) * patch, patch)


def _bit(shape: _Shapes) -> ResNetSpec:
    stages = [f"resnet/block{number + 1}" for number in range(max(1, shape.count("resnet/block")))]
    return ResNetSpec(
        depths=tuple(shape.count(f"{stage}/unit") for stage in stages),
        widths=tuple(shape(f"{stage}/unit01/c/standardized_conv2d/kernel", 4)[3] for stage in stages),
        stem_width=shape("resnet/root_block/standardized_conv2d/kernel", 4)[3],
        kernel_epsilon=1e-10,
        kind="bit",
    )


def _text_spec(source: object, theirs: Weights) -> TextSpec:
    if under("BertEncoder_0/", theirs):
        return _bert(_Shapes(source, theirs))
    shape = _Shapes(source, names.PLAIN_TEXT.select(theirs))
    encoder = shape.encoder("Encoder_0")
    vocab_size, _ = shape("Embed_0/embedding", 2)
    _, positions, _ = shape("pos_embedding", 3)
    return TextSpec(encoder, vocab_size, positions, "last")


def _bert(shape: _Shapes) -> TextSpec:
    stem = "BertEncoder_0/encoder_block/layer_sequence/layers_"
    width, mlp_width = shape(f"{stem}0/mlp_block/mlp/dense_layer/kernel", 2)
    tokens, positions, segments = (shape(names.BERT.names[name], 2)[0] for name in ("tokens", "positions", "segments"))
    heads = max(1, width // 64)  # its kernels do not show them, but every BERT of Google's has heads of 64
    encoder = TransformerSpec(
        width, shape.count(stem), heads, mlp_width, norm_epsilon=1e-12, post_norm=True, input_norm=True
    )
    return TextSpec(encoder, tokens, positions, "first", segments=segments)


def _head(theirs: Weights, side: str, width: int) -> HeadSpec:
    kernel = theirs.get(f"{side}/head/kernel")
    if kernel is None or not kernel.ndim:
        return HeadSpec("none", width, width)
    return HeadSpec("linear", width, kernel.shape[-1], bias=f"{side}/head/bias" in theirs)
