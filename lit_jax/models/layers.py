"""Layers whose weights stay in float32 while they compute in their input's dtype."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Key

from input_pipeline.errors import InputError
from lit_jax.runtime.fused_attention import has_bfloat16
from lit_jax.runtime.kernels import Kernels

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "silu"]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": lambda x: x / 2 * (1 + jax.lax.erf(x * 0.5**0.5)),  # jax.nn.gelu goes through erfc, which is slower
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def activate(name: Activation, x: Array) -> Array:
    """In float32: in bfloat16, 1 + erf would cancel to 0 from -3 down."""

    def in_float32(x: Array) -> Array:
        return ACTIVATIONS[name](x.astype(jnp.float32)).astype(x.dtype)

    # Computing it again for the gradient is cheaper than keeping a tower's widest arrays in float32.
    return in_float32(x) if x.dtype == jnp.float32 else jax.checkpoint(in_float32)(x)


@dataclasses.dataclass(frozen=True)
class Compute:
    """How to run a model, as opposed to what it is. The default is float32 and plain operations, on any device."""

    dtype: Any = jnp.float32  # of the inputs of the dense layers' products
    remat: bool = False
    scan: bool = False  # over the blocks
    kernels: Kernels = dataclasses.field(default_factory=Kernels)

    @classmethod
    def choose(
        cls,
        precision: str = "auto",
        remat: bool = False,
        scan: bool = False,
        device: Any = None,
        *,
        kernels: str = "auto",
        workdir: Path | None = None,
    ) -> "Compute":
        """The way to run on a device.

        Args:
            precision: float32, bfloat16, or auto: bfloat16 on accelerators that have units for it.
            remat: whether the backward pass recomputes each block's activations.
            scan: whether the blocks are compiled as one loop.
            device: by default this host's first.
            kernels: auto, plain or a kernel's name.
            workdir: a run's folder. It records the kernels chosen, and a resumed run takes the same.

        Raises:
            InputError: for an unknown precision or kernel.
        """
        if precision not in ("auto", "float32", "bfloat16"):
            raise InputError(f"There is no precision {precision!r}. Choose auto, float32 or bfloat16.")
        device = device or jax.local_devices()[0]
        if precision == "auto":
            precision = "bfloat16" if has_bfloat16(device) else "float32"
        dtype = jnp.dtype(precision)
        return cls(dtype, remat, scan, Kernels.on(device, dtype, kernels, workdir))

    def products(self) -> AbstractContextManager[Any]:
        """Within this, float32 means float32. Accelerators would otherwise round the inputs of matrix products."""
        return jax.default_matmul_precision("highest") if self.dtype == jnp.float32 else nullcontext()


def normal(rngs: nnx.Rngs, shape: tuple[int, ...], deviation: float) -> nnx.Param:
    return nnx.Param(deviation * jax.random.normal(rngs.params(), shape))


class Dense(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, bias: bool = True, gain: float = 1.0) -> None:
        self.kernel = normal(rngs, (inputs, outputs), gain * inputs**-0.5)
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        y = x @ self.kernel[...].astype(x.dtype)
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.epsilon = epsilon
        self.scale, self.bias = nnx.Param(jnp.ones(width)), nnx.Param(jnp.zeros(width))

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        centred = x - x.mean(axis=-1, keepdims=True, dtype=jnp.float32)
        standard = centred * jax.lax.rsqrt(jnp.square(centred).mean(axis=-1, keepdims=True) + self.epsilon)
        return (standard * self.scale[...] + self.bias[...]).astype(x.dtype)


class RMSNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.epsilon, self.scale = epsilon, nnx.Param(jnp.ones(width))

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        power = jnp.square(x.astype(jnp.float32)).mean(axis=-1, keepdims=True)
        return (x * jax.lax.rsqrt(power + self.epsilon) * self.scale[...]).astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
    """Dropout with a key for each token, so that a mask depends neither on packing nor on the split of the batch."""

    keys: Key[Array, " tokens"] | None = None
    rate: float = dataclasses.field(default=0.0, metadata={"static": True})

    def fold(self, site: int | Array) -> "Dropout":
        """Independent masks for another place in the model."""
        return jax.tree.map(jax.vmap(lambda key: jax.random.fold_in(key, site)), self)

    def __call__(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
        if self.keys is None:
            return x
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - self.rate, x.shape[1:]))(self.keys)
        return jnp.where(kept, x / (1 - self.rate), 0)


def unit_length(x: Float[Array, "n d"]) -> Float[Array, "n d"]:
    """The constant keeps the gradient of a zero row finite."""
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-16)
