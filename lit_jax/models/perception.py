"""Perception Encoder's image tower (Bolya et al., 2025): a ViT with both learned and rotary positions."""

import dataclasses
from typing import Literal

import numpy as np
from jaxtyping import Float

from lit_jax.models.transformer import TransformerSpec
from lit_jax.models.vit import ViTSpec


@dataclasses.dataclass(frozen=True)
class PerceptionSpec(ViTSpec):
    """These fields are not `ViTSpec`'s own, since stored digests cover every field of that."""

    kind: Literal["perception"] = "perception"  # type: ignore[assignment]
    rotary_grid: int = 14  # the patches along a side in pretraining. Any other grid is scaled to it.
    rotary_offset: float = 1.0  # the first patch's coordinate, since 0 is the class token's
    pool_heads: int = 8
    pool_mlp_width: int = 3072

    @property
    def learns_positions(self) -> bool:
        return True

    @property
    def pool_sizes(self) -> TransformerSpec:
        return dataclasses.replace(self.encoder, heads=self.pool_heads, mlp_width=self.pool_mlp_width)

    def patch_coordinates(self) -> Float[np.ndarray, "patches 2"]:
        """Returns each patch's column and row, in that order."""
        rows, columns = np.indices((self.grid, self.grid)).reshape(2, -1)
        return (np.stack([columns, rows], axis=1) + self.rotary_offset) * self.rotary_grid / self.grid
