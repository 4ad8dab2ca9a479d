"""Another library's names and shapes for our weights. One table serves both reading and writing."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from lit_jax.formats.bundle import check_weights
from lit_jax.models import two_tower
from lit_jax.models.two_tower import Weights

Shape = tuple[int, ...]
Form = Callable[[Shape, Any], Shape]  # our shape and the tower's spec -> the same values in their shape


class Style(NamedTuple):
    leaves: dict[str, str]  # what follows a layer's name
    kernel_axes: dict[int, Shape]  # by rank. Ours are [in, out] and [y, x, in, out].


TORCH = Style(
    {"kernel": ".weight", "scale": ".weight", "bias": ".bias"}
    | {"running_mean": ".running_mean", "running_variance": ".running_var"},
    {2: (1, 0), 4: (3, 2, 0, 1)},
)
FLAX = Style({"kernel": "/kernel", "scale": "/scale", "bias": "/bias"}, {})

PATCHES: dict[str, Form] = {"patches.kernel": lambda shape, spec: (spec.patch, spec.patch, 3, shape[1])}


def leading_ones(count: int) -> Form:
    return lambda shape, _: (1,) * count + shape


class Piece(NamedTuple):
    """One of our weights, and how it becomes theirs: a reshape to `form`, then a transposition."""

    name: str
    shape: Shape
    form: Shape
    axes: Shape


Places = dict[str, list[Piece]]  # by their name. Several pieces are stacked along the first axis.


@dataclasses.dataclass(frozen=True)
class Layout:
    """`names` maps our layers, or single weights, to theirs. Layers that share a name are stacked in the table's order.

    The numbers in our names are {i}, {j} and {k}. Theirs may also count from one as {I}, {J} and {K}, or give
    {k} as a {letter}.
    """

    names: dict[str, str]
    forms: dict[str, Form] = dataclasses.field(default_factory=dict)
    style: Style = TORCH
    root: str = ""  # a checkpoint that holds more than the tower keeps it under this name
    unused: str = "(?!)"  # a pattern for the weights that are no part of a tower
    respellings: tuple[tuple[str, str], ...] = ()  # from the names in older files to those in the table

    def places(self, part: str, spec: two_tower.Part, prefix: str = "") -> Places:
        """Returns where the weights of one part of a model go. Their names start with `prefix`."""
        rows = list(self.names)
        found = []
        for ours, like in two_tower.part_shapes(part, spec).items():
            pattern, numbers = _pattern(ours.removeprefix(f"{part}."))
            layer, _, leaf = pattern.rpartition(".")
            if pattern in self.names:
                row, suffix = pattern, ""
            else:
                row, suffix = layer, self.style.leaves[leaf]
            form = like.shape
            if pattern in self.forms:
                form = self.forms[pattern](like.shape, spec)
            axes = tuple(range(len(form)))
            if leaf == "kernel":
                axes = self.style.kernel_axes.get(len(form), axes)
            piece = Piece(ours, like.shape, form, axes)
            found.append((rows.index(row), prefix + self.names[row].format(**numbers) + suffix, piece))
        places: Places = {}
        for _, theirs, piece in sorted(found):
            places.setdefault(theirs, []).append(piece)
        return places

    def select(self, theirs: Weights) -> Weights:
        """Returns the tower's own weights in a checkpoint, spelled as in the table."""
        if any(name.startswith(self.root) for name in theirs):
            theirs = under(self.root, theirs)
        for old, new in self.respellings:
            theirs = {re.sub(old, new, name): weight for name, weight in theirs.items()}
        return {name: weight for name, weight in theirs.items() if weight.size and not re.match(self.unused, name)}

    def read(self, source: object, theirs: Weights, part: str, spec: two_tower.Part) -> Weights:
        return read(source, self.select(theirs), self.places(part, spec))


def within(ours: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    """Returns rows of a table whose names start alike."""
    return {ours + our: theirs + their for our, their in names.items()}


def scalar(ours: str, shape: Shape = ()) -> list[Piece]:
    return [Piece(ours, (), shape, tuple(range(len(shape))))]


def under(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


def write(ours: Weights, places: Places) -> Weights:
    theirs = {}
    for name, pieces in places.items():
        parts = [np.asarray(ours[piece.name]).reshape(piece.form).transpose(piece.axes) for piece in pieces]
        theirs[name] = np.asarray(np.concatenate(parts) if len(parts) > 1 else parts[0], order="C")
    return theirs


def read(source: object, theirs: Weights, places: Places) -> Weights:
    """Refuses a missing, unused or misshapen weight, by its name in `source`."""
    check_weights(source, theirs, their_shapes(places))
    ours = {}
    for name, pieces in places.items():
        parts = np.split(theirs[name], len(pieces)) if len(pieces) > 1 else [theirs[name]]
        for piece, part in zip(pieces, parts, strict=True):
            ours[piece.name] = np.asarray(part.transpose(np.argsort(piece.axes)).reshape(piece.shape), order="C")
    return ours


def their_shapes(places: Places) -> Weights:
    shapes = {}
    for name, pieces in places.items():
        shape = [pieces[0].form[axis] for axis in pieces[0].axes]
        if len(pieces) > 1:
            shape[0] *= len(pieces)
        shapes[name] = jax.ShapeDtypeStruct(shape, np.float32)
    return shapes


def _pattern(name: str) -> tuple[str, dict[str, Any]]:
    """`stages.1.0.norms.2.bias` -> `stages.{i}.{j}.norms.{k}.bias`, and what the fields stand for."""
    numbers = dict(zip("ijk", map(int, re.findall(r"\d+", name)), strict=False))
    pattern = re.sub(r"\d+", "{}", name).format("{i}", "{j}", "{k}")
    from_one = {field.upper(): number + 1 for field, number in numbers.items()}
    return pattern, numbers | from_one | {"letter": "abc"[numbers.get("k", 0)]}
