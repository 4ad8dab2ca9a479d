"""Reads the text of a flag as a field's value. A value that is not text stays as it is."""

import ast
import re
from typing import Any

from input_pipeline.errors import InputError
from lit_jax.config.conditions import BUILT_IN_HEADS
from lit_jax.config.fields import DEFAULTS

# The lists whose items may have commas in them.
_NEVER_SPLIT = ("searches", "data.templates", "data.caption_templates", "sweep.variants")
_STORE_SWITCH = {"off": "off", "false": "off", "on": None, "true": None}
_BOOLEANS = {"true": True, "false": False}


def field_value(name: str, text: Any) -> Any:
    """Returns a field's value, as far as pydantic cannot read it: that does numbers and booleans, but not lists."""
    if not isinstance(text, str):
        return text
    if name == "data.store" and text.lower() in _STORE_SWITCH:
        return _STORE_SWITCH[text.lower()]
    if name.endswith(".head"):  # none is a head's name here
        return text.lower() if text.lower() in BUILT_IN_HEADS else text
    is_tuple = isinstance(DEFAULTS[name], tuple)
    if text in ("None", "none", ""):
        return () if is_tuple else None
    if is_tuple or name == "data.templates":
        return _items(name, text)
    return text


def literal(text: Any) -> Any:
    """Returns the Python value that the text spells, or else the text."""
    if not isinstance(text, str):
        return text
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _items(name: str, text: str) -> Any:
    if text.startswith(("[", "(")):
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError):
            raise InputError(f"{name} cannot be {text}. Write a list as in Python: ['one', 'two'].") from None
    if name in _NEVER_SPLIT:
        return [text]
    return re.split(",|::", text)
