"""Other libraries' JSON files of settings. One that is absent or unknown is reported as the file's fault."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from input_pipeline.errors import InputError
from input_pipeline.io.files import read_json


class Settings(dict[str, Any]):
    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.path = path

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> "Settings":
        values = {} if optional and not path.exists() else read_json(path)
        if not isinstance(values, dict):
            raise InputError(f"{path} does not hold a model's settings.")
        return cls(path, values)

    def __missing__(self, key: str) -> Any:
        raise InputError(f"{self.path} does not give {key}.")

    def one_of(self, key: str, known: Collection[Any], default: Any = None) -> Any:
        value = self.get(key, default)
        if value not in list(known):
            raise InputError(f"{self.path} has {key} {value}, but here lit_jax reads {', '.join(map(str, known))}.")
        return value

    def require(self, **usual: Any) -> None:
        """Refuses the variants of an architecture that we do not compute, whose weights might well fit."""
        for key, value in usual.items():
            self.one_of(key, [value], value)
