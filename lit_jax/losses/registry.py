"""The losses that `loss.name` chooses from, each as a function of a batch's embeddings and the config's `loss`."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, Key

from input_pipeline.registry import Registry
from lit_jax.losses import contrastive, distillation, psd, regression, tiled
from lit_jax.losses.tiled import Embeddings

if TYPE_CHECKING:
    from lit_jax.config import LossConfig

Result = Float[Array, ""] | tuple[Float[Array, ""], dict[str, Array]]  # the loss, or the loss and metrics to log
Function = TypeVar("Function", bound=Callable[..., Result])


@dataclasses.dataclass(frozen=True)
class LossInputs:
    """What a loss is computed from. Rows are those of the global batch, whatever the devices and microbatches."""

    image: Embeddings  # unit length, in the compute dtype
    text: Embeddings
    scale: Float[Array, ""]  # learned: 1 / temperature
    bias: Float[Array, ""] | None  # learned, for a loss registered with bias=True
    teacher: tuple[Array, ...]  # its image, text and scale, for a loss registered with teacher=True
    valid: Bool[Array, " n"]  # False where the image is unreadable
    groups: Int[Array, " n"]  # rows of one group match each other
    example: Int[Array, " n"]  # each row's number in the data set
    epoch: Int[Array, " n"]
    key: Key[Array, ""]  # the same all run long: fold in the step for fresh randomness
    step: Int[Array, ""]
    steps: int
    mesh: Mesh
    per_device: bool
    captions: Int[Array, " n"] | None = None  # equal numbers stand for equal captions, which match each other too

    @property
    def keywords(self) -> dict[str, Any]:
        """The keywords that every function of `lit_jax.losses` takes."""
        masks = {"valid": self.valid, "groups": self.groups, "captions": self.captions}
        return masks | {"mesh": self.mesh, "per_device": self.per_device}

    @property
    def negatives(self) -> Bool[Array, "n n"]:
        """True where image i and text j are a negative. This N x N array is for users' losses, and not for ours."""
        table = tiled.masks(len(self.valid), self.valid, self.groups, self.captions)
        whole = tiled.Tile(table, table)
        return whole.counted & ~whole.diagonal


class Loss(NamedTuple):
    function: Callable[[LossInputs, "LossConfig"], Result]
    bias: bool
    teacher: bool


LOSSES: Registry[Loss] = Registry("loss")


def register_loss(name: str, *, bias: bool = False, teacher: bool = False) -> Callable[[Function], Function]:
    """A decorator that makes a function `(batch: LossInputs, config: LossConfig) -> loss` the loss of this name.

    Args:
        name: What `loss.name` calls it.
        bias: Whether the model learns a bias on the logits, which starts at `loss.initial_bias`.
        teacher: Whether it needs the embeddings of the model `loss.teacher`.
    """

    def add(function: Function) -> Function:
        LOSSES[name] = Loss(function, bias, teacher)
        return function

    return add


@register_loss("softmax")
def _softmax(batch: LossInputs, config: "LossConfig") -> Result:
    return contrastive.softmax_loss(batch.image, batch.text, batch.scale, **batch.keywords)


@register_loss("sigmoid", bias=True)
def _sigmoid(batch: LossInputs, config: "LossConfig") -> Result:
    return contrastive.sigmoid_loss(batch.image, batch.text, batch.scale, batch.bias, **batch.keywords)


@register_loss("distill", teacher=True)
def _distill(batch: LossInputs, config: "LossConfig") -> Result:
    student = batch.image, batch.text, batch.scale
    return distillation.distillation_loss(*student, *batch.teacher, config.teacher_weight, **batch.keywords)


@register_loss("regression")
def _regression(batch: LossInputs, config: "LossConfig") -> Result:
    return regression.regression_loss(batch.image, batch.text, batch.valid)


@register_loss("psd")
def _psd(batch: LossInputs, config: "LossConfig") -> Result:
    alpha = psd.aligned_share(batch.step, batch.steps, config.alpha_start, config.alpha_end, config.alpha_schedule)
    if config.split == "dynamic":
        aligned = psd.dynamic_split(batch.key, batch.step, alpha, batch.valid)
    else:
        aligned = psd.static_split(batch.key, batch.epoch, batch.example, alpha)
    settings = alpha, aligned, config.teacher_temperature, config.targets
    loss = psd.self_distillation_loss(batch.image, batch.text, batch.scale, *settings, **batch.keywords)
    return loss, {"alpha": alpha}
