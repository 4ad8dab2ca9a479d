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


def _one_or(count: int) -> BeforeValidator:
    """A single value, bare or in a list, stands for `count` equal ones."""
    return BeforeValidator(lambda x: (x * count if len(x) == 1 else x) if isinstance(x, list) else [x] * count)


def _square(sides: list[int]) -> int:
    if sides[0] != sides[1]:
        raise ValueError("lit_jax takes only squares")
    return sides[0]


def whole(least: int, most: int) -> Any:
    """The type of a whole number in this range, which may be written as 2.0."""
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
Share: Any = Annotated[float, Field(ge=0.25, le=4)]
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
        self.path, self._within = path, within
        self._values = {key: value for key, value in values.items() if value is not None}
        self._nulls = values.keys() - self._values.keys()
        self._seen: set[str] = set()
        self._harmless = os.environ.get(IGNORE, "").replace(",", " ").split()
        self._sections: list[Settings] = []

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> Self:
        return cls(path, {} if optional and not path.exists() else read_json(path))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if not error and (unknown := self._left_over()):
            keys = ",".join(key[:60] for key, _ in unknown[:8])
            raise InputError(
                f"{self.path} has {', '.join(shown for _, shown in unknown[:8])}, which lit_jax does not follow. "
                f"If that cannot change the model's output, set {IGNORE}={keys}."
            )

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def keys(self) -> list[str]:
        return list(self._values)

    def get(self, key: str, kind: Any, default: Any = _NEEDED) -> Any:
        """The value of `key`, which must be of the type `kind`. Without a default, it must be there."""
        self._seen.add(key)
        if key not in self._values:
            if default is _NEEDED:
                raise InputError(f"{self.path} does not give {self._within}{key}.")
            return False if kind is Flag and default is True and key in self._nulls else default
        try:
            return _adapter(kind).validate_python(self._values[key], strict=True)
        except ValueError as error:
            self.refuse(key, error.errors()[0]["msg"].removeprefix("Value error, ").lower())  # type: ignore[attr-defined]

    def one_of(self, key: str, known: Collection[Any], default: Any = _NEEDED) -> Any:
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
        """A nested object, or an empty one. Its keys are held to the same rule."""
        self._sections.append(Settings(self.path, self.get(key, Any, {}), f"{self._within}{key}."))
        return self._sections[-1]

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise InputError(f"{self.path} has {self._show(key)}, but {reason}.")

    def _show(self, key: str) -> str:
        value = self._values.get(key, "null" if key in self._nulls else "(the default)")
        shown = value[:80] if isinstance(value, str) else reprlib.repr(value)
        return json.dumps(f"{self._within}{key[:60]}={shown}")[1:-1]  # on one line, and safe to print

    def _left_over(self) -> list[tuple[str, str]]:
        unread = (key for key, value in self._values.items() if key not in self._seen and value not in ([], {}))
        unknown = (key for key in unread if not any(fnmatchcase(key, pattern) for pattern in self._harmless))
        mine = [(key, self._show(key)) for key, _ in zip(unknown, range(8), strict=False)]
        return mine + [each for section in self._sections for each in section._left_over()]


def read_json(path: Path) -> Any:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a model's settings.")
    return files.read_json(path)


_adapter: Any = functools.cache(TypeAdapter)
