"""Intermediate features: those of several blocks of a transformer, for heads that read more than its pooled output.

Model folders and digests store them under the name "taps", so the class and the specs' field keep it.

Such a tower still gives one flat row for each input, so stores, losses and exports need not know of them:

    [pooled features of each block | the first token | the second token | ...]

The tokens are there only for a head that pools them itself. Each is its states after the last few of those blocks, side
by side. Those that a short caption lacks are zeros.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Taps:
    """Which intermediate features a tower gives."""

    blocks: tuple[int, ...]  # ascending, and ending with the last. 0 is the input of the first.
    tokens: int = 0  # how many tokens follow the pooled features
    token_blocks: int = 1  # how many of the last `blocks` give their tokens
