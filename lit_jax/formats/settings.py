"""Other libraries' JSON files of settings, in which every key is followed, known to be harmless, or refused by name.

    with Settings.read(path) as config:
        width = config.get("hidden_size", Width, 768)  # followed, and checked for its type and range
        config.require(num_channels=3)                 # followed only at this value
        config.ignore("*dropout* architectures")       # harmless

Leaving the block refuses each key that was left over. A null counts as absent, or as false for a flag that is
usually on, as it does in Python.
"""

import functools
import json
import os
import reprlib
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, NoReturn, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from input_pipeline.errors import InputError
from input_pipeline.io import files

MAX_BYTES = 1 << 24  # 22,000 class names with their descriptions take a fifth of this
IGNORE = "LIT_JAX_IGNORE_SETTINGS"  # keys that the user vouches for, with commas between
_NEEDED: Any = object()
_MOST_SHOWN = 8  # keys in one message


def _one_or(count: int) -> BeforeValidator:
    """Lets a single value, bare or in a list, stand for `count` equal ones."""

    def repeat(value: Any) -> Any:
        if not isinstance(value, list):
            return [value] * count
        if len(value) == 1:
            return value * count
        return value

    return BeforeValidator(repeat)


def _square(sides: list[int]) -> int:
    if sides[0] != sides[1]:
        raise ValueError("lit_jax takes only squares")
    return sides[0]


def whole(least: int, most: int) -> Any:
    """Returns the type of a whole number in this range, which may be written as 2.0."""
    as_int = BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x)
    return Annotated[int, Field(ge=least, le=most), as_int]


# The limits are far above any published model, and keep a damaged file from taking minutes or gigabytes.
Depth: Any = whole(1, 64)
Width: Any = whole(1, 1 << 16)
Count: Any = whole(1, 1 << 24)
Index: Any = whole(0, 1 << 24)
Side: Any = whole(1, 4096)
Flag: Any = Annotated[bool, BeforeValidator(lambda x: bool(x) if x in (0, 1) else x)]
Positive: Any = Annotated[float, Field(ge=1e-30, le=1e12)]
Ratio: Any = Annotated[float, Field(gt=0, le=64)]  # of an MLP's width to its tower's
CropFraction: Any = Annotated[float, Field(ge=0.25, le=4)]
Sides: Any = Annotated[list[Side], Field(min_length=2, max_length=2), _one_or(2)]
Square: Any = Annotated[Sides, AfterValidator(_square)]
Mean: Any = Annotated[list[Annotated[float, Field(ge=-1e6, le=1e6)]], Field(min_length=3, max_length=3), _one_or(3)]
Deviation: Any = Annotated[list[Positive], Field(min_length=3, max_length=3), _one_or(3)]
Stages: Any = Annotated[list[Depth], Field(min_length=1, max_length=6)]


class Settings:
    """One JSON object, which remembers the keys that were looked at."""

    def __init__(self, path: Path, values: Any, within: str = "") -> None:
        if not isinstance(values, dict):
            raise InputError(f"{path} has {reprlib.repr(values)} where {within.rstrip('.') or 'settings'} should be.")
        self.path = path
        self._within = within
        self._values = {key: value for key, value in values.items() if value is not None}
        self._nulls = values.keys() - self._values.keys()
        self._seen: set[str] = set()
        self._harmless = os.environ.get(IGNORE, "").replace(",", " ").split()
        self._sections: list[Settings] = []

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> Self:
        if optional and not path.exists():
            return cls(path, {})
        return cls(path, read_json(path))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error:
            return
        unknown = self._left_over()[:_MOST_SHOWN]
        if unknown:
            keys = ",".join(key[:60] for key, _ in unknown)
            raise InputError(
                f"{self.path} has {', '.join(shown for _, shown in unknown)}, which lit_jax does not follow. "
                f"If that cannot change the model's output, set {IGNORE}={keys}."
            )

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def is_null(self, key: str) -> bool:
        """Tells whether the file sets `key` to null, for the few keys where that differs from leaving it out."""
        return key in self._nulls

    def keys(self) -> list[str]:
        return list(self._values)

    def get(self, key: str, kind: Any, default: Any = _NEEDED) -> Any:
        """Returns the value of `key`, which must be of the type `kind`. Without a default, it must be there."""
        self._seen.add(key)
        if key not in self._values:
            if default is _NEEDED:
                raise InputError(f"{self.path} does not give {self._within}{key}.")
            if kind is Flag and default is True and key in self._nulls:
                return False
            return default
        try:
            return _adapter(kind).validate_python(self._values[key], strict=True)
        except ValueError as error:
            self.refuse(key, error.errors()[0]["msg"].removeprefix("Value error, ").lower())  # type: ignore[attr-defined]

    def one_of(self, key: str, known: Collection[Any], default: Any = _NEEDED) -> Any:
        """Returns the value of `key`, which must be among those `known`."""
        value = self.get(key, Flag if isinstance(default, bool) else Any, default)
        if value not in list(known):
            self.refuse(key, f"here lit_jax reads {', '.join(map(str, known))}")
        return value

    def require(self, **usual: Any) -> None:
        """Refuses the variants that lit_jax does not compute, whose weights might well fit."""
        for key, value in usual.items():
            self.one_of(key, [value], value)

    def ignore(self, patterns: str) -> None:
        """Declares that keys which match these shell patterns, with spaces between, cannot change the output."""
        self._harmless += patterns.split()

    def section(self, key: str) -> "Settings":
        """Returns a nested object, or an empty one. Its keys are held to the same rule."""
        section = Settings(self.path, self.get(key, Any, {}), f"{self._within}{key}.")
        self._sections.append(section)
        return section

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise InputError(f"{self.path} has {self._show(key)}, but {reason}.")

    def _show(self, key: str) -> str:
        value = self._values.get(key, "null" if key in self._nulls else "(the default)")
        shown = value[:80] if isinstance(value, str) else reprlib.repr(value)
        return json.dumps(f"{self._within}{key[:60]}={shown}")[1:-1]  # on one line, and safe to print

    def _left_over(self) -> list[tuple[str, str]]:
        """Returns the first keys that nobody read or called harmless, each with its text for a message."""
        unknown = []
        for key, value in self._values.items():
            if key in self._seen or value in ([], {}):
                continue
            if not any(fnmatchcase(key, pattern) for pattern in self._harmless):
                unknown.append((key, self._show(key)))
            if len(unknown) == _MOST_SHOWN:
                break
        for section in self._sections:
            unknown += section._left_over()
        return unknown


def read_json(path: Path) -> Any:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a model's settings.")
    return files.read_json(path)


_adapter: Any = functools.cache(TypeAdapter)
