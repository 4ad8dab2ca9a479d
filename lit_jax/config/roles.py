"""The `Role` of each field of the config, by its dotted name."""

import dataclasses
from typing import Any

from lit_jax.config.fields import OPEN_FIELDS, Config
from lit_jax.config.setting import Condition, InAuto, Resume, Role

__all__ = ["ALL", "InAuto", "Resume", "Role", "of"]


def collect(section: Any, prefix: str = "", unless: tuple[Condition, ...] = ()) -> dict[str, Role]:
    """Returns the roles of a config class's fields, and of those of its sections."""
    found: dict[str, Role] = {}
    for field in dataclasses.fields(section):
        name = prefix + field.name
        if dataclasses.is_dataclass(field.type):
            found |= collect(field.type, f"{name}.", field.metadata.get("unless", ()))
        elif "role" in field.metadata:
            role = field.metadata["role"]
            found[name] = dataclasses.replace(role, unless=unless + role.unless)
        else:
            raise TypeError(f"The field {name} has no role. Declare it with setting().")
    return found


ALL = collect(Config)


def of(name: str) -> Role:
    """Returns a field's role. A key of an open field, such as `loss.options.margin`, has that field's."""
    section = name.rpartition(".")[0]
    if section in OPEN_FIELDS:
        return ALL[section]
    return ALL[name]
