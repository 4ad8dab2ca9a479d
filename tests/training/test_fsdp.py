import dataclasses
import re

import jax
import numpy as np
import pytest

from lit_jax.losses.registry import LOSSES
from lit_jax.models import two_tower
from lit_jax.models.layers import Compute
from lit_jax.models.mixer import MixerSpec
from lit_jax.models.resnet import ResNetSpec
from lit_jax.runtime import fused_attention, kernels
from lit_jax.training import build
from lit_jax.training.gradient_cache import in_microbatches
from tests import toys
from tests.training.steps import Setup, assert_close

DEEP = {"locking": "uu", "image.variant": "g/8", "image.size": 16, "image.head": "linear", "batch_size": 16}


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"image.depth": 8}, id="unrolled"),
        pytest.param(
            {"image.depth": 16, "scan_layers": True, "microbatch_size": 1}, id="scanned", marks=pytest.mark.slow
        ),
    ],
)
def test_a_step_never_has_room_for_a_whole_tower(toy, changes):
    """Without FSDP, weights, AdamW's moments and gradients take 16 bytes a weight. A whole tower alone takes 4."""
    step = build.abstract_step(toy.config(fsdp=8, **DEEP, **changes), toys.mesh(8, 8))
    weights = sum(weight.size for weight in step.arguments[0].weights.values())
    assert step.memory - step.resident < 3.5 * weights


@pytest.mark.parametrize("locking", ["LU", "UU"])
def test_blocks_are_gathered_in_bfloat16_again_for_the_backward_pass_and_reduced_in_float32(toy, locking):
    config = toy.config(precision="bfloat16", locking=locking, data__store="off")
    program = build.abstract_step(config, toys.mesh(4, 2)).traced.lower().as_text()
    gathered = re.findall(r"all_gather.* -> tensor<16x32x(\w+)>", program)  # the first matrix of each block's MLP
    scattered = re.findall(r"\(tensor<16x32x(\w+)>\) -> tensor<16x16x", program)
    trained, locked = (1, 2) if locking == "LU" else (3, 0)
    assert set(gathered) == {"bf16"} and len(gathered) == 2 * trained + locked
    assert set(scattered) == {"f32"}


@pytest.mark.heavy
def test_scanned_sharded_layers_give_the_dense_gradients(toy):
    deep = {"locking": "uu", "image.depth": 3, "text.depth": 3, "text.dropout": 0.2}
    setup = Setup(toy.config(scan_layers=True, fsdp=2, microbatch_size=2, **deep), 4)
    assert_close(setup.gradients(), setup.dense_gradients())


@pytest.mark.parametrize(
    ("image", "precision"),
    [
        (MixerSpec(8, 1, 8, 16, 16, 8), "float32"),
        (MixerSpec(8, 1, 8, 16, 16, 8), "bfloat16"),
        (ResNetSpec((1,), (8,), 8, bottleneck=False), "float32"),
        (ResNetSpec((1,), (8,), 8, groups=2, kind="bit"), "bfloat16"),
    ],
    ids=["mixer", "mixer in bfloat16", "resnet", "bit in bfloat16"],
)
def test_sharding_changes_no_gradient_of_the_other_towers(image, precision):
    spec, rng = dataclasses.replace(toys.model().spec, image=image), np.random.default_rng(0)
    weights = {name: rng.random(x.shape, np.float32) for name, x in two_tower.part_shapes("image", image).items()}
    weights = {name: x - 0.5 if name.endswith("kernel") else x for name, x in weights.items()}
    pixels = rng.integers(0, 256, (4, 16, 16, 3), np.uint8)
    assert any(two_tower.in_blocks(spec, name) for name in weights)

    def tower(weights, pixels):
        return two_tower.image_features(image, weights, pixels, Compute.choose(precision))

    def gradients(mesh):
        def loss(weights):
            return (in_microbatches(tower, weights, pixels, mesh, 1, lambda n: two_tower.in_blocks(spec, n)) ** 2).sum()

        return jax.device_get(jax.jit(jax.grad(loss))(weights))

    assert_close(gradients(toys.mesh(2, 2)), gradients(toys.mesh(2)))


@pytest.mark.parametrize("loss", list(LOSSES))
def test_a_step_of_each_loss_lowers_for_tpus(toy, loss, monkeypatch):
    """It finds operations that TPUs lack, and needs no libtpu. The image towers take splash attention."""
    monkeypatch.setattr(
        kernels.Kernels, "choose", lambda _, case, plain: plain if case.masked else fused_attention.splash
    )
    config = toy.config(loss__name=loss, locking="UU", batch_size=32, microbatch_size=2, text__dropout=0.1)
    step = build.abstract_step(config, toys.mesh(8, 4))
    on_tpus = Compute(jax.numpy.bfloat16, kernels=kernels.Kernels("splash"))
    trainer = dataclasses.replace(step.trainer, compute=on_tpus)
    exported = jax.export.export(trainer.step, platforms=["tpu"])(*step.arguments)
    assert exported.nr_devices == 8
    assert all(word in exported.mlir_module() for word in ("tpu_custom_call", "reduce_scatter", "xbf16>"))


def test_a_sharded_step_in_bfloat16_has_the_unsharded_ones_loss_and_gradient(toy):
    def metrics(fsdp):
        setup = Setup(toy.config(precision="bfloat16", fsdp=fsdp, microbatch_size=4), 2)
        return jax.device_get(setup.trainer.step(setup.state, setup.frozen, setup.batch)[1])

    whole, split = metrics(1), metrics(2)
    assert all(split[name] == pytest.approx(whole[name], rel=1e-4) for name in ("loss", "gradient_norm"))
