"""The one definition of text -> ids.

A vocabulary cuts a caption into pieces. The tokenizer then frames them: it truncates, and adds start and end tokens.
The two are separate so that a data set is cut once, however many epochs and random windows follow.
"""

import dataclasses
import itertools
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from input_pipeline.errors import InputError
from input_pipeline.text.vocabulary import Vocabulary

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
CLEANINGS: dict[str, Callable[[str], str]] = {
    "none": str,
    "lower": str.lower,  # the LiT models with a SentencePiece vocabulary
    "canonical": lambda text: " ".join(text.lower().translate(_NO_PUNCTUATION).split()),  # SigLIP
}


class RaggedTokens(NamedTuple):
    """Whole captions end to end. Caption i is `ids[offsets[i]:offsets[i + 1]]`."""

    ids: Int[np.ndarray, " pieces"]
    offsets: Int[np.ndarray, " captions+1"]


class Tokens(NamedTuple):
    ids: Int[np.ndarray, "captions longest"]  # 0 past each caption's length
    lengths: Int[np.ndarray, " captions"]


@dataclasses.dataclass(frozen=True)
class Framing:
    max_tokens: int
    start: tuple[int, ...] = ()
    end: tuple[int, ...] = ()
    fill: int | None = None  # a tower without a padding mask reads this id in every remaining slot
    cleaning: Literal["none", "lower", "canonical"] = "none"  # of the text, before it is cut

    @property
    def room(self) -> int:
        """The most pieces that a caption keeps."""
        return self.max_tokens - len(self.start) - len(self.end)


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    vocabulary: Vocabulary
    framing: Framing

    def __post_init__(self) -> None:
        if self.framing.room < 1:
            raise InputError(f"text.max_tokens={self.framing.max_tokens} leaves no room beside the special tokens.")

    def __call__(self, texts: Sequence[str]) -> Tokens:
        return self.frame(self.tokenize(texts), np.arange(len(texts)))

    def tokenize(self, texts: Iterable[str]) -> RaggedTokens:
        dtype = np.min_scalar_type(self.vocabulary.size)
        ids, counts = [np.zeros(0, dtype)], [np.zeros(1, np.int64)]
        texts = map(CLEANINGS[self.framing.cleaning], texts)
        while chunk := list(itertools.islice(texts, 16_384)):
            captions = self.vocabulary.encode(chunk)
            ids.append(np.fromiter(itertools.chain.from_iterable(captions), dtype))
            counts.append(np.fromiter(map(len, captions), np.int64))
        return RaggedTokens(np.concatenate(ids), np.concatenate(counts).cumsum())

    def frame(
        self, pieces: RaggedTokens, captions: Int[np.ndarray, " n"], shift: Float[np.ndarray, " n"] | None = None
    ) -> Tokens:
        """Frames the given captions. A long one keeps its start, or the window that its `shift` in [0, 1) picks."""
        start, end, fill = self.framing.start, self.framing.end, self.framing.fill
        first = pieces.offsets[captions]
        count = pieces.offsets[captions + 1] - first
        kept = np.minimum(count, self.framing.room)
        if shift is not None:
            first = first + (shift * (count - kept + 1)).astype(np.int64)

        lengths = np.maximum(len(start) + kept + len(end), 1)  # pooling needs a token, even of an empty caption
        if fill is not None:
            lengths[:] = self.framing.max_tokens
        ids = np.full((len(captions), lengths.max(initial=len(start))), fill or 0, np.int32)
        row, column = np.nonzero(np.arange(ids.shape[1]) < kept[:, None])
        ids[:, : len(start)] = start
        ids[row, len(start) + column] = pieces.ids[first[row] + column]
        for place, token in enumerate(end):
            ids[np.arange(len(captions)), len(start) + kept + place] = token
        return Tokens(ids, lengths.astype(np.int32))
