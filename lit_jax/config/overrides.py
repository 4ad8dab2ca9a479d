"""A recipe and its overrides -> a checked, frozen `Config`."""

import ast
import difflib
import re
from collections.abc import Mapping
from typing import Any

import ml_collections
import pydantic

from input_pipeline.errors import InputError
from lit_jax.config.checks import check_together
from lit_jax.config.fields import Config, flatten

_SPLIT_AT_COMMAS = ("sweep.seeds", "data.weights", "eval.tasks", "eval.few_shot")
_ADVICE = {
    "locking": "It is two letters, image then text: L (pretrained, locked), U (pretrained, trained) or u (random)",
    "image.variant": "It is a size (Ti, S, M, B, L, So400m, H or g) and a patch size, such as B/16",
    "data.templates": "Each template needs a {} for the class's name",
}


def build(base: ml_collections.ConfigDict | Config | Mapping[str, Any], changes: Mapping[str, Any] = {}) -> Config:
    """`base` with `changes`, checked. Changes go by dotted name, and may be text, as flags are."""
    known = flatten(Config())
    values = known | flatten(base)
    changes = {name: _from_text(value, name, known) for name, value in changes.items()}
    if changes.get("steps") or changes.get("epochs"):  # either replaces the other
        values |= {"steps": None, "epochs": None}
    values |= changes
    nested: dict[str, Any] = {}
    for name, value in values.items():
        if name not in known:
            close = difflib.get_close_matches(name, known, 1) or [k for k in known if k.endswith(f".{name}")]
            raise InputError(f"The config has no field {name}." + (f" Did you mean {close[0]}?" if close else ""))
        section, _, leaf = name.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[leaf] = value
    try:
        config = pydantic.TypeAdapter(Config).validate_python(nested)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(part for part in fault["loc"] if isinstance(part, str))
        advice = _ADVICE.get(name, fault["msg"]) if "pattern" in fault["type"] else fault["msg"]
        raise InputError(f"{name} cannot be {fault['input']!r}. {advice}.") from None
    check_together(config)
    return config


def _from_text(value: Any, name: str, known: Mapping[str, Any]) -> Any:
    """Pydantic reads numbers and booleans from text. None and lists are left to us."""
    if not isinstance(value, str):
        return value
    if name == "data.store" and value.lower() in ("off", "false", "on", "true"):
        return "off" if value.lower() in ("off", "false") else None
    if value in ("None", "none", "") and not name.endswith(".head"):
        return () if isinstance(known.get(name), tuple) else None
    if name == "data.templates" or isinstance(known.get(name), tuple):
        if not re.match(r"[\[(]", value):
            return re.split(",|::", value) if name in _SPLIT_AT_COMMAS else [value]
        try:
            return ast.literal_eval(value)
        except (ValueError, SyntaxError):
            raise InputError(f"{name} cannot be {value}. Write a list as in Python: ['one', 'two'].") from None
    return value.lower() if name.endswith(".head") else value
