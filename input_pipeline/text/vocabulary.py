"""Vocabularies, which split text into tokens: WordPiece, CLIP's byte-level BPE and SentencePiece."""

import contextlib
import dataclasses
import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn, Protocol

import sentencepiece
import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors

from input_pipeline.errors import InputError

MAX_BYTES = 1 << 27  # of a file: four times Gemma's
MAX_SIZE = 1 << 24  # ids


class Vocabulary(Protocol):
    file_name: str
    size: int
    start: tuple[int, ...]  # the special tokens that usually go round a caption
    end: tuple[int, ...]
    unknown: int | None  # the id of what it cannot spell

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Returns the ids of each text, with no special tokens."""

    def pieces(self) -> list[str]:
        """Returns each token's text, in order of id."""

    def to_bytes(self) -> bytes:
        """Returns the content of `file_name`."""


class HuggingFaceVocabulary:
    file_name = "tokenizer.json"

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # a caption that says "[SEP]" is text
        self.size = max(tokenizer.get_vocab().values()) + 1
        if self.size > MAX_SIZE:
            raise ValueError(f"its ids pass the limit of {MAX_SIZE:,}")
        if getattr(tokenizer.model, "dropout", None):  # BPE dropout would give other tokens each time
            tokenizer.model.dropout = None
        probe = tokenizer.encode("a \U0001d11e")  # the rare sign fails here if the unknown token is missing
        ordinary = [place for place, special in enumerate(probe.special_tokens_mask) if not special]
        self.start = tuple(probe.ids[: ordinary[0]])
        self.end = tuple(probe.ids[ordinary[-1] + 1 :])
        self.unknown = tokenizer.token_to_id(getattr(tokenizer.model, "unk_token", None) or "<unk>")

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def pieces(self) -> list[str]:
        return [self._tokenizer.id_to_token(index) or "" for index in range(self.size)]

    def to_bytes(self) -> bytes:
        return self._tokenizer.to_str().encode()


class SentencePieceVocabulary:
    file_name = "sentencepiece.model"

    def __init__(self, model: bytes) -> None:
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.size = self._processor.vocab_size()
        self.start: tuple[int, ...] = ()
        self.end: tuple[int, ...] = ()
        if self._processor.eos_id() >= 0:
            self.end = (self._processor.eos_id(),)
        self.unknown: int | None = self._processor.unk_id()

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self._processor.encode(texts)

    def pieces(self) -> list[str]:
        return self._processor.id_to_piece(list(range(self.size)))

    def to_bytes(self) -> bytes:
        return self._processor.serialized_model_proto()


@dataclasses.dataclass
class Placeholder:
    """Stands in for a vocabulary that has not been fetched or learned, with only what decides a model's shapes."""

    size: int
    start: tuple[int, ...] = ()
    end: tuple[int, ...] = ()
    unknown: int | None = None
    file_name: str = ""

    def _absent(self, *_: object) -> NoReturn:
        raise RuntimeError("This vocabulary is only an outline.")

    encode = pieces = to_bytes = _absent


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong with a tokenizer's file into an `InputError`."""
    try:
        if not 0 < path.stat().st_size <= MAX_BYTES:  # gzip and SentencePiece would accept an empty one
            raise ValueError(f"it is empty, or over the limit of {MAX_BYTES:,} bytes")
        yield
    except (InputError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # tokenizers raises a bare Exception, and its panics are not even that
        raise InputError(f"{path} is not a tokenizer file that can be read: {str(error)[:200]}") from None


def read(path: Path) -> Vocabulary:
    """Reads tokenizer.json, a SentencePiece .model, CLIP's .txt.gz, or vocab.txt (as uncased BERT's)."""
    with reading(path):
        if path.suffix == ".json":
            return HuggingFaceVocabulary(tokenizers.Tokenizer.from_file(str(path)))
        if path.suffix == ".gz":
            with gzip.open(path, "rt", encoding="utf-8") as file:
                return HuggingFaceVocabulary(_clip_bpe(file.read(1 << 24)))
        if path.suffix == ".txt":
            ids = models.WordPiece.read_file(str(path))
            return HuggingFaceVocabulary(wordpiece(ids, normalizers.BertNormalizer()))
        return SentencePieceVocabulary(path.read_bytes())


def steps_of(step: dict[str, Any] | None, members: str) -> list[dict[str, Any]]:
    """Flattens a tokenizer.json's normaliser or pre-tokenizer into a list. A sequence has its steps under `members`."""
    if step is None:
        return []
    if members not in step:
        return [step]
    return [inner for member in step[members] for inner in steps_of(member, members)]


def wordpiece(ids: dict[str, int], normalizer: normalizers.Normalizer) -> tokenizers.Tokenizer:
    """Builds a tokenizer like BERT's from its ids."""
    tokenizer = tokenizers.Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"]))
    return tokenizer


def _clip_bpe(merges_file: str) -> tokenizers.Tokenizer:
    """Builds CLIP's vocabulary: the bytes, the bytes that end a word, 48,894 merges, and two special tokens."""
    lines = merges_file.strip().split("\n")[1:48_895]  # the first is a header
    merges = [(left, right) for left, right in map(str.split, lines)]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    start, end = "<|startoftext|>", "<|endoftext|>"
    pieces = [*alphabet, *(byte + "</w>" for byte in alphabet), *map("".join, merges), start, end]
    ids = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, merges, end_of_word_suffix="</w>"))
    tokenizer.post_processor = processors.BertProcessing((end, ids[end]), (start, ids[start]))
    split_as_clip(tokenizer)
    return tokenizer


def split_as_clip(tokenizer: tokenizers.Tokenizer) -> None:
    """Makes `tokenizer` lower-case a text, and split it into words, digits and punctuation."""
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    words = Regex(r"'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(words, "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
