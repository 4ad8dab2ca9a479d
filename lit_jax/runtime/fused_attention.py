"""The fused attention kernels that JAX ships. `kernels.py` decides whether one is used."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

Heads = Float[Array, "rows length heads head_width"]
Mask = Bool[Array, "rows length length"]  # True where a query may attend to a key
Attention = Callable[[Heads, Heads, Heads, Mask | None, float], Heads]  # (query, key, value, mask, scale)


class Kernel(NamedTuple):
    """A candidate for the plain attention's place."""

    suits: Callable[[Any, np.dtype], bool]  # True if it is worth trying on this device, in this dtype
    forward: Attention
    differentiable: Attention
    takes_masks: bool = True


def has_bfloat16(device: Any) -> bool:
    """Returns True for an accelerator with bfloat16 matrix units. NVIDIA's have them from Ampere on."""
    if device.platform == "cpu":
        return False
    capability = getattr(device, "compute_capability", "")  # "7.5" for a T4, and "gfx942" for one of AMD's
    is_nvidia = capability[:1].isdigit()
    return not is_nvidia or float(capability) >= 8


def is_split_by_xla(x: Array) -> bool:
    """Returns True if `x` is on several devices and outside a `shard_map`, as in inference."""
    mesh = jax.typeof(x).sharding.mesh
    return mesh.size > 1 and not mesh.manual_axes


def cudnn(query: Heads, key: Heads, value: Heads, mask: Mask | None, scale: float, **lengths: Any) -> Heads:
    """Runs cuDNN's flash attention."""
    by_head = None if mask is None else mask[:, None]
    return jax.nn.dot_product_attention(query, key, value, mask=by_head, scale=scale, implementation="cudnn", **lengths)


def cudnn_at_even_length(query: Heads, key: Heads, value: Heads, mask: Mask | None, scale: float) -> Heads:
    """Pads an odd length, such as 77 or 197, which cuDNN's backward pass refuses. It is told to ignore the padding."""
    rows, length, _, _ = query.shape
    if length % 2 == 0:
        return cudnn(query, key, value, mask, scale)
    query, key, value = (_pad(x, 1) for x in (query, key, value))
    if mask is not None:
        mask = jnp.pad(mask, [(0, 0), (0, 1), (0, 1)])
    lengths = jnp.full(rows, length, jnp.int32)
    attended = cudnn(query, key, value, mask, scale, query_seq_lengths=lengths, key_value_seq_lengths=lengths)
    return attended[:, :length]


def splash(query: Heads, key: Heads, value: Heads, mask: Mask | None, scale: float, interpret: bool = False) -> Heads:
    """Runs splash attention on a TPU. Rows are padded to whole blocks, and the padding is a segment of its own."""
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    _, length, heads, _ = query.shape
    padded = 128 * math.ceil(length / 128)
    block = next(size for size in (512, 384, 256, 128) if padded % size == 0)
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([library.FullMask((padded, padded))] * heads),
        block_sizes=library.BlockSizes(block, block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True),
        interpret=interpret,
    )
    is_padding = (jnp.arange(padded) >= length).astype(jnp.int32)
    segments = library.SegmentIds(is_padding, is_padding)
    by_head = (_pad(x, padded - length).swapaxes(1, 2) for x in (query * scale, key, value))
    attended = jax.vmap(lambda *row: kernel(*row, segments))(*by_head)
    return attended.swapaxes(1, 2)[:, :length]


def _pad(x: Heads, tokens: int) -> Heads:
    return jnp.pad(x, [(0, 0), (0, tokens), (0, 0), (0, 0)])


def _cudnn_suits(device: Any, dtype: np.dtype) -> bool:
    return dtype == jnp.bfloat16 and "cuda" in device.client.platform_version and has_bfloat16(device)


def _splash_suits(device: Any, dtype: np.dtype) -> bool:
    return dtype == jnp.bfloat16 and device.platform == "tpu"


KERNELS = {
    "cudnn": Kernel(_cudnn_suits, cudnn, cudnn_at_even_length),
    "splash": Kernel(_splash_suits, splash, splash, takes_masks=False),
}
