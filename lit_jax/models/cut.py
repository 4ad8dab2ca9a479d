"""A transformer tower cut in two, so that the output of its locked first blocks can be stored.

    pixels or ids -> the embeddings and the first blocks -> `States` -> the last blocks, the norm, the pool -> features

Both parts are the tower's own modules and weights. The model that is saved knows nothing of the cut.
"""

import dataclasses
import re
from typing import Any

import jax
from jaxtyping import Array, Float

from lit_jax.models.taps import Taps

_BLOCK = re.compile(r"encoder\.blocks\.(\d+)\.")
_AFTER_THE_BLOCKS = ("encoder.output_norm.", "pool.", "projections.")
_OF_ALL_BLOCKS = ("encoder.relative_bias.",)


@dataclasses.dataclass(frozen=True)
class Cut:
    """Where a tower is cut, and what crosses the cut for each input."""

    blocks: int  # before the cut: at least one
    tokens: int
    token_width: int

    @classmethod
    def after(cls, blocks: int, tokens: int, width: int, taps: Taps | None) -> "Cut":
        """Cuts a transformer of this `width`, which makes so many `tokens` of each input."""
        output_blocks = () if taps is None else taps.blocks
        return cls(blocks, tokens, width * len(crossing(blocks, output_blocks)))

    @property
    def width(self) -> int:
        """The number of values in one input's states."""
        return self.tokens * self.token_width

    def weights_before(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Selects those of a tower's weights that make the states."""
        return {name: weight for name, weight in weights.items() if not self._is_after(_within_tower(name))}

    def weights_after(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Selects those of a tower's weights that turn the states into features."""
        selected = {}
        for name, weight in weights.items():
            path = _within_tower(name)
            if self._is_after(path) or path.startswith(_OF_ALL_BLOCKS):
                selected[name] = weight
        return selected

    def _is_after(self, path: str) -> bool:
        if block := _BLOCK.match(path):
            return int(block[1]) >= self.blocks
        return path.startswith(_AFTER_THE_BLOCKS)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class States:
    """The tokens at a cut, as one flat row for each input. A tower takes them in place of its usual inputs."""

    rows: Float[Array, "n width"]
    cut: Cut = dataclasses.field(metadata={"static": True})


def crossing(blocks: int, output_blocks: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the blocks whose outputs cross a cut: any earlier ones that give features, and the last before it."""
    earlier = [number for number in output_blocks if number < blocks]
    return (*earlier, blocks)


def _within_tower(name: str) -> str:
    return name.partition(".")[2]
