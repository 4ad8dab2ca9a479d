"""The order of a transformer's tokens in their flat [tokens, width] matrix."""

import dataclasses
import math

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from lit_jax.runtime.fused_attention import Heads, Mask, is_split_by_xla

SHORT = 128  # tokens. Longer rows stay row after row, as fused kernels want them: there they win most.


@dataclasses.dataclass(frozen=True)
class TokenLayout:
    """Row after row; or, if `position_major`, every row's first token, then every row's second, and so on.

    In position-major order, one stride leads from each head's matrix to the next, through all rows. cuBLAS can then
    multiply them where they lie, which spares a block eight transposed copies.
    """

    rows: int
    length: int
    position_major: bool = False

    @classmethod
    def of(cls, x: Float[Array, "tokens width"], rows: int, position_major: bool) -> "TokenLayout":
        """Chooses the layout for `x`."""
        length = x.shape[0] // rows
        # Where XLA splits `x` between devices, each would need tokens from all the others to reorder it.
        return cls(rows, length, position_major and length <= SHORT and not is_split_by_xla(x))

    @property
    def padded_length(self) -> int:
        """The length that attention sees. XLA would otherwise copy each operand, to pad it for cuBLAS."""
        if self.position_major:
            return 8 * math.ceil(self.length / 8)
        return self.length

    def arrange(self, x: Shaped[Array, "tokens ..."]) -> Shaped[Array, "tokens ..."]:
        """Reorders tokens from row after row to this layout."""
        return _transpose(x, self.rows) if self.position_major else x

    def restore(self, x: Shaped[Array, "tokens ..."]) -> Shaped[Array, "tokens ..."]:
        """Reorders tokens from this layout to row after row."""
        return _transpose(x, self.length) if self.position_major else x

    def locate(self, tokens: Int[Array, " n"]) -> Int[Array, " n"]:
        """Returns where `arrange` puts these tokens."""
        if not self.position_major:
            return tokens
        return tokens % self.length * self.rows + tokens // self.length

    def pad(self, x: Float[Array, "tokens width"]) -> Float[Array, "padded_tokens width"]:
        extra = self.padded_length - self.length
        if not extra:
            return x
        return jnp.pad(x, [(0, extra * self.rows), (0, 0)])

    def pad_mask(self, mask: Mask | None) -> Mask | None:
        """Extends a mask to the padded length. A token of the padding attends only to itself."""
        extra = self.padded_length - self.length
        if not extra:
            return mask
        if mask is None:
            mask = jnp.ones((self.rows, self.length, self.length), bool)
        return jnp.pad(mask, [(0, 0), (0, extra), (0, extra)]) | jnp.eye(self.padded_length, dtype=bool)

    def split_heads(self, x: Float[Array, "padded_tokens width"], heads: int) -> Heads:
        if self.position_major:
            return x.reshape(self.padded_length, self.rows, heads, -1).swapaxes(0, 1)
        return x.reshape(self.rows, self.length, heads, -1)

    def merge_heads(self, x: Heads) -> Float[Array, "tokens width"]:
        """Undoes `split_heads`, and drops the padding."""
        if self.position_major:
            x = x.swapaxes(0, 1)[: self.length]
        return x.reshape(self.rows * self.length, -1)


def _transpose(x: Shaped[Array, "tokens ..."], major: int) -> Shaped[Array, "tokens ..."]:
    return x.reshape(major, -1, *x.shape[1:]).swapaxes(0, 1).reshape(x.shape)
