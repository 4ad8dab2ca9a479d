import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lit_jax import sharding
from lit_jax.losses import psd
from lit_jax.models.layers import Dropout
from lit_jax.training import build
from tests import toys
from tests.training.steps import Setup, assert_close


@pytest.mark.parametrize(
    ("changes", "layouts"),
    [
        ({}, [(1, None), (1, 8), (8, None), (8, 2)]),
        (
            {"locking": "UU", "fsdp": 4, "text.dropout": 0.3, "text.pooling": "first", "remat": True},
            [(1, None), (8, 2)],
        ),
        (
            {"loss.name": "psd", "text.dropout": 0.3, "image.head": "mlp", "fsdp": 8, "loss.teacher_temperature": 0.2},
            [(1, None), (8, 2)],
        ),
        ({"loss.name": "psd", "loss.split": "static", "loss.targets": "column", "locking": "UL"}, [(8, 2)]),
        ({"loss.name": "sigmoid", "text.dropout": 0.3, "text.pooling": "last"}, [(1, None), (8, 2)]),
        ({"loss.name": "distill", "text.dropout": 0.3, "loss.teacher_weight": 0.5}, [(1, None), (8, 2)]),
    ],
    ids=["lit", "unlocked", "psd", "static psd", "sigmoid", "distill"],
)
def test_raw_gradients_equal_the_dense_formulas(toy, changes, layouts):
    setups = [Setup(toy.config(batch_size=32, microbatch_size=size, **changes), devices) for devices, size in layouts]
    wanted = setups[0].dense_gradients()
    assert len(set(setups[0].host_batch.group)) < 32
    for setup in setups:
        assert_close(setup.gradients(), wanted)


def test_equal_captions_of_other_images_are_masked_in_a_step(toy, tmp_path):
    table = tmp_path / "colours.tsv"
    rows = [f"{toy.folder / name}\t{caption.split()[0]}\n" for name, caption in toy.rows[::2]]
    table.write_text("filepath\ttitle\n" + "".join(rows))
    config = toy.config(data__train=table, batch_size=32, microbatch_size=2)
    setup = Setup(config, devices=8)
    found = setup.gradients()
    assert_close(found, setup.dense_gradients())
    setup.config = toy.config(loss__mask_equal_captions=False)
    assert setup.dense_gradients()["loss"] > found["loss"] + 0.05


def test_the_per_device_loss_is_the_sum_of_each_devices_own(toy):
    whole, apart = (Setup(toy.config(loss__per_device=each), 2) for each in (False, True))
    valid, halves = whole.host_batch.valid, []
    for half in (np.arange(16) < 8, np.arange(16) >= 8):
        whole.batch = sharding.distribute(whole.host_batch._replace(valid=valid & half), whole.trainer.mesh)
        halves.append(whole.gradients()["loss"] * (valid & half).sum() / valid.sum())
    assert apart.gradients()["loss"] == pytest.approx(sum(halves), rel=1e-5)


def test_scanned_layers_give_the_gradients_of_unrolled_ones(toy):
    deep = {"locking": "uu", "image.depth": 3, "text.depth": 3, "text.dropout": 0.2, "text.pooling": "first"}
    scanned = Setup(toy.config(scan_layers=True, remat=True, **deep))
    assert_close(scanned.gradients(), Setup(toy.config(**deep)).gradients())


def test_an_images_several_texts_each_add_their_loss(toy):
    setup = Setup(toy.config())
    batch, has_text = setup.batch, np.stack([np.ones(16, bool), np.arange(16) < 9, np.zeros(16, bool)], axis=1)
    whole = setup.gradients()
    setup.batch = batch._replace(valid=batch.valid & has_text[:, 1])
    part = setup.gradients()
    setup.batch = batch._replace(
        student=batch.student._replace(more_texts=(batch.student.text,) * 2), has_text=has_text
    )
    assert_close(setup.gradients(), {name: whole[name] + part[name] for name in whole})


def test_a_store_gives_the_gradients_of_live_images(toy, tmp_path):
    live = Setup(toy.config(batch_size=32)).gradients()
    for dtype, tolerance in (("float32", 1e-5), ("float16", 1e-2)):
        stored = Setup(toy.config(batch_size=32, data__store_dtype=dtype), 8, tmp_path / dtype)
        assert stored.host_batch.student.image.dtype == dtype
        for name, gradient in stored.gradients().items():
            assert np.abs(gradient - live[name]).max() <= tolerance * np.abs(live[name]).max() + 1e-6, name


def test_bfloat16_gradients_point_the_same_way(toy):
    full, half = (Setup(toy.config(batch_size=32, precision=p)).gradients() for p in ("auto", "bfloat16"))
    full, half = (np.concatenate([x.ravel() for x in gradients.values()]) for gradients in (full, half))
    assert half.dtype == np.float32 and 0 < np.linalg.norm(half - full) < 0.1 * np.linalg.norm(full)


def test_dropout_drops_its_share_and_keeps_the_mean():
    dropout = Dropout(jax.random.split(jax.random.key(0), 200), 0.25)
    first, second = (np.asarray(dropout.fold(site)(jnp.ones((200, 100)))) for site in (0, 1))
    assert np.mean(first == 0) == pytest.approx(0.25, abs=0.01) and first.mean() == pytest.approx(1, abs=0.02)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(0.25**2, abs=0.01)


def test_a_step_that_is_not_finite_changes_nothing_and_alpha_does_not_recompile(toy):
    setup = Setup(toy.config(loss__name="psd", optimizer__warmup_steps=0))
    step, mesh = setup.trainer.step, setup.trainer.mesh
    broken = sharding.replicate(jax.tree.map(lambda x: x * np.nan, jax.device_get(setup.frozen)), mesh)
    state, first = step(setup.state, setup.frozen, setup.batch)
    before = jax.tree.map(np.array, (state.weights, state.optimizer))
    state, second = step(state, broken, setup.batch)
    jax.tree.map(np.testing.assert_array_equal, before, jax.tree.map(np.array, (state.weights, state.optimizer)))
    assert (state.step, state.skipped, state.streak) == (2, 1, 1)
    state, third = step(state, setup.frozen, setup.batch)
    assert (state.skipped, state.streak) == (1, 0)
    assert first["alpha"] > second["alpha"] > third["alpha"] and step._cache_size() == 1


def test_a_dynamic_split_changes_each_step_and_a_static_one_each_epoch():
    key, example, epoch = jax.random.key(0), np.arange(32), np.zeros(32, int)
    first, second = (psd.dynamic_split(key, step, 0.5, example != 3) for step in (0, 1))
    assert first.sum() == second.sum() == 15 and (first != second).any()
    first = psd.static_split(key, epoch, example, 0.5)
    np.testing.assert_array_equal(first[::-1], psd.static_split(key, epoch, example[::-1], 0.5))
    assert (first != psd.static_split(key, epoch + 1, example, 0.5)).any()


def test_eight_devices_each_need_under_a_third_of_ones_memory_and_microbatches_need_less(toy):
    def memory(devices, **changes):
        step = build.abstract_step(toy.config(batch_size=1024, data__store="off", **changes), toys.mesh(devices))
        used = step.compiled.memory_analysis()
        return used.temp_size_in_bytes + used.argument_size_in_bytes

    whole = memory(1)
    assert memory(8) < whole / 3
    assert memory(1, microbatch_size=32) < whole
