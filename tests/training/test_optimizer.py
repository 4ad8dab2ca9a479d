import jax
import numpy as np
import pytest

from lit_jax.features import Sides
from lit_jax.models.layers import Compute
from lit_jax.training import build, locked_towers
from lit_jax.training.step import Network
from tests import toys

SHAPES = {"text.a.kernel": (40, 48), "text.tokens": (5, 4), "text_head.out.kernel": (4, 3), "log_scale": ()}


def draw(seed):
    rng = np.random.default_rng(seed)
    return {name: np.asarray(rng.normal(size=shape), np.float32) for name, shape in SHAPES.items()}


def optimizer_of(config):
    return build.make_trainer(
        config, config.steps, toys.mesh(1), Compute(), Network(toys.model().spec, Sides())
    ).optimizer


def descend(config, weights, gradients):
    optimizer = optimizer_of(config)
    state, update = optimizer.init(weights), jax.jit(optimizer.update)
    for step, gradient in enumerate(gradients):
        weights, state = update(weights, gradient, state, step)
    return weights


def test_adamw_with_groups_schedule_and_clipping_equals_pytorchs(toy):
    import torch

    rates = {"optimizer.learning_rate": 0.1, "optimizer.text_rate": 0.02, "optimizer.scale_rate": 0.3}
    ours = descend(toy.config(optimizer__warmup_steps=2, **rates), draw(9), map(draw, range(6)))

    theirs = {name: torch.tensor(weight, requires_grad=True) for name, weight in draw(9).items()}
    groups = zip(theirs.values(), [0.02, 0.02, 0.1, 0.3], [0.05, 0, 0.05, 0], strict=True)
    adamw = torch.optim.AdamW([{"params": [weight], "lr": lr, "weight_decay": decay} for weight, lr, decay in groups])
    schedule = torch.optim.lr_scheduler.LambdaLR(adamw, lambda s: s / 2 if s < 2 else np.cos(np.pi * (s - 2) / 8) ** 2)
    for step in range(6):
        for name, gradient in draw(step).items():
            theirs[name].grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_(theirs.values(), 1)
        adamw.step()
        schedule.step()
    for name, weight in theirs.items():
        np.testing.assert_allclose(ours[name], weight.detach(), atol=1e-5)


def test_adafactor_equals_its_formula(toy):
    settings = {"name": "adafactor", "clip_norm": None, "weight_decay": 0, "warmup_steps": 0, "beta2": 0.6}
    config = toy.config(steps=10**6, **{f"optimizer.{name}": value for name, value in settings.items()})
    ours = descend(config, jax.tree.map(np.zeros_like, draw(0)), map(draw, range(6)))["text.a.kernel"]
    weight = rows = columns = momentum = 0
    for step in range(6):
        gradient, keep = draw(step)["text.a.kernel"].astype(float), min(0.6, 1 - (step + 1) ** -0.8)
        rows = keep * rows + (1 - keep) * (gradient**2).mean(1)
        columns = keep * columns + (1 - keep) * (gradient**2).mean(0)
        momentum = 0.9 * momentum + 0.1 * gradient / np.sqrt(np.outer(rows, columns) / rows.mean())
        weight = weight - 1e-3 * momentum
    np.testing.assert_allclose(ours, weight, atol=0.01 * np.abs(weight).max())  # the momentum is kept in bfloat16


def test_the_scale_stops_at_its_cap_and_can_fall_from_it(toy):
    config = toy.config(steps=100, optimizer__scale_rate=1, optimizer__warmup_steps=0, optimizer__beta1=0)
    up, down = {"log_scale": np.float32(-1)}, {"log_scale": np.float32(1)}
    assert np.exp(descend(config, {"log_scale": np.float32(4)}, [up] * 3)["log_scale"]) == pytest.approx(100)
    assert np.exp(descend(config, {"log_scale": np.float32(4)}, [up] * 3 + [down])["log_scale"]) < 50


def test_the_image_tower_has_no_rate_before_it_unlocks(toy):
    optimizer = optimizer_of(toy.config(locking="UU", image__unlock_step=3, optimizer__image_rate=1e-5))
    assert optimizer.rates(2)["image"] == 0 < optimizer.rates(2)["text"]
    assert optimizer.rates(3)["image"] == pytest.approx(optimizer.rates(3)["text"] / 100)


@pytest.mark.parametrize("letters", [image + text for image in "LUu" for text in "LUu"])
def test_only_locked_towers_are_locked(letters):
    model = toys.model()
    trained, locked = locked_towers.lock(model.spec, model.weights, letters)
    towers = {side for side, letter in zip(("image", "text"), letters, strict=True) if letter == "L"}
    assert {name.split(".")[0] for name in locked} == towers
    assert {name.split(".")[0] for name in trained} == {"image", "text", "text_head", "log_scale"} - towers


def test_only_the_last_blocks_train():
    model = toys.model()
    trained, _ = locked_towers.lock(model.spec, model.weights, "UL", trained_blocks=1)
    tower = {name.rsplit(".", 2)[0] for name in trained if name.startswith("image.")}
    assert tower == {"image.encoder.blocks.1", "image.encoder"}
