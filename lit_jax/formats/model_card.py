"""A model's README.md, in the form that the Hugging Face Hub shows. Made to be shared, it has no local paths."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lit_jax import __version__
from lit_jax.formats.bundle import Bundle
from lit_jax.models import two_tower

FILE = "README.md"

Facts = Mapping[str, Any]  # of the run that made a model: "config" as a dict, "step" and "scores". Each is optional.

_USAGE = """```python
import lit_jax

model = lit_jax.load(".")  # this folder, or its hub id
images = model.encode_images(["photo.jpg"])
texts = model.encode_texts(["a dog on a beach", "a cat"])
probabilities = model.classify(["photo.jpg"], ["dog", "cat"])
```"""

_LIMITS = """## Limits

The model knows what its towers' pretraining and its captions showed it, with their biases. Nothing here measures
fairness or safety, so test it on your own data before you rely on it. The licences of the pretrained towers and of the
training data still apply."""

_SOURCES = {
    "init": "Started from",
    "image.init": "Image tower from",
    "text.init": "Text tower from",
    "loss.teacher": "Teacher",
    "data.train": "Pairs",
    "data.eval": "Held-out pairs",
    "data.zero_shot": "Zero-shot classes",
}
_SETTINGS = {"locking": "Locking", "loss.name": "Loss", "batch_size": "Batch size", "seed": "Seed"}


def render(
    model: Bundle, facts: Facts | None = None, usage: str = _USAGE, library: str = "lit_jax", notice: str = ""
) -> str:
    facts = facts or {}
    sections = [
        f"---\nlibrary_name: {library}\npipeline_tag: zero-shot-image-classification\ntags:\n- lit_jax\n---",
        notice and f"> {notice}",
        "# An image-text model",
        f"It embeds images and texts in one space of {model.spec.text_head.outputs} dimensions, for search and "
        f"zero-shot classification. Written by lit_jax {__version__}.",
        f"## Use\n\n{usage}",
        _table("Model", ("", ""), _architecture(model)),
        _table("Training", ("", ""), _training(facts)),
        _table("Scores", ("Measure", "Value (shares run from 0 to 1)"), _scores(facts)),
        _LIMITS,
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _architecture(model: Bundle) -> dict[str, str]:
    spec, images, framing = model.spec, model.preprocessing, model.tokenizer.framing

    def tower(side: str) -> str:
        part, head = getattr(spec, side), getattr(spec, f"{side}_head")
        count = sum(math.prod(like.shape) for like in two_tower.part_shapes(side, part).values())
        pooling = getattr(part, "pooling", "mean")
        return f"{part.kind}, {part.width} wide, {count:,} parameters; pooling: {pooling}; head: {head.kind}"

    rows = {
        "Image tower": tower("image"),
        "Pictures": f"{images.size} x {images.size} RGB: {images.resize}, {images.interpolation}",
    }
    if spec.image.kind == "external":
        rows = {"Image tower": f"none: the model takes {spec.image.width} features computed elsewhere"}
    return rows | {
        "Text tower": tower("text"),
        "Texts": f"the first {framing.max_tokens} tokens, from a vocabulary of {model.tokenizer.vocabulary.size:,}",
    }


def _training(facts: Facts) -> dict[str, str]:
    def field(name: str) -> Any:
        value = facts.get("config")
        for key in name.split("."):
            value = (value or {}).get(key)
        return value

    rows = {
        label: ", ".join(_code(_public(part, is_data=name.startswith("data."))) for part in str(value).split("::"))
        for name, label in _SOURCES.items()
        if (value := field(name))
    }
    settings = {label: field(name) for name, label in _SETTINGS.items()} | {"Steps": facts.get("step")}
    return rows | {label: _code(value) for label, value in settings.items() if value is not None}


def _scores(facts: Facts) -> dict[str, str]:
    return {_code(name): f"{score:.3f}" for name, score in (facts.get("scores") or {}).items()}


def _public(source: str, is_data: bool) -> str:
    """A hub id whole. Of a path or an address only the last part, without any query, which may hold a token."""
    if not is_data and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not Path(source).exists():
        return source
    return Path(source.partition("?")[0] if "://" in source else source).name or "."


def _code(text: object) -> str:
    """A table's cell in which Markdown and HTML mean nothing."""
    line = " ".join(str(text).encode(errors="replace").decode().split())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    gap = " " * ("`" in line)
    return fence + gap + re.sub(r"\\*\|", r"\\|", line) + gap + fence


def _table(title: str, header: tuple[str, str], rows: dict[str, str]) -> str:
    lines = [f"| {left} | {right} |" for left, right in [header, ("---", "---"), *rows.items()]]
    return "\n".join([f"## {title}", "", *lines]) if rows else ""
