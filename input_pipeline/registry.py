"""Things that a config chooses by name: losses, heads, towers and sources, ours and the user's alike."""

from collections.abc import Callable
from typing import NoReturn, TypeVar

from input_pipeline.errors import InputError

Entry = TypeVar("Entry")


class Registry(dict[str, Entry]):
    """A dict whose unknown names are errors that list the known ones."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def register(self, name: str) -> Callable[[Entry], Entry]:
        """A decorator. A later entry replaces an earlier one, so that a notebook's cell can be run again."""

        def add(entry: Entry) -> Entry:
            self[name] = entry
            return entry

        return add

    def __missing__(self, name: str) -> NoReturn:
        raise InputError(
            f"There is no {self.kind} named {name!r}. The known ones are: {', '.join(sorted(self))}. "
            f"For one of your own, first import the file that calls lit_jax.register_{self.kind.replace(' ', '_')}."
        )
