"""Contrastive losses as pure functions of embeddings. None of them builds an N x N array.

`tiled.py` all-gathers the embeddings and sweeps the logits in tiles. `reference.py` has each loss's dense formula.

All take `image` and `text`, global [n, d] arrays of unit-length rows, and `scale`, the multiplier of the cosines (not
its logarithm). They compute in float32, but multiply bfloat16 embeddings as they are. All accept these keywords:

    valid       bool [n]. A row that is False counts neither as a query nor as a candidate.
    groups      int [n]. Rows of one group are not each other's negatives.
    captions    int [n], such as a hash of each caption. Nor are rows with equal captions. This joins no groups.
    mesh        Splits the rows over all devices of this mesh. The result is the same as without.
    per_device  Contrasts each row only with those on its own device: LiT's ablation.
    tile        The side of the block of logits that exists at one time.
"""

from lit_jax.losses.contrastive import sigmoid_loss, softmax_loss
from lit_jax.losses.distillation import distillation_loss
from lit_jax.losses.psd import aligned_rows, aligned_share, self_distillation_loss

__all__ = [
    "aligned_rows",
    "aligned_share",
    "distillation_loss",
    "self_distillation_loss",
    "sigmoid_loss",
    "softmax_loss",
]
