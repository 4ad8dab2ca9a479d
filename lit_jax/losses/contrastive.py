"""The contrastive losses with one-hot targets: softmax (CLIP, LiT) and sigmoid (SigLIP)."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from lit_jax.losses import tiled
from lit_jax.losses.cross_entropy import cross_entropy
from lit_jax.losses.tiled import Embeddings, Scalar, Table, Tile, Tiling


@functools.partial(jax.jit, static_argnames=("mesh", "per_device", "tile"))
def softmax_loss(
    image: Embeddings,
    text: Embeddings,
    scale: Scalar,
    *,
    valid: Bool[ArrayLike, " n"] | None = None,
    groups: Int[ArrayLike, " n"] | None = None,
    captions: Int[ArrayLike, " n"] | None = None,
    mesh: Mesh | None = None,
    per_device: bool = False,
    tile: int = tiled.TILE,
) -> Float[Array, ""]:
    """The mean of the two cross-entropies of s·S against the identity (CLIP; LiT, Zhai et al., 2022)."""
    table = tiled.masks(len(image), valid, groups, captions)
    table["hard"] = tiled.mean_weights(table["valid"])
    return cross_entropy(image, text, scale, table, None, Tiling(mesh, per_device, tile))


@functools.partial(jax.jit, static_argnames=("mesh", "per_device", "tile"))
def sigmoid_loss(
    image: Embeddings,
    text: Embeddings,
    scale: Scalar,
    bias: Scalar,
    *,
    valid: Bool[ArrayLike, " n"] | None = None,
    groups: Int[ArrayLike, " n"] | None = None,
    captions: Int[ArrayLike, " n"] | None = None,
    mesh: Mesh | None = None,
    per_device: bool = False,
    tile: int = tiled.TILE,
) -> Float[Array, ""]:
    """Σ over i, j of softplus(-y · (s·S[i, j] + b)) / n, with y = +1 if i = j, else -1 (Zhai et al., 2023)."""
    table = tiled.masks(len(image), valid, groups, captions)
    image, text = tiled.embeddings(image, text, table["valid"])
    scale, bias = (jnp.asarray(x, jnp.float32).reshape(()) for x in (scale, bias))
    inputs = {"image": image, "text": text, "scale": scale, "bias": bias}
    image, text, scale, bias = jax.lax.stop_gradient((image, text, scale, bias))

    def visit(tile: Tile) -> tuple[Table, Table]:
        cosine = tile.dot("image", "text")
        sign = jnp.where(tile.diagonal, -1, 1)
        error = sign * (scale * cosine + bias)
        weight = tile.counted * tile.row["weight"][:, None]
        gradient = weight * sign * jax.nn.sigmoid(error)
        to_image, to_text = tile.embedding_gradients(gradient)
        sums = {"loss": weight * jax.nn.softplus(error), "scale": gradient * cosine, "bias": gradient}
        return {name: x.sum(1) for name, x in sums.items()} | {"image": to_image}, {"text": to_text}

    table |= {"image": image, "text": text, "weight": tiled.mean_weights(table["valid"])}
    rows, columns = Tiling(mesh, per_device, tile).sweep(visit, table)
    gradients = {"image": scale * rows["image"], "text": scale * columns["text"]}
    gradients |= {"scale": rows["scale"].sum(), "bias": rows["bias"].sum()}
    return tiled.with_gradients(rows["loss"].sum(), inputs, gradients)
