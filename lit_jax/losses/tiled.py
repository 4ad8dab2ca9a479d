"""The engine under every loss: a sweep over an N x N matrix, one tile at a time, on all devices.

A loss keeps a *table* of arrays that have an entry for each pair. A sweep shows it each tile, as the entries of
the tile's rows and of its columns, and reduces what the loss returns to one result a row and one a column. Across
devices, each takes its own rows against the all-gathered columns, and the column results are reduce-scattered.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

TILE = 4096
NOTHING = -1e30  # the logit of a masked entry: unlike -inf, it never makes a NaN

Embeddings = Float[Array, "n d"]
Scalar = Float[ArrayLike, ""]
Table = dict[str, Array]
Logits = Float[Array, "rows columns"]


class Tile(NamedTuple):
    row: Table
    column: Table

    @property
    def diagonal(self) -> Bool[Array, "rows columns"]:
        return self.row["index"][:, None] == self.column["index"]

    @property
    def counted(self) -> Bool[Array, "rows columns"]:
        """True for the entries that count: positives, and negatives, which differ in both group and caption."""
        negative = self.row["group"][:, None] != self.column["group"]
        if "caption" in self.row:
            negative &= self.row["caption"][:, None] != self.column["caption"]
        return self.row["valid"][:, None] & self.column["valid"] & (negative | self.diagonal)

    def dot(self, row: str, column: str) -> Logits:
        return _product("id,jd->ij", self.row[row], self.column[column])

    def embedding_gradients(self, gradient: Logits) -> tuple[Float[Array, "rows d"], Float[Array, "columns d"]]:
        """Carries the gradient at the cosines back to the rows' images and the columns' texts."""
        image, text = self.row["image"], self.column["text"]
        gradient = gradient.astype(image.dtype)
        return (
            _product("ij,jd->id", gradient, text),
            _product("ij,id->jd", gradient, image),
        )


def _product(subscripts: str, left: Array, right: Array) -> Array:
    precision = "highest" if left.dtype == jnp.float32 else None  # accelerators would round float32
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)


class Reduction(NamedTuple):
    empty: float
    combine: Callable[[Array, Array], Array]
    scatter: Callable[[Array, tuple[str, ...]], Array]


def _scatter_sum(part: Array, axes: tuple[str, ...]) -> Array:
    return jax.lax.psum_scatter(part, axes, tiled=True)


def _scatter_log_sum_exp(part: Array, axes: tuple[str, ...]) -> Array:
    peak = jax.lax.pmax(part, axes)
    total = _scatter_sum(jnp.exp(part - peak), axes)
    return jnp.log(total) + jax.lax.dynamic_slice_in_dim(peak, jax.lax.axis_index(axes) * len(total), len(total))


SUM = Reduction(0.0, jnp.add, _scatter_sum)
LOG_SUM_EXP = Reduction(NOTHING, jnp.logaddexp, _scatter_log_sum_exp)

Visit = Callable[[Tile], tuple[PyTree, PyTree]]


@dataclasses.dataclass(frozen=True)
class Tiling:
    mesh: Mesh | None
    per_device: bool
    size: int

    def sweep(self, visit: Visit, table: Table, reduction: Reduction = SUM) -> tuple[Any, Any]:
        """Reduces `visit(tile) -> (by row, by column)` over all tiles. Both results have an entry for each pair."""
        if self.mesh is None:
            return self._sweep_block(visit, table, table, reduction)
        axes = tuple(self.mesh.axis_names)

        def on_device(rows: Table) -> tuple[Any, Any]:
            if self.per_device:
                return self._sweep_block(visit, rows, rows, reduction)
            columns = jax.lax.all_gather(rows, axes, tiled=True)  # every device sees the global batch's negatives
            by_row, by_column = self._sweep_block(visit, rows, columns, reduction)
            return by_row, jax.tree.map(lambda part: reduction.scatter(part, axes), by_column)

        split, count = PartitionSpec(axes), len(table["index"])
        sharded = jax.shard_map(on_device, mesh=self.mesh, in_specs=split, out_specs=split, check_vma=False)
        return jax.tree.map(lambda result: result[:count], sharded(_pad(table, -count % self.mesh.size)))

    def _sweep_block(self, visit: Visit, rows: Table, columns: Table, reduction: Reduction) -> tuple[Any, Any]:
        row_tiles, column_tiles = self._split(rows), self._split(columns)
        one_row, one_column = jax.eval_shape(visit, jax.tree.map(lambda x: x[0], Tile(row_tiles, column_tiles)))

        def empty(like: PyTree, *stack: int) -> PyTree:
            return jax.tree.map(lambda x: jnp.full((*stack, *x.shape), reduction.empty, x.dtype), like)

        def across(by_columns: PyTree, row: Table) -> tuple[PyTree, PyTree]:
            def one_tile(by_row: PyTree, item: tuple[Table, PyTree]) -> tuple[PyTree, PyTree]:
                column, by_column = item
                return jax.tree.map(reduction.combine, (by_row, by_column), visit(Tile(row, column)))

            by_row, by_columns = jax.lax.scan(one_tile, empty(one_row), (column_tiles, by_columns))
            return by_columns, by_row

        by_columns, by_rows = jax.lax.scan(across, empty(one_column, len(column_tiles["index"])), row_tiles)
        return _join(by_rows, len(rows["index"])), _join(by_columns, len(columns["index"]))

    def _split(self, table: Table) -> Table:
        """Equal tiles, with as little padding as can be."""
        count = len(table["index"])
        tiles = -(-count // self.size)
        return {name: x.reshape(tiles, -1, *x.shape[1:]) for name, x in _pad(table, -count % tiles).items()}


def _pad(table: Table, extra: int) -> Table:
    """Adds rows of zeros, which are therefore not valid."""
    return {name: jnp.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1)) if extra else x for name, x in table.items()}


def _join(tiles: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], tiles)


def masks(
    count: int,
    valid: Bool[ArrayLike, " n"] | None,
    groups: Int[ArrayLike, " n"] | None = None,
    captions: Int[ArrayLike, " n"] | None = None,
) -> Table:
    """A table with each pair's index, whether it is valid, its group and, if they are given, its caption's number."""
    index = jnp.arange(count)
    table = {
        "index": index,
        "valid": jnp.ones(count, bool) if valid is None else per_row("valid", valid, count).astype(bool),
        "group": index if groups is None else per_row("groups", groups, count),
    }
    if captions is not None:
        table["caption"] = per_row("captions", captions, count)
    return table


def per_row(name: str, values: ArrayLike, count: int) -> Array:
    values = jnp.asarray(values)
    if values.shape != (count,):
        raise ValueError(f"{name} needs one entry for each of the {count} pairs, but has shape {values.shape}.")
    return values


def embeddings(image: Array, text: Array, valid: Bool[Array, " n"]) -> tuple[Array, Array]:
    """Both sides in one dtype. Rows that are not valid become zeros, whatever they held."""
    if image.ndim != 2 or image.shape != text.shape or len(image) != len(valid) or not len(image):
        raise ValueError(f"Embeddings must both be [{len(valid) or 'n'}, d], not {image.shape} and {text.shape}.")
    # Not float16: a negative's gradient is about 1 / n², which it cannot hold.
    dtype = jnp.bfloat16 if image.dtype == text.dtype == jnp.bfloat16 else jnp.float32
    return jnp.where(valid[:, None], image, 0).astype(dtype), jnp.where(valid[:, None], text, 0).astype(dtype)


def mean_weights(rows: Bool[Array, " n"]) -> Float[Array, " n"]:
    """The weights that make a sum the mean over `rows`. With no rows it is 0."""
    return rows / jnp.maximum(rows.sum(), 1)


def with_gradients(value: Float[Array, ""], inputs: Table, gradients: Table) -> Float[Array, ""]:
    """Attaches precomputed gradients at `inputs` to `value`. The compiler drops the work for unused ones."""
    return _attach(value, inputs, {name: gradients[name].astype(x.dtype) for name, x in inputs.items()})


@jax.custom_vjp
def _attach(value: Array, inputs: Table, gradients: Table) -> Array:
    return value


_attach.defvjp(
    lambda value, inputs, gradients: (value, gradients),
    lambda gradients, weight: (None, jax.tree.map(lambda x: (weight * x).astype(x.dtype), gradients), None),
)
