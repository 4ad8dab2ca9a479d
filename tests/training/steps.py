"""A step as a run takes it, and the same gradients by a dense formula."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.batches import batches
from input_pipeline.text import packing
from lit_jax import formats, sharding
from lit_jax.losses import reference
from lit_jax.models import two_tower
from lit_jax.models.layers import Compute, Dropout
from lit_jax.runtime import hosts
from lit_jax.training import data, initial_model, locked_towers, precompute
from lit_jax.training.step import Frozen, Trainer
from tests import toys


class Setup:
    """A config's trainer and first batch, built as a run builds them."""

    def __init__(self, config, devices=1, store_in=None):
        self.config, mesh, opened = config, toys.mesh(devices, config.fsdp), data.open_data(config)
        self.plan = data.make_plan(config, opened.train, mesh)
        self.model = initial_model.assemble(config, opened.train)
        self.teacher = teacher = config.loss.teacher and formats.load_model(config.loss.teacher)
        store = store_in and precompute.open_store(config, store_in, self.model.image)
        if store_in:
            precompute.fill(store, self.model.image, opened.images(), config, mesh)
        feeds = [data.make_feed(config, self.plan, model, store) for model in (self.model, teacher) if model]
        (self.host_batch,) = batches(self.plan, range(1), *feeds)
        self.host_batch.valid[3] = not hosts.is_lead()
        self.batch = sharding.distribute(self.host_batch, mesh)
        self.trained, locked = locked_towers.split(config, self.model.spec, self.model.weights)
        self.trainer = Trainer(config, config.steps, mesh, self.model.spec, teacher and teacher.spec)
        self.state = self.trainer.initial_state(self.trained)
        self.frozen = sharding.shard(Frozen(locked, teacher.weights if teacher else {}), mesh)

    def gradients(self):
        loss = jax.jit(jax.value_and_grad(self.trainer.loss, has_aux=True))
        (value, _), gradients = loss(self.state.weights, self.state, self.frozen, self.batch)
        return jax.device_get(sharding.gather({"loss": value, **gradients}, self.trainer.mesh))

    def dense_gradients(self):
        """No packing, mesh, microbatches or tiles, and the loss in float64."""
        config, loss, batch = self.config, self.config.loss, self.host_batch
        captions = self.plan.pairs.captions.take(self.plan.sampler(0).pair).to_pylist()
        dropout_key, split_key = jax.random.split(jax.random.key(config.seed))
        alpha, aligned = jax.device_get(self.trainer.split(split_key, 0, batch))

        def embed(model, pixels, dropout, trained):
            weights, spec = model.weights | trained, model.spec
            text = packing.one_to_a_row(model.tokenizer(captions), 12)
            image = two_tower.image_features(spec.image, weights, pixels, Compute())
            text = two_tower.text_features(spec.text, weights, text, Compute(), dropout)
            pair = [two_tower.project(spec, weights, *side) for side in (("image", image), ("text", text))]
            return [*pair, jnp.exp(weights["log_scale"]), *([weights["logit_bias"]] if spec.logit_bias else [])]

        student = functools.partial(embed, self.model, batch.student.image, self.trainer._dropout(dropout_key, 0))
        outputs, backward = jax.vjp(jax.jit(student), self.trained)
        rest = [alpha, aligned, loss.teacher_temperature, loss.targets] if loss.name == "psd" else []
        if self.teacher:
            taught = jax.jit(lambda: embed(self.teacher, batch.teacher.image, Dropout(), {}))()
            rest = [*map(np.float64, taught), loss.teacher_weight]
        formula = functools.partial(getattr(reference, config.loss.name), valid=batch.valid, groups=batch.group)
        with jax.enable_x64():
            value, slopes = jax.jit(jax.value_and_grad(lambda x: formula(*x, *rest)))(list(map(np.float64, outputs)))
        return {"loss": np.asarray(value), **backward([np.asarray(gradient, np.float32) for gradient in slopes])[0]}


def assert_close(got, wanted, tolerance=1e-5):
    assert got.keys() == wanted.keys()
    for name, value in wanted.items():
        np.testing.assert_allclose(got[name], value, atol=tolerance * max(1, np.abs(value).max()), err_msg=name)
