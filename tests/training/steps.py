"""A step as a run takes it, and the same gradients by a dense formula."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.text import packing
from lit_jax import sharding
from lit_jax.losses import psd, reference
from lit_jax.models import two_tower
from lit_jax.models.layers import Compute, Dropout
from lit_jax.runtime import hosts
from lit_jax.training import build
from lit_jax.workdir import Workdir
from tests import toys


class Setup(build.Run):
    """A run with its first batch and state on the devices. One row of the batch is unreadable."""

    def __init__(self, config, devices=1, store_in=None):
        super().__init__(config, toys.mesh(devices, config.fsdp), store_in and Workdir(store_in))
        self.precompute()
        (self.host_batch,) = self.batches(range(1))
        self.host_batch.valid[3] = not hosts.is_lead()
        self.batch = sharding.distribute(self.host_batch, self.mesh)
        self.state, self.frozen = self.trainer.initial_state(self.trained), self.frozen()

    def gradients(self):
        loss = jax.jit(jax.value_and_grad(self.trainer.loss, has_aux=True))
        (value, _), gradients = loss(self.state.weights, self.state, self.frozen, self.batch)
        return jax.device_get(sharding.gather({"loss": value, **gradients}, self.trainer.mesh))

    def dense_gradients(self):
        """No packing, mesh, microbatches or tiles, and the loss in float64."""
        config, loss, batch = self.config, self.config.loss, self.host_batch
        captions = self.sampler.pairs.captions.take(self.sampler.order(0).pair).to_pylist()
        dropout_key, split_key = jax.random.split(jax.random.key(config.seed))
        alpha = np.float32(loss.alpha_start)
        aligned = psd.dynamic_split(split_key, 0, alpha, batch.valid)
        if loss.split == "static":
            aligned = psd.static_split(split_key, batch.epoch, batch.example, alpha)

        def embed(model, pixels, dropout, trained):
            weights, spec = model.weights | trained, model.spec
            text = packing.one_to_a_row(model.tokenizer(captions), 12)
            image = two_tower.image_features(spec.image, weights, pixels, Compute())
            text = two_tower.text_features(spec.text, weights, text, Compute(), dropout)
            pair = [two_tower.project(spec, weights, *side) for side in (("image", image), ("text", text))]
            return [*pair, jnp.exp(weights["log_scale"]), *([weights["logit_bias"]] if spec.logit_bias else [])]

        student = functools.partial(
            embed, self.start, batch.student.image, self.trainer.dropout(dropout_key, 0, config.batch_size)
        )
        outputs, backward = jax.vjp(jax.jit(student), self.trained)
        rest = [alpha, np.asarray(aligned), loss.teacher_temperature, loss.targets] if loss.name == "psd" else []
        if self.teacher:
            taught = jax.jit(lambda: embed(self.teacher, batch.teacher.image, Dropout(), {}))()
            rest = [*map(np.float64, taught), loss.teacher_weight]
        masks = {"valid": batch.valid, "groups": batch.group}
        if loss.mask_equal_captions:
            masks["captions"] = np.array([captions.index(caption) for caption in captions])
        formula = functools.partial(getattr(reference, config.loss.name), **masks)
        with jax.enable_x64():
            value, gradients = jax.jit(jax.value_and_grad(lambda x: formula(*x, *rest)))(list(map(np.float64, outputs)))
        return {"loss": np.asarray(value), **backward([np.asarray(gradient, np.float32) for gradient in gradients])[0]}


def assert_close(got, wanted, tolerance=1e-5):
    assert got.keys() == wanted.keys()
    for name, value in wanted.items():
        np.testing.assert_allclose(got[name], value, atol=tolerance * max(1, np.abs(value).max()), err_msg=name)
