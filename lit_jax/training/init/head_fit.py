"""What heads take from the data before the first step: the closed-form fit, and the mean token for anchors."""

import logging
from collections.abc import Iterator

import numpy as np

from input_pipeline.embeddings import external
from input_pipeline.embeddings.store import Store
from input_pipeline.errors import InputError
from input_pipeline.pairs import Indices, Pairs, strings
from input_pipeline.sampler import Purpose, generator
from lit_jax.config import Config
from lit_jax.evaluation.captions import StoredModel
from lit_jax.evaluation.images import features_of
from lit_jax.models.two_tower import TwoTowerSpec, Weights
from lit_jax.runtime import hosts, progress
from lit_jax.training.data import Data
from lit_jax.training.init import closed_form

log = logging.getLogger(__name__)

SAMPLE = 20_000  # pairs, if a tower has to run for them
PAIRS_AT_ONCE, VALUES_AT_ONCE = 4096, 1 << 28
RIDGE, LEAST_RIDGE = 1.2, 0.01
SIDES = ("image", "text")


def is_needed(config: Config, spec: TwoTowerSpec) -> bool:
    """True if the heads start from the data. A closed form for heads that have none is an `InputError`."""
    if config.init:
        return False
    kinds = {spec.image_head.kind, spec.text_head.kind}
    if config.head_init == "closed_form" and kinds not in ({"linear"}, {"linear", "none"}, {"joined"}):
        raise InputError(f"head_init=closed_form fits linear heads, and these are {' and '.join(sorted(kinds))}.")
    return config.head_init == "closed_form" or bool(spec.text_head.tokens)


def fit(model: StoredModel, store: Store | None, data: Data, config: Config) -> Weights:
    """The heads' weights that follow from the training pairs. All hosts must call this, and get the same."""
    heads = {side: getattr(model.bundle.spec, f"{side}_head") for side in SIDES}
    moments, seen = closed_form.Moments(*(head.pooled for head in heads.values())), 0
    tokens = {
        side: np.zeros(head.token_blocks * head.token_width + 1) for side, head in heads.items() if head.tokens
    }  # sum, count
    stored = model.caption_store is not None and (store is not None or external.is_external(config.data.train))
    for *features, image in _features(model, store, data, None if stored else SAMPLE):
        images, texts = (x[:, : heads[side].pooled] for side, x in zip(SIDES, features, strict=True))
        moments.add(images, texts, image)
        seen += len(images)
        for side, x in zip(tokens, features, strict=False):
            some = x[:: -(-len(x) // 256), heads[side].pooled :].reshape(-1, len(tokens[side]) - 1).astype(float)
            tokens[side] += np.append(some.sum(axis=0), some.any(axis=1).sum())
    moments.sums, seen = hosts.sum_over_hosts(moments.sums), sum(data.lanes.host.gather(seen))
    if moments.sums[0, 0] < 2:
        raise InputError(f"Fewer than two pairs of {config.data.train} can be read.")

    weights = {}
    for side, sums in tokens.items():
        *total, count = hosts.sum_over_hosts(sums)
        weights[f"{side}_head.mean_token"] = np.array(total) / count
    if heads["text"].kind != "anchors":
        # The fewer images for each feature, the less their covariance can be trusted.
        ridge = config.head_ridge or max(LEAST_RIDGE, RIDGE * max(x.pooled for x in heads.values()) / seen)
        for side, linear in _linear(moments, heads, ridge).items():
            names = ("matrix", "shift") if heads[side].kind == "joined" else ("out.kernel", "out.bias")
            weights |= {f"{side}_head.{name}": x for name, x in zip(names, linear, strict=True)}
        log.info(f"Fitted the heads in closed form to {moments.sums[0, 0]:,.0f} pairs.")
    # The first host's, since another's LAPACK may round otherwise, and give a direction the other sign.
    return {
        name: hosts.from_all_hosts(x.astype(np.float32))[0]
        for name, x in weights.items()
        if name in model.bundle.weights
    }


def _linear(moments: closed_form.Moments, heads: dict, ridge: float) -> dict[str, closed_form.Linear]:
    image, text = heads.values()
    if image.kind == "none":
        return {"text": closed_form.regression(moments, moments.text, moments.image, ridge, text.bias)}
    if text.kind == "none":
        return {"image": closed_form.regression(moments, moments.image, moments.text, ridge, image.bias)}
    centred = image.bias or image.kind == "joined"
    return dict(zip(SIDES, closed_form.canonical(moments, image.linear_outputs, ridge, centred), strict=True))


def _features(
    model: StoredModel, store: Store | None, data: Data, most: int | None
) -> Iterator[tuple[np.ndarray, np.ndarray, Indices]]:
    """This host's share of all pairs or of `most`, as distinct images' features, texts' features, and their images."""
    lanes, work = data.lanes, list[tuple[Pairs, Indices]]()
    for lane, pairs in zip(lanes.mine, data.by_lane, strict=True):
        rows = np.argsort(pairs.picture, kind="stable")  # so that an image is read once
        if most and len(rows) > (count := max(1, most // lanes.count)):
            rows = rows[np.sort(generator(0, Purpose.SAMPLE).choice(len(rows), count, replace=False))]
        work.append((pairs, np.array_split(rows, len(lane.hosts))[lane.hosts.index(lanes.host.index)]))
    size = min(PAIRS_AT_ONCE, VALUES_AT_ONCE // (model.bundle.spec.image.width + model.bundle.spec.text.width))
    with progress.bar("Fitting heads", sum(len(rows) for _, rows in work), "pairs") as bar:
        for pairs, rows in work:
            for chosen in (rows[first : first + size] for first in range(0, len(rows), size)):
                batches = features_of(model.image_encoder, store, pairs.pictures, np.unique(pairs.picture[chosen]))
                numbers, images, readable = map(np.concatenate, zip(*batches, strict=True))
                bar.update(len(chosen))
                if len(chosen := chosen[np.isin(pairs.picture[chosen], numbers[readable])]):
                    texts = model.run_text_tower(list(strings(pairs.captions.take(chosen))))
                    yield images[readable], texts, np.searchsorted(numbers[readable], pairs.picture[chosen])
