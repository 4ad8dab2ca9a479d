"""ResNet (He et al., 2016) and BiT (Kolesnikov et al., 2020), both with the stride on the 3x3 convolution.

BiT normalises and activates before each convolution, uses GroupNorm for BatchNorm, and standardises its kernels.
"""

import dataclasses
import itertools
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from lit_jax.models.blocks import blockwise
from lit_jax.models.layers import Compute, normal
from lit_jax.models.pixels import Colour, Pixels, normalise

Maps = Float[Array, "n height width channels"]

STATISTICS = (".running_mean", ".running_variance")  # weights that never train
_EPSILON = 1e-5


@dataclasses.dataclass(frozen=True)
class ResNetSpec:
    depths: tuple[int, ...]  # the units of each stage
    widths: tuple[int, ...]  # what each stage puts out
    stem_width: int = 64
    bottleneck: bool = True
    groups: int = 32  # of BiT's GroupNorm
    kernel_epsilon: float = 1e-8  # of BiT's standardisation
    mean: Colour = (0.5, 0.5, 0.5)
    std: Colour = (0.5, 0.5, 0.5)
    kind: Literal["resnet", "bit"] = "resnet"

    @property
    def width(self) -> int:
        return self.widths[-1]


class Conv(nnx.Module):
    def __init__(self, spec: ResNetSpec, inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.stride = stride
        self.kernel = normal(rngs, (size, size, inputs, outputs), (2 / inputs) ** 0.5 / size)

    def __call__(self, x: Maps) -> Maps:
        kernel = self.kernel[...]
        if self.spec.kind == "bit":
            kernel = _standardise(kernel, (0, 1, 2), self.spec.kernel_epsilon)
        margin = len(kernel) // 2
        return jax.lax.conv_general_dilated(
            x,
            kernel.astype(x.dtype),
            window_strides=(self.stride, self.stride),
            padding=[(margin, margin), (margin, margin)],  # "SAME" would pad one side only at stride 2
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )


class FrozenBatchNorm(nnx.Module):
    """Always uses its stored statistics, so no image's features depend on the rest of its microbatch."""

    def __init__(self, width: int, gain: float = 1.0) -> None:
        self.scale = nnx.Param(jnp.full(width, gain, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width))
        self.running_mean = nnx.Param(jnp.zeros(width))
        self.running_variance = nnx.Param(jnp.ones(width))

    def __call__(self, x: Maps) -> Maps:
        factor = self.scale[...] * jax.lax.rsqrt(self.running_variance[...] + _EPSILON)
        return ((x - self.running_mean[...]) * factor + self.bias[...]).astype(x.dtype)


class GroupNorm(nnx.Module):
    def __init__(self, width: int, groups: int) -> None:
        self.groups = groups
        self.scale = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width))

    def __call__(self, x: Maps) -> Maps:
        grouped = x.astype(jnp.float32).reshape(*x.shape[:3], self.groups, -1)
        standard = _standardise(grouped, (1, 2, 4), _EPSILON).reshape(x.shape)
        return (standard * self.scale[...] + self.bias[...]).astype(x.dtype)


class Unit(nnx.Module):
    def __init__(self, spec: ResNetSpec, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.convs = _branch(spec, inputs, outputs, stride, rngs)
        norms = [FrozenBatchNorm(conv.kernel.shape[3]) for conv in self.convs[:-1]]
        # Frozen statistics would not rein in a random stack, so its branches start small.
        norms.append(FrozenBatchNorm(outputs, gain=1 / sum(spec.depths)))
        self.norms = nnx.List(norms)
        reshapes = inputs != outputs or stride > 1
        self.shortcut = Conv(spec, inputs, outputs, 1, stride, rngs) if reshapes else None
        self.shortcut_norm = FrozenBatchNorm(outputs) if reshapes else None

    def __call__(self, x: Maps) -> Maps:
        y = x
        for number, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            if number > 0:
                y = jax.nn.relu(y)
            y = norm(conv(y))
        if self.shortcut is not None and self.shortcut_norm is not None:
            x = self.shortcut_norm(self.shortcut(x))
        return jax.nn.relu(x + y)


class BiTUnit(nnx.Module):
    def __init__(self, spec: ResNetSpec, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.convs = _branch(spec, inputs, outputs, stride, rngs)
        self.norms = nnx.List([GroupNorm(conv.kernel.shape[2], spec.groups) for conv in self.convs])
        reshapes = inputs != outputs or stride > 1
        self.shortcut = Conv(spec, inputs, outputs, 1, stride, rngs) if reshapes else None

    def __call__(self, x: Maps) -> Maps:
        y = x
        for number, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            y = jax.nn.relu(norm(y))
            if number == 0 and self.shortcut is not None:
                x = self.shortcut(y)
            y = conv(y)
        return x + y


class ResNet(nnx.Module):
    BLOCKS = "stages"

    def __init__(self, spec: ResNetSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        bit = spec.kind == "bit"
        self.stem = Conv(spec, 3, spec.stem_width, 7, 2, rngs)
        self.stem_norm = None if bit else FrozenBatchNorm(spec.stem_width)
        self.stages: nnx.List[nnx.List[Unit | BiTUnit]] = nnx.List()
        unit = BiTUnit if bit else Unit
        for stage, (inputs, outputs) in enumerate(itertools.pairwise((spec.stem_width, *spec.widths))):
            stride = 1 if stage == 0 else 2
            first = unit(spec, inputs, outputs, stride, rngs)
            rest = [unit(spec, outputs, outputs, 1, rngs) for _ in range(spec.depths[stage] - 1)]
            self.stages.append(nnx.List([first, *rest]))
        self.output_norm = GroupNorm(spec.width, spec.groups) if bit else None

    def __call__(self, pixels: Pixels, compute: Compute) -> Float[Array, "n width"]:
        x = self.stem(normalise(pixels, self.spec.mean, self.spec.std, compute))
        if self.stem_norm is not None:
            x = jax.nn.relu(self.stem_norm(x))
        # BiT pads with zeros though its values may be negative. After a ReLU that is the same as no padding value.
        x = nnx.max_pool(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (2, 2))
        dtype = jnp.float32 if self.spec.kind == "bit" else compute.activations  # BiT standardises, then rounds
        run = blockwise(lambda x, unit: unit(x), compute.remat, dtype)
        for unit in itertools.chain(*self.stages):
            x = run(x, unit)
        if self.output_norm is not None:
            x = jax.nn.relu(self.output_norm(x))
        return x.mean(axis=(1, 2), dtype=jnp.float32)


def _branch(spec: ResNetSpec, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> nnx.List[Conv]:
    """Builds the convolutions of a unit's residual branch."""
    if spec.bottleneck:
        inner = outputs // 4
        convs = [
            Conv(spec, inputs, inner, size=1, stride=1, rngs=rngs),
            Conv(spec, inner, inner, size=3, stride=stride, rngs=rngs),
            Conv(spec, inner, outputs, size=1, stride=1, rngs=rngs),
        ]
    else:
        convs = [
            Conv(spec, inputs, outputs, size=3, stride=stride, rngs=rngs),
            Conv(spec, outputs, outputs, size=3, stride=1, rngs=rngs),
        ]
    return nnx.List(convs)


def _standardise(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    centred = x - x.mean(axis=axes, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(axis=axes, keepdims=True) + epsilon)
