"""What each precision promises: how its products are lowered, and how near it stays to float32."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax._src.ad_checkpoint import saved_residuals

from lit_jax import sharding
from lit_jax.models.layers import Compute, Dense, Dropout, LayerNorm
from lit_jax.models.token_layout import TokenLayout
from lit_jax.models.transformer import Transformer, TransformerSpec
from lit_jax.training import build
from tests import toys

BASE = TransformerSpec(16, 2, 2, 32)
ROTARY = dataclasses.replace(BASE, rotary_base=100.0, local_blocks=(1,), window=1, local_rotary_base=10.0)
ON_A_GPU = Compute(jnp.bfloat16, position_major=True)


def products(toy, **changes):
    step = build.abstract_step(toy.config(locking="UU", **changes), toys.mesh(1))
    return re.findall(r"stablehlo\.(?:dot_general|convolution).*", step.traced.lower().as_text())


@pytest.mark.parametrize("changes", [{}, {"microbatch_size": 4, "remat": True, "loss__name": "psd"}])
def test_every_product_of_a_float32_step_is_at_the_highest_precision(toy, changes):
    found = products(toy, precision="float32", **changes)
    assert len(found) > 50 and not [line for line in found if line.count("HIGHEST") != 2]


def test_on_a_cpu_all_three_products_of_a_dense_layer_take_bfloat16_untransposed_and_give_float32():
    compute, layer = Compute.choose("bfloat16"), Dense(48, 32, nnx.Rngs(0))
    x, gradient = (np.random.default_rng(0).normal(size=(64, width)).astype(np.float32) for width in (48, 32))

    @jax.jit
    def all_three(layer, x, gradient):
        with compute.products():
            y, backward = jax.vjp(jax.checkpoint(Dense.__call__), layer, x)
        by_layer, by_x = backward(gradient)
        return y, by_x, by_layer.kernel[...]

    program = all_three.lower(layer, x, gradient).compile().as_text()
    types = dict(re.findall(r"(%\S+) = (\w+)\[", program))
    dots = re.findall(r"= (\w+)\S* dot\((%\S+), (%\S+)\), lhs_contracting_dims=\{(\d)\}", program)
    assert [(types[left], types[right], out, axis) for out, left, right, axis in dots] == [
        ("bf16", "bf16", "f32", "1")
    ] * 3
    got = all_three(layer, x, gradient)
    x, kernel, gradient = (np.float64(np.asarray(a).astype(jnp.bfloat16)) for a in (x, layer.kernel[...], gradient))
    for one, wanted in zip(got, (x @ kernel, gradient @ kernel.T, x.T @ gradient), strict=True):
        np.testing.assert_allclose(one, wanted, atol=1e-5)
    assert compute.activations == jnp.float32 and Compute.choose() == Compute()


def test_layer_norm_in_bfloat16_keeps_no_float32_copy_of_its_own_and_has_float32s_gradient():
    norm, rng = LayerNorm(64, 1e-6), np.random.default_rng(0)
    x, weight = jnp.asarray(10 + rng.normal(size=(5, 64)), jnp.bfloat16), rng.normal(size=(5, 64))
    gradient = jax.jit(jax.grad(lambda x: (norm(x) * weight).sum()))
    np.testing.assert_allclose(np.float32(gradient(x)), gradient(x.astype(jnp.float32)), atol=2e-2)
    assert [kept.dtype for kept, _ in saved_residuals(norm, x) if kept.shape == x.shape] == [jnp.bfloat16]


def output_and_gradients(spec, compute, masked=True, only=None):
    """Of a transformer with random weights, biases included, on 3 rows of 5 tokens."""
    rng = np.random.default_rng(0)
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Transformer(spec, nnx.Rngs(0))))
    weights = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), shapes)
    x, mask = rng.normal(size=(15, 16)).astype(np.float32), np.tril(rng.random((3, 5, 5)) < 0.7) | np.eye(5, dtype=bool)

    def total(weights, x):
        dropout, coordinates = Dropout(jax.random.split(jax.random.key(0), 15), 0.2), np.arange(15.0).reshape(3, 5, 1)
        with compute.products():
            y = nnx.merge(graph, weights)(
                x, 3, jnp.array(mask) if masked else None, dropout, only, compute, coordinates
            )
        return jnp.sin(y.astype(jnp.float32)).sum(), y

    gradients, y = jax.jit(jax.grad(total, (0, 1), has_aux=True))(weights, x)
    return np.float32(y).ravel(), np.concatenate([np.ravel(each) for each in jax.tree.leaves(gradients)])


@pytest.mark.parametrize(
    ("spec", "masked", "only"),
    [(dataclasses.replace(BASE, depth=1, relative_buckets=8), False, None), (ROTARY, True, np.array([7, 0, 14]))],
)
def test_the_order_of_tokens_and_its_padding_change_nothing(spec, masked, only):
    got, wanted = (output_and_gradients(spec, Compute(position_major=order), masked, only) for order in (True, False))
    for one, other in zip(got, wanted, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5 * np.abs(other).max())


def test_bfloat16_as_a_gpu_runs_it_stays_near_float32():
    spec = dataclasses.replace(BASE, depth=1)
    for got, wanted in zip(*(output_and_gradients(spec, compute) for compute in (ON_A_GPU, Compute())), strict=True):
        assert 0 < np.linalg.norm(got - wanted) < 0.02 * np.linalg.norm(wanted)


def test_rows_that_xla_splits_between_devices_stay_row_after_row():
    found = []
    for devices in (1, 2):
        x = jax.ShapeDtypeStruct((8, 4), jnp.bfloat16, sharding=sharding.by_rows(toys.mesh(devices)))
        jax.jit(lambda x: found.append(TokenLayout.of(x + 1, 2, True).position_major)).trace(x)
    assert found == [True, False]
