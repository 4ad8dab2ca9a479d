"""A recipe and its overrides -> a checked, frozen `Config`."""

import copy
import difflib
import functools
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import pydantic
from ml_collections import ConfigDict

from input_pipeline.errors import InputError
from lit_jax.config import from_text
from lit_jax.config.checks import check_names, check_together
from lit_jax.config.fields import DEFAULTS, OPEN_FIELDS, Config, flatten
from lit_jax.config.recipes import assign

Base: TypeAlias = ConfigDict | Config | Mapping[str, Any]

# How alike two names must be, by difflib's ratio.
TYPO = 0.8  # for a recipe's own field to count as a mistyped one of ours
SUGGESTION = 0.6

# These stand in for pydantic's message, which would show a regular expression.
_ADVICE = {
    "locking": "It is two letters, image then text: L (pretrained, locked), U (pretrained, trained) or u (random)",
    "image.variant": "It is a size (Ti, S, M, B, L, So400m, H or g) and a patch size, such as B/16",
    "data.templates": "Each template needs a {} for the class's name",
}


def build(base: ConfigDict | Config | Mapping[str, Any], changes: Mapping[str, Any] = {}) -> Config:
    """Applies overrides to a recipe, checks the result and freezes it.

    Args:
        base: A recipe's `ConfigDict`, which stays as it is, a `Config`, or nested dicts.
        changes: New values by dotted name. They may be text, as flags are. Fields that refer to them follow.

    Raises:
        InputError: A field is unknown, a value is out of range, or two contradict each other.
    """
    values = _values(base)
    changes = _typed(changes, values)
    if changes.get("text.max_tokens") and values["text.change_length"] == "if_harmless":
        # A recipe's length is meant for any tower. The user's is meant for this one, so it is followed or refused.
        changes = {"text.change_length": "if_trained"} | changes
    values = values | _followers(base, changes) | changes
    config = _validate(values)
    if config.sweep.variants:
        # A `Config` holds no references, so each variant lists the fields that follow its own.
        variants = [_followers(base, changes | variant) | variant for variant in config.sweep.variants]
        config = _validate(values | {"sweep.variants": variants})
    check_together(config)
    check_names(config)
    return config


def followers_of(name: str, base: Base, changes: Mapping[str, Any]) -> set[str]:
    """Returns the fields that would have other values without the change of `name`, because they refer to it."""
    values = _values(base)
    others = {other: value for other, value in changes.items() if other != name}
    with_it = values | _followers(base, _typed(changes, values))
    without_it = values | _followers(base, _typed(others, values))
    return {field for field in values if field != name and with_it[field] != without_it[field]}


def _values(base: Base) -> dict[str, Any]:
    """Returns every field's value by dotted name. A recipe may add fields, unless they look like typos."""
    values = DEFAULTS | flatten(base)
    added = values.keys() - DEFAULTS.keys() - values["extra"].keys()
    for name in sorted(added):
        if not isinstance(base, ConfigDict) or _alike(name, TYPO):
            raise _unknown(name)
    return values | values["extra"]


def _typed(changes: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the changes in the types of their fields. One inside an open field becomes a change of that dict."""
    typed: dict[str, Any] = {}
    for name, value in changes.items():
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        section, _, key = name.rpartition(".")
        if section in OPEN_FIELDS:
            typed[section] = typed.get(section, values[section]) | {key: from_text.literal(value)}
        elif name not in values:
            raise _unknown(name)
        elif name in DEFAULTS and name not in OPEN_FIELDS:
            typed[name] = from_text.field_value(name, value)
        elif isinstance(values[name], str):
            typed[name] = value
        else:
            typed[name] = from_text.literal(value)

    # Pydantic turns text into numbers, which the fields that follow these may need.
    converted = flatten(_validate(DEFAULTS | typed))
    typed = {name: converted.get(name, value) for name, value in typed.items()}
    if typed.get("steps") is not None or typed.get("epochs"):  # either replaces the other
        return {"steps": None, "epochs": None} | typed
    return typed


def _followers(base: Base, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields that take new values by referring to the changed ones. Only a recipe has references."""
    if not isinstance(base, ConfigDict):
        return {}
    before = flatten(base)
    changed = copy.deepcopy(base)
    with changed.ignore_type(), changed.unlocked():
        for name in changes.keys() & before.keys():
            assign(changed, name, changes[name])
    return {name: value for name, value in flatten(changed).items() if name not in changes and value != before[name]}


def _validate(values: Mapping[str, Any]) -> Config:
    nested: dict[str, Any] = {}
    for name in DEFAULTS:
        section, _, leaf = name.rpartition(".")
        if section:
            nested.setdefault(section, {})[leaf] = values[name]
        else:
            nested[leaf] = values[name]
    nested["extra"] = {name: value for name, value in values.items() if name not in DEFAULTS}
    try:
        return _adapter().validate_python(nested)
    except pydantic.ValidationError as error:
        raise _invalid(error.errors()[0]) from None


@functools.cache
def _adapter() -> pydantic.TypeAdapter[Config]:
    return pydantic.TypeAdapter(Config)


def _invalid(fault: Mapping[str, Any]) -> InputError:
    """Returns the error for a fault that pydantic found. Its location may go on inside the field, as into a list."""
    location = [str(part) for part in fault["loc"]]
    name = location[0] if location[0] in DEFAULTS else ".".join(location[:2])
    advice = fault["msg"]
    if "pattern" in fault["type"]:
        advice = _ADVICE.get(name, advice)
    return InputError(f"{name} cannot be {fault['input']!r}. {advice}.")


def _alike(name: str, cutoff: float) -> list[str]:
    return difflib.get_close_matches(name, DEFAULTS, 1, cutoff)


def _unknown(name: str) -> InputError:
    in_a_section = [known for known in DEFAULTS if known.endswith(f".{name}")]
    suggestions = _alike(name, SUGGESTION) or in_a_section
    if suggestions:
        return InputError(f"The config has no field {name}. Did you mean {suggestions[0]}?")
    return InputError(f"The config has no field {name}.")
