"""The order of a transformer's tokens in their flat [tokens, width] matrix."""

import dataclasses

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
        """Never position-major where XLA splits `x` between devices: each would need tokens from all the others."""
        length = x.shape[0] // rows
        return cls(rows, length, position_major and length <= SHORT and not is_split_by_xla(x))

    @property
    def padded_length(self) -> int:
        """What attention sees. XLA would otherwise copy each operand of its products, to pad it for cuBLAS."""
        return self.length + -self.length % 8 if self.position_major else self.length

    def arrange(self, x: Shaped[Array, "tokens ..."]) -> Shaped[Array, "tokens ..."]:
        """From row after row to this order."""
        return _transpose(x, self.rows) if self.position_major else x

    def restore(self, x: Shaped[Array, "tokens ..."]) -> Shaped[Array, "tokens ..."]:
        """From this order to row after row."""
        return _transpose(x, self.length) if self.position_major else x

    def locate(self, tokens: Int[Array, " n"]) -> Int[Array, " n"]:
        """Where `arrange` puts these tokens."""
        return tokens % self.length * self.rows + tokens // self.length if self.position_major else tokens

    def pad(self, x: Float[Array, "tokens width"]) -> Float[Array, "padded_tokens width"]:
        extra = self.padded_length - self.length
        return jnp.pad(x, [(0, extra * self.rows), (0, 0)]) if extra else x

    def pad_mask(self, mask: Mask | None) -> Mask | None:
        """A token of the padding attends only to itself."""
        if not (extra := self.padded_length - self.length):
            return mask
        mask = jnp.ones((self.rows, self.length, self.length), bool) if mask is None else mask
        return jnp.pad(mask, [(0, 0), (0, extra), (0, extra)]) | jnp.eye(self.padded_length, dtype=bool)

    def split_heads(self, x: Float[Array, "padded_tokens width"], heads: int) -> Heads:
        if self.position_major:
            return x.reshape(self.padded_length, self.rows, heads, -1).swapaxes(0, 1)
        return x.reshape(self.rows, self.length, heads, -1)

    def merge_heads(self, x: Heads) -> Float[Array, "tokens width"]:
        """Drops the padding too."""
        return (x.swapaxes(0, 1)[: self.length] if self.position_major else x).reshape(self.rows * self.length, -1)


def _transpose(x: Shaped[Array, "tokens ..."], major: int) -> Shaped[Array, "tokens ..."]:
    return x.reshape(major, -1, *x.shape[1:]).swapaxes(0, 1).reshape(x.shape)
