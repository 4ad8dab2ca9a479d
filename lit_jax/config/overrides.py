"""A recipe and its overrides -> a checked, frozen `Config`."""

import ast
import copy
import difflib
import functools
import os
import re
from collections.abc import Mapping
from typing import Any

import ml_collections
import pydantic

from input_pipeline.errors import InputError
from lit_jax.config.checks import TOKEN_HEADS, check_names, check_together
from lit_jax.config.fields import OPEN_FIELDS, Config, flatten
from lit_jax.config.recipes import assign

_DEFAULTS = flatten(Config())
_SPLIT_AT_COMMAS: tuple[str, ...] = (
    "sweep.seeds",
    "data.weights",
    "eval.tasks",
    "eval.few_shot",
    "data.keep_columns",
    "data.translation_columns",
    "blend",
)
_SPLIT_AT_COMMAS += ("image.feature_blocks", "text.feature_blocks")
_ADVICE = {
    "locking": "It is two letters, image then text: L (pretrained, locked), U (pretrained, trained) or u (random)",
    "image.variant": "It is a size (Ti, S, M, B, L, So400m, H or g) and a patch size, such as B/16",
    "data.templates": "Each template needs a {} for the class's name",
}


def build(base: ml_collections.ConfigDict | Config | Mapping[str, Any], changes: Mapping[str, Any] = {}) -> Config:
    """Applies overrides to a recipe, checks the result and freezes it.

    Args:
        base: A recipe's `ConfigDict`, which stays as it is, a `Config`, or nested dicts.
        changes: New values by dotted name. They may be text, as flags are. Fields that refer to them follow.

    Raises:
        InputError: A field is unknown, a value is out of range, or two contradict each other.
    """
    values = _DEFAULTS | flatten(base)
    values |= values["extra"]
    for name in values.keys() - _DEFAULTS.keys():  # the recipe's own fields, unless they look like typos
        if name not in values["extra"] and (not isinstance(base, ml_collections.ConfigDict) or _like(name, 0.8)):
            raise _unknown(name)
    changes = _typed(changes, values)
    if isinstance(base, ml_collections.ConfigDict):
        values |= _followers(base, changes)
    config = _validate(values | changes)
    if isinstance(base, ml_collections.ConfigDict) and config.sweep.variants:
        variants = [_followers(base, changes | variant) | variant for variant in config.sweep.variants]
        config = _validate(values | changes | {"sweep.variants": variants})
    check_together(config)
    check_names(config)
    return config


def _typed(changes: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """The changes with the types of their fields. One inside an open field becomes a change of that whole dict."""
    typed: dict[str, Any] = {}
    for name, value in changes.items():
        value, (section, _, key) = os.fspath(value) if isinstance(value, os.PathLike) else value, name.rpartition(".")
        if section in OPEN_FIELDS:
            typed[section] = typed.get(section, values[section]) | {key: _literal(value)}
        elif name in _DEFAULTS and name not in OPEN_FIELDS:
            typed[name] = _from_text(value, name)
        elif name in values:
            typed[name] = value if isinstance(values[name], str) else _literal(value)
        else:
            raise _unknown(name)
    checked = flatten(_validate(_DEFAULTS | typed))
    typed = {name: checked.get(name, value) for name, value in typed.items()}
    has_length = typed.get("steps") is not None or typed.get("epochs")
    return {"steps": None, "epochs": None} | typed if has_length else typed


def _followers(recipe: ml_collections.ConfigDict, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that take new values by referring to the changed ones."""
    before, changed = flatten(recipe), copy.deepcopy(recipe)
    with changed.ignore_type(), changed.unlocked():
        for name in changes.keys() & before.keys():
            assign(changed, name, changes[name])
    return {name: value for name, value in flatten(changed).items() if name not in changes and value != before[name]}


def _validate(values: Mapping[str, Any]) -> Config:
    nested: dict[str, Any] = {}
    for name in _DEFAULTS:
        section, _, leaf = name.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[leaf] = values[name]
    nested["extra"] = {name: value for name, value in values.items() if name not in _DEFAULTS}
    try:
        return _adapter().validate_python(nested)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        name = next(name for parts in (2, 1) if (name := ".".join(map(str, fault["loc"][:parts]))) in _DEFAULTS)
        advice = _ADVICE.get(name, fault["msg"]) if "pattern" in fault["type"] else fault["msg"]
        raise InputError(f"{name} cannot be {fault['input']!r}. {advice}.") from None


@functools.cache
def _adapter() -> pydantic.TypeAdapter[Config]:
    return pydantic.TypeAdapter(Config)


def _like(name: str, cutoff: float) -> list[str]:
    return difflib.get_close_matches(name, _DEFAULTS, 1, cutoff)


def _unknown(name: str) -> InputError:
    close = _like(name, 0.6) or [known for known in _DEFAULTS if known.endswith(f".{name}")]
    return InputError(f"The config has no field {name}." + (f" Did you mean {close[0]}?" if close else ""))


def _literal(value: Any) -> Any:
    """A flag's text as the Python value that it spells, or else as it is."""
    try:
        return (
            ast.literal_eval({"true": "True", "false": "False"}.get(value, value)) if isinstance(value, str) else value
        )
    except (ValueError, SyntaxError):
        return value


def _from_text(value: Any, name: str) -> Any:
    """Pydantic reads numbers and booleans from text. None and lists are left to us."""
    if not isinstance(value, str):
        return value
    if name == "data.store" and value.lower() in ("off", "false", "on", "true"):
        return "off" if value.lower() in ("off", "false") else None
    if value in ("None", "none", "") and not name.endswith(".head"):
        return () if isinstance(_DEFAULTS.get(name), tuple) else None
    if name == "data.templates" or isinstance(_DEFAULTS.get(name), tuple):
        if not re.match(r"[\[(]", value):
            return re.split(",|::", value) if name in _SPLIT_AT_COMMAS else [value]
        try:
            return ast.literal_eval(value)
        except (ValueError, SyntaxError):
            raise InputError(f"{name} cannot be {value}. Write a list as in Python: ['one', 'two'].") from None
    return (
        value.lower() if name.endswith(".head") and value.lower() in ("none", "linear", "mlp", *TOKEN_HEADS) else value
    )
