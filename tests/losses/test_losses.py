import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lit_jax import losses
from lit_jax.config import LossConfig
from lit_jax.losses import reference
from lit_jax.losses.registry import LOSSES, LossInputs
from lit_jax.losses.regression import regression_loss
from tests import toys

OURS = {
    "softmax": losses.softmax_loss,
    "sigmoid": losses.sigmoid_loss,
    "psd": losses.self_distillation_loss,
    "distill": losses.distillation_loss,
}
KINDS = ["softmax", "sigmoid", "distill", "psd swapped", "psd column", "psd forward"]


def unit(rng, *shape):
    x = rng.normal(size=shape)
    return (x / np.linalg.norm(x, axis=1, keepdims=True)).astype(np.float32)


def problem(seed, scale=10.0, alpha=0.4, count=37):
    rng = np.random.default_rng(seed)
    learned = {"image": unit(rng, count, 6), "text": unit(rng, count, 6), "scale": scale, "bias": -3.0}
    learned |= {"teacher_image": unit(rng, count, 9), "teacher_text": unit(rng, count, 9)}
    masks = {"valid": rng.random(count) > 0.2, "groups": rng.integers(0, count // 2, count)}
    masks["captions"] = rng.choice(rng.integers(2**32, size=count // 3, dtype=np.uint32), count)
    return learned, {"alpha": alpha, "aligned": rng.random(count) < alpha}, masks


def call(kind, function, x, split, masks, **keywords):
    name, _, targets = kind.partition(" ")
    rest = {
        "softmax": (),
        "sigmoid": (x["bias"],),
        "psd": (split["alpha"], split["aligned"], 0.15, targets),
        "distill": (x["teacher_image"], x["teacher_text"], 7.0, 0.6),
    }[name]
    return (function or OURS[name])(x["image"], x["text"], x["scale"], *rest, **masks, **keywords)


@functools.cache
def formula(kind):
    return jax.jit(jax.value_and_grad(functools.partial(call, kind, getattr(reference, kind.split()[0]))))


@pytest.mark.parametrize(("devices", "fsdp"), [(1, 1), (8, 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_value_and_gradients_equal_the_float64_formula(kind, devices, fsdp):
    ours = jax.jit(jax.value_and_grad(functools.partial(call, kind, None, mesh=toys.mesh(devices, fsdp), tile=4)))
    for seed, (scale, alpha) in enumerate([(10.0, 0.4), (100.0, 0.7), (1.0, 0.0), (100.0, 1.0), (30.0, 0.5)]):
        learned, split, masks = problem(seed, scale, alpha)
        with jax.enable_x64():
            wanted = jax.device_get(formula(kind)(jax.tree.map(np.float64, learned), split, masks))
        for got, expected in zip(jax.tree.leaves(ours(learned, split, masks)), jax.tree.leaves(wanted), strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-5 * max(1, np.abs(expected).max()))


def test_the_regression_loss_equals_its_formula_and_torchs_mse():
    import torch

    x, _, masks = problem(0)
    sides, valid = (x["image"], x["text"]), masks["valid"]
    ours = jax.jit(jax.value_and_grad(regression_loss, (0, 1)))(*sides, valid)
    with jax.enable_x64():
        wanted = jax.device_get(jax.value_and_grad(reference.regression, (0, 1))(*map(np.float64, sides), **masks))
    for got, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-6)
    theirs = torch.nn.functional.mse_loss(*(torch.tensor(side[valid]) for side in sides))
    assert ours[0] == pytest.approx(6 * theirs.item())  # PyTorch's is the mean over the 6 dimensions too


def test_softmax_loss_equals_open_clips():
    import torch
    from open_clip.loss import ClipLoss

    x, *_ = problem(0)
    theirs = [torch.tensor(x[name], requires_grad=True) for name in ("image", "text", "scale")]
    loss = ClipLoss()(*theirs)
    loss.backward()
    value, gradients = jax.value_and_grad(losses.softmax_loss, (0, 1, 2))(x["image"], x["text"], x["scale"])
    assert value == pytest.approx(loss.item(), rel=1e-5)
    for ours, tensor in zip(gradients, theirs, strict=True):
        np.testing.assert_allclose(ours, tensor.grad, atol=1e-5)


def test_psd_at_alpha_one_is_the_softmax_loss():
    x, _, masks = problem(1)
    psd = losses.self_distillation_loss(x["image"], x["text"], 20.0, alpha=1.0, **masks)
    np.testing.assert_allclose(psd, losses.softmax_loss(x["image"], x["text"], 20.0, **masks), rtol=1e-6)


def test_per_device_loss_is_the_mean_of_each_devices_own():
    x, _, masks = problem(2, count=32)
    captions = masks["captions"]

    def blocks(image, text):
        own = functools.partial(reference.softmax, scale=10.0, valid=np.ones(4, bool), groups=np.arange(4))
        return jax.vmap(own)(image.reshape(8, 4, -1), text.reshape(8, 4, -1), captions=captions.reshape(8, 4)).mean()

    ours = functools.partial(losses.softmax_loss, scale=10.0, captions=captions, mesh=toys.mesh(8), per_device=True)
    got, wanted = (jax.jit(jax.value_and_grad(f, (0, 1)))(x["image"], x["text"]) for f in (ours, blocks))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), got, wanted)


def test_duplicates_of_one_group_are_not_negatives():
    rows = np.repeat(np.eye(4, dtype=np.float32), 4, axis=0)
    assert losses.softmax_loss(rows, rows, 100.0, groups=np.repeat(np.arange(4), 4), mesh=toys.mesh(8)) < 1e-6
    assert losses.softmax_loss(rows, rows, 100.0) == pytest.approx(np.log(4), rel=1e-4)


def test_equal_captions_are_not_negatives_and_join_no_groups():
    rows = np.repeat(np.eye(4, dtype=np.float32), 4, axis=0)
    assert losses.softmax_loss(rows, rows, 100.0, captions=np.repeat(np.arange(4), 4)) < 1e-6

    # Row 1 has row 0's group and row 2's caption. Rows 0 and 2 are still each other's only negative.
    same, masks = rows[:3], {"groups": np.array([0, 0, 1]), "captions": np.array([5, 7, 7])}
    assert losses.softmax_loss(same, same, 100.0, **masks) == pytest.approx(2 / 3 * np.log(2), rel=1e-4)


@pytest.mark.parametrize("name", OURS)
def test_each_loss_of_a_run_treats_equal_captions_as_it_treats_a_group(name):
    x, _, masks = problem(6, count=32)
    rows, teacher = np.arange(32), (x["teacher_image"], x["teacher_text"], 7.0)
    run = {"example": rows, "epoch": 0 * rows, "key": jax.random.key(0), "step": 1, "steps": 2, "per_device": False}

    @jax.jit
    def loss(groups, captions):
        masked = {"valid": masks["valid"], "groups": groups, "captions": captions}
        batch = LossInputs(x["image"], x["text"], 10.0, -3.0, teacher, mesh=toys.mesh(8), **masked, **run)
        return jax.tree.leaves(LOSSES[name].function(batch, LossConfig()))[0]

    assert loss(rows, rows % 4) == loss(rows % 4, rows) < loss(rows, rows)


def test_a_users_loss_gets_the_same_negatives():
    x, _, masks = problem(5)
    unused = dict.fromkeys(["bias", "teacher", "example", "epoch", "key", "step", "steps", "mesh"])
    batch = LossInputs(x["image"], x["text"], 10.0, **unused, per_device=False, **masks)
    valid, groups, captions = masks.values()
    rows = range(len(valid))
    wanted = [
        [valid[i] & valid[j] & (groups[i] != groups[j]) & (captions[i] != captions[j]) for j in rows] for i in rows
    ]
    np.testing.assert_array_equal(batch.negatives, wanted)
    passed_on = losses.softmax_loss(batch.image, batch.text, batch.scale, **batch.keywords)
    assert passed_on == losses.softmax_loss(x["image"], x["text"], 10.0, **masks)


def test_masked_rows_may_hold_anything_and_all_rows_may_be_masked():
    x, _, masks = problem(3)
    loss = jax.jit(jax.value_and_grad(lambda image, valid: losses.softmax_loss(image, x["text"], 100.0, valid=valid)))
    spoiled = np.where(masks["valid"][:, None], x["image"], np.nan)
    jax.tree.map(np.testing.assert_array_equal, loss(spoiled, masks["valid"]), loss(x["image"], masks["valid"]))
    value, gradient = loss(spoiled, np.zeros(37, bool))
    assert value == 0 and not gradient.any()


def test_float16_embeddings_are_computed_in_float32():
    x, *_ = problem(4)
    image, text = x["image"].astype(np.float16), x["text"].astype(np.float16)
    gradient = jax.grad(lambda image, text: losses.softmax_loss(image, text, 1e-3) * 1e3)
    np.testing.assert_array_equal(
        gradient(image, text), gradient(np.float32(image), np.float32(text)).astype(np.float16)
    )


def test_misshapen_arguments_are_named():
    with pytest.raises(ValueError, match=r"\(4, 3\) and \(4, 2\)"):
        losses.softmax_loss(np.ones((4, 3)), np.ones((4, 2)), 1.0)
    with pytest.raises(ValueError, match="groups"):
        losses.softmax_loss(np.ones((4, 3)), np.ones((4, 3)), 1.0, groups=np.arange(3))


@pytest.mark.parametrize("kind", KINDS)
def test_temporary_memory_at_32768_pairs(kind):
    big = jax.ShapeDtypeStruct((32_768, 768), jnp.float32)
    learned = dict.fromkeys(["image", "text", "teacher_image", "teacher_text"], big) | {"scale": 10.0, "bias": 0.0}
    loss = jax.jit(jax.value_and_grad(functools.partial(call, kind, None)))
    compiled = loss.lower(learned, {"alpha": 0.5, "aligned": None}, {"captions": np.arange(32_768)}).compile()
    assert compiled.memory_analysis().temp_size_in_bytes / 2**30 < (1.5 if kind == "softmax" else 2.5)


def test_a_side_that_needs_no_gradient_costs_no_product():
    def products(*sides):
        gradient = jax.jit(jax.grad(losses.softmax_loss, sides))
        return gradient.lower(np.ones((8, 4)), np.ones((8, 4)), 1.0).as_text().count("dot_general")

    assert (products(1), products(0, 1)) == (3, 4)


@pytest.mark.parametrize(
    ("schedule", "wanted"),
    [
        ("cosine", [0.8, 0.2 + 0.3 * (1 + 0.5**0.5), 0.5, 0.2]),
        ("linear", [0.8, 0.65, 0.5, 0.2]),
        ("step", [0.8, 0.8, 0.2, 0.2]),
        ("constant", [0.8] * 4),
    ],
)
def test_alpha_schedules(schedule, wanted):
    np.testing.assert_allclose(losses.aligned_share(np.array([0, 25, 50, 100]), 100, schedule=schedule), wanted, 1e-6)


def test_aligned_rows_are_the_floor_of_alpha_times_the_valid_ones():
    rng, choose = np.random.default_rng(0), jax.jit(losses.aligned_rows)
    for percent in range(101):
        lots, valid = rng.random(120), rng.permutation(120) < 100
        aligned = np.asarray(choose(lots, percent / 100, valid))
        assert aligned.sum() == percent and not aligned[~valid].any()
        assert lots[aligned].max(initial=0) < lots[valid & ~aligned].min(initial=1)
