"""Sentence Transformers' folders: the modules that follow a transformer, the default prompt, and the limits."""

import dataclasses
from pathlib import Path
from typing import Any, Literal, NamedTuple

from input_pipeline.errors import InputError
from lit_jax.formats import hub
from lit_jax.formats.bundle import TextTower, built_in
from lit_jax.formats.huggingface.tokenizer import Length
from lit_jax.formats.layout import Piece, read
from lit_jax.formats.settings import Flag, Settings, Width, read_json
from lit_jax.models.pooling import ProjectionSpec
from lit_jax.models.text import TextSpec
from lit_jax.models.two_tower import Weights

# Their name -> ours, and the flag that older files set. Several flags join their results in this order.
_POOLINGS: dict[str, tuple[Any, str]] = {
    "cls": ("first", "cls_token"),
    "max": ("max", "max_tokens"),
    "mean": ("mean", "mean_tokens"),
    "mean_sqrt_len_tokens": ("sqrt_mean", "mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "weightedmean_tokens"),
    "lasttoken": ("last", "lasttoken"),
}
_ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU")
# The modules that may come first, second, and later.
_ORDER = [["Transformer", "CLIPModel"], ["Pooling", "Normalize"], ["Dense", "LayerNorm", "Normalize", "Dropout"]]


class Module(NamedTuple):
    kind: str
    folder: Path


def modules(folder: Path) -> list[Module]:
    """Returns what modules.json lists, with a transformer first. Any other folder counts as one transformer."""
    path = folder / "modules.json"
    if not path.exists():
        found = [Module("Transformer", folder)]
        if (folder / "1_Pooling/config.json").exists():
            found.append(Module("Pooling", folder / "1_Pooling"))
        return found
    listed = read_json(path)
    if not isinstance(listed, list) or not 1 <= len(listed) <= 16:
        raise InputError(f"{path} does not list from 1 to 16 modules.")
    return [_module(path, entry, place) for place, entry in enumerate(listed)]


def _module(path: Path, entry: Any, place: int) -> Module:
    with Settings(path, entry, f"{place}.") as module:
        module.ignore("idx name kwargs")  # the last only names what a caller may pass on
        name = module.get("type", str)
        kind = name.rpartition(".")[2]
        allowed = _ORDER[min(place, 2)]
        if not name.startswith("sentence_transformers.") or kind not in allowed:
            module.refuse("type", f"in that place lit_jax follows only Sentence Transformers' {', '.join(allowed)}")
        inside = module.get("path", str, "")
        if not inside.isprintable() or len(inside) > 100 or inside.startswith("/") or ".." in inside:
            module.refuse("path", "a module must lie within the model's folder")
        if kind == "CLIPModel":  # the older name of a Transformer that holds a CLIP
            kind = "Transformer"
        return Module(kind, path.parent / inside)


def transformer_options(folder: Path) -> dict[str, Any]:
    """Reads the `most` tokens of a text and whether to `lower` it, from sentence_bert_config.json or an older name."""
    path = min(folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json")
    with Settings.read(path, optional=True) as config:
        config.ignore("unpad_inputs query_length document_length module_output_name backend")
        config.require(transformer_task="feature-extraction")
        modalities = config.section("modality_config")
        modalities.ignore("image audio video")
        text = modalities.section("text")
        if text.one_of("method", ["forward", "get_text_features"], "forward") == "forward":
            text.require(method_output_name="last_hidden_state")
        text.ignore("method_output_name")
        return {"most": config.get("max_seq_length", Length, None), "lower": config.get("do_lower_case", Flag, False)}


def extend(tower: TextTower, folder: Path, following: list[Module], weights: bool) -> TextTower:
    """Adds the modules that follow a tower, and makes the default prompt of the model in `folder` its prefix."""
    spec = built_in(tower.spec)
    ours = dict(tower.weights)
    following = [module for module in following if module.kind != "Dropout"]
    while following and following[-1].kind == "Normalize":  # a tower's head ends in unit length anyway
        following.pop()
    for module in following:
        with Settings.read(module.folder / "config.json", optional=module.kind == "Normalize") as config:
            if module.kind == "Pooling":
                spec = _pooling(config, spec)
                continue
            projection = _projection(config, module.kind, spec.width)
        if weights and module.kind != "Normalize":
            ours |= _weights(module.folder, projection, f"text.projections.{len(spec.projections)}.")
        spec = dataclasses.replace(spec, projections=(*spec.projections, projection))

    with Settings.read(folder / "config_sentence_transformers.json", optional=True) as config:
        config.ignore("__version__ requirements similarity_fn_name")
        config.require(model_type="SentenceTransformer")
        prompts = config.section("prompts")
        prompts.ignore("*")  # the others are for callers who name one
        default = config.one_of("default_prompt_name", [None, "query", "document", *prompts.keys()[:32]], None)
        prefix = "" if default is None else prompts.get(default, str, "")
        width = config.get("truncate_dim", Width, spec.width)
        if width < spec.width:
            truncation = ProjectionSpec("truncate", spec.width, width)
            spec = dataclasses.replace(spec, projections=(*spec.projections, truncation))
    return TextTower(spec, ours, tower.tokenizer).with_prefix(prefix)


def _pooling(config: Settings, spec: TextSpec) -> TextSpec:
    config.ignore("embedding_dimension word_embedding_dimension")
    flagged = [mode for mode, (_, flag) in _POOLINGS.items() if config.get(f"pooling_mode_{flag}", Flag, False)]
    mode: Any = Literal[tuple(_POOLINGS)]
    modes = config.get("pooling_mode", mode | list[mode], flagged or "mean")
    if isinstance(modes, str):
        modes = [modes]
    if not 1 <= len(modes) <= len(_POOLINGS):
        config.refuse("pooling_mode", f"it should name from 1 to {len(_POOLINGS)} modes")
    first, *more = [_POOLINGS[name][0] for name in modes]
    unpooled = None if config.get("include_prompt", Flag, True) else 0
    return dataclasses.replace(spec, pooling=first, more_poolings=tuple(more), unpooled_prefix=unpooled)


def _projection(config: Settings, kind: str, width: int) -> ProjectionSpec:
    config.require(module_input_name="sentence_embedding", module_output_name="sentence_embedding")
    if kind == "Normalize":
        return ProjectionSpec("normalize", width, width)
    if kind == "LayerNorm":
        config.require(dimension=width)
        return ProjectionSpec("layer_norm", width, width)
    config.require(in_features=width)
    path = config.get("activation_function", str, "torch.nn.Tanh")
    activation: Any = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or activation not in _ACTIVATIONS:
        config.refuse("activation_function", f"a Dense module here takes PyTorch's {', '.join(_ACTIVATIONS)}")
    bias = config.get("bias", Flag, True)
    residual = config.get("use_residual", Flag, False)
    return ProjectionSpec("dense", width, config.get("out_features", Width), bias, activation.lower(), residual)


def _weights(folder: Path, spec: ProjectionSpec, prefix: str) -> Weights:
    def vector(name: str) -> list[Piece]:
        return [Piece(prefix + name, (spec.outputs,), (spec.outputs,), (0,))]

    def matrix(name: str) -> list[Piece]:
        shape = spec.inputs, spec.outputs
        return [Piece(prefix + name, shape, shape, (1, 0))]

    if spec.kind == "dense":
        places = {"linear.weight": matrix("dense.kernel")}
        if spec.bias:
            places["linear.bias"] = vector("dense.bias")
        if spec.residual and spec.inputs != spec.outputs:
            places["residual.weight"] = matrix("shortcut.kernel")
    else:
        places = {"norm.weight": vector("norm.scale"), "norm.bias": vector("norm.bias")}
    return read(folder, hub.read_weights(folder), places)
