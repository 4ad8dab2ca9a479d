"""The candidates, from cheap to dear. Each is a recipe and changes to it, or a reason to leave it out."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from input_pipeline.embeddings import external
from input_pipeline.text.tokenizer import Tokenizer
from lit_jax import config as configs
from lit_jax import formats
from lit_jax.config import Config
from lit_jax.models.vit import ViTSpec
from lit_jax.modes.auto import sizing

ENGLISH = 0.7  # the share of words that an English vocabulary has whole
UNREAD = 0.1  # the share of unknown tokens from which a model does not read the captions
WITHIN_REACH = 0.9  # of the best score so far, for a start that is worth dearer training
FEWEST_PAIRS = 200  # that a candidate is cut down to, to fit the time
BLENDS = (0.25, 0.5, 0.75, 1.0)

Changes = dict[str, Any]


class Candidate(NamedTuple):
    recipe: str
    changes: Changes
    images: str  # names its image tower, and so its store
    passes: float = 1.0  # over the data, as a share of the usual number


class Skip(Exception):
    """The reason to leave a candidate out."""


@dataclasses.dataclass
class Ladder:
    config: Config
    sample: sizing.Sample
    merits: dict[str, float] = dataclasses.field(default_factory=dict)  # of the candidates that have run
    no_room: bool = False  # for tokens in the store, as one of them found

    def rungs(self) -> dict[str, Callable[[], Iterator[Candidate]]]:
        """Each yields its forms, the best first. The first that fits in the time is run."""
        return {
            "published model": self.published,
            "head on the published model": self.published_head,
            "published images, new text": self.published_images,
            "locked towers": self.locked_towers,
            "LiT": self.lit,
            "LoRA": self.lora,
        }

    def published(self) -> Iterator[Candidate]:
        yield Candidate("finetune", self._from_published() | {"locking": "LL"}, "published", passes=0)

    def published_head(self) -> Iterator[Candidate]:
        changes = {"locking": "LL", "optimizer.learning_rate": 1e-4, "blend": BLENDS}
        yield Candidate("finetune", self._from_published(reading=True) | changes, "published")

    def published_images(self) -> Iterator[Candidate]:
        """Its image tower as the store has it, with a text tower of the captions' language, in closed form."""
        self._from_published()
        if self.config.image.init:
            raise Skip("image.init names the image tower")
        yield Candidate("lit_fast:closed_form", self._published_tower | self._text, "published", passes=0)

    def locked_towers(self) -> Iterator[Candidate]:
        name = self.config.image.init or configs.recipe("lit_fast").image.init
        plain = self.is_external or self.config.image.is_custom
        if self.no_room:
            yield Candidate(
                "lit_fast", self._text | {"image.head": "linear", "text.head": "linear"}, "tokens", passes=0
            )
        elif not plain and isinstance(formats.load_image_tower(name, False).spec, ViTSpec):
            yield Candidate("lit_fast", self._text, "tokens")
        else:
            yield Candidate("lit_fast:closed_form", self._text | {"image.feature_blocks": ()}, "pooled", passes=0)

    def lit(self) -> Iterator[Candidate]:
        """The better of the two above, with a text tower that trains. From random heads it would end far lower."""
        starts = {"locked towers": self.locked_towers, "published images, new text": self.published_images}
        best = max(starts, key=lambda name: self.merits.get(name, 0))
        self._check_reach(best)
        start = next(starts[best]())
        changes = {"locking": "LU", "final_model": "best", "optimizer.warmup_steps": None, "optimizer.text_rate": 1e-4}
        if not start.passes:  # the closed form's own matrices train now, so gently
            changes |= {"optimizer.learning_rate": 2e-4, "loss.initial_scale": 14}
        yield start._replace(changes=start.changes | changes, passes=1.0)

    def lora(self) -> Iterator[Candidate]:
        self._check_reach("published model", "head on the published model")
        changes = self._from_published(reading=True) | {"blend": BLENDS[1::2], "text.lora_rank": 8}
        changes |= {"optimizer.text_rate": 3e-4, "optimizer.image_rate": 1e-4}
        yield Candidate("finetune", changes | {"image.lora_rank": 8}, "published", passes=0.25)
        yield Candidate("finetune", changes | {"locking": "LU"}, "published", passes=0.25)

    def _check_reach(self, *starts: str) -> None:
        if 0 < max(self.merits.get(name, 0) for name in starts) < WITHIN_REACH * max(self.merits.values(), default=0):
            raise Skip("its towers are far behind")

    @property
    def is_external(self) -> bool:
        return external.is_external(self.config.data.train)

    @property
    def published_name(self) -> str | None:
        return None if self.is_external else self.config.init or self.config.auto.published

    @functools.cached_property
    def _published(self) -> formats.Bundle:
        return formats.load_model(str(self.published_name), weights=False)

    def _from_published(self, reading: bool = False) -> Changes:
        if not self.published_name:
            raise Skip("the data is embeddings" if self.is_external else "auto.published is None")
        if reading and self.sample.unknown(self._published.tokenizer) > UNREAD:
            raise Skip("the published model does not read these captions")
        return {"init": self.published_name} | loss_of(self._published)

    @property
    def _published_tower(self) -> Changes:
        own = {"image.size": None, "image.resize": None, "image.feature_blocks": ()}
        return own | {"image.init": self.published_name}

    @functools.cached_property
    def _text(self) -> Changes:
        """A text tower of the captions' language, with room for nearly all of them."""
        english, other = (configs.recipe(name).text.init for name in ("lit_small", "lit_multilingual"))
        name = self.config.text.init or (english if self.sample.whole_words(tokenizer_of(english)) > ENGLISH else other)
        lengths = sorted(self.sample.lengths(tokenizer_of(name)))
        return {
            "text.init": name,
            "text.change_length": "if_harmless",
            "text.max_tokens": min(64, max(16, 8 * -(-int(lengths[len(lengths) * 95 // 100] + 2) // 8))),
        }


def loss_of(model: formats.Bundle) -> Changes:
    """The loss that a model was trained with, and no limit on its scale."""
    return {"loss.name": "sigmoid" if model.spec.logit_bias else "softmax", "loss.max_scale": None}


@functools.cache
def tokenizer_of(name: str) -> Tokenizer:
    return formats.load_text_tower(name, False).tokenizer


def build(candidate: Candidate, users: Mapping[str, Any], sized: Changes, store: Path) -> Config:
    """A candidate's config. The user's fields come before what was sized for the data, but not before its own."""
    own = ("image.", "text.") if "init" in candidate.changes else ("image.",) * ("image.init" in candidate.changes)
    kept = {name: value for name, value in users.items() if not name.startswith(own)}
    length = {} if candidate.passes else {"steps": 0, "epochs": None}
    changes = sized | kept | candidate.changes | length | {"least_aligned": 0, "data.store": None}
    config = configs.build(configs.recipe(candidate.recipe), changes)
    if "L" not in config.locking or (config.locking[1] != "L" and external.is_external(config.data.train)):
        return config
    return configs.build(config, {"data.store": str(store / candidate.images)})
