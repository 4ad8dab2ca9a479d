import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.ad_checkpoint import saved_residuals

from lit_jax.models import attention
from lit_jax.models.layers import ACTIVATIONS, Compute, activate


def heads(length, dtype):
    return tuple(jax.random.normal(jax.random.key(0), (3, 2, length, 3, 8)).astype(dtype))


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 2e-2)])
def test_gradients_equal_those_of_jaxs_own_attention_in_float32(dtype, tolerance):
    inputs, mask = heads(7, dtype), jnp.tril(jnp.ones((2, 7, 7), bool))
    bias, weight = jax.random.normal(jax.random.key(1), (1, 3, 7, 7)), jnp.linspace(-1, 2, 8)

    def ours(inputs, bias):
        return (attention.attend(*inputs, mask, bias, 0.4, Compute(dtype)) * weight).sum()

    def theirs(inputs, bias):
        return (jax.nn.dot_product_attention(*inputs, bias, mask[:, None], scale=0.4) * weight).sum()

    got, wanted = jax.grad(ours, (0, 1))(inputs, bias), jax.grad(theirs, (0, 1))([*map(jnp.float32, inputs)], bias)
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(np.float32(one), other, atol=tolerance * np.abs(other).max())


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_in_bfloat16_keeps_only_its_input_and_has_float32s_gradient(name):
    x = jnp.linspace(-6, 6, 50, dtype=jnp.bfloat16)
    assert [kept.dtype for kept, _ in saved_residuals(lambda x: activate(name, x), x)] == [jnp.bfloat16]
    got, wanted = (jax.grad(lambda x: activate(name, x).sum())(x.astype(dtype)) for dtype in (x.dtype, jnp.float32))
    np.testing.assert_allclose(np.float32(got), wanted, rtol=2**-7, atol=1e-6)
