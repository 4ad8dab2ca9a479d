"""Our tokenizer as the files that Transformers' AutoTokenizer reads: cleaning, vocabulary and framing in one."""

import re
import string
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors

from input_pipeline.io import files
from input_pipeline.text.tokenizer import Tokenizer
from lit_jax.formats.export.settings import require_known
from lit_jax.formats.export.target import require

_MARK = "\u2581"  # SentencePiece's space
_PROBES = ["a dog.", "Dogs", " 2  dogs", "(dog)", "\u72d7"]


def check(tokenizer: Tokenizer) -> None:
    require_known(tokenizer.framing, "framing")
    if prefix := tokenizer.framing.prefix:  # it goes into the template, so its tokens must not depend on the text
        bare, tokens = tokenizer.with_prefix(""), _prefix_ids(tokenizer)
        apart = all(tokenizer.tokenize([x]).ids.tolist() == tokens + bare.tokenize([x]).ids.tolist() for x in _PROBES)
        require(apart, f"its prefix {prefix!r} merges with the first word of a text")
    if tokenizer.vocabulary.file_name != "tokenizer.json":
        proto = _proto(tokenizer)
        require(proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM, "its SentencePiece model is not Unigram")
    require(pad_id(tokenizer) is not None, "its vocabulary has no token to pad with")


def pad_id(tokenizer: Tokenizer) -> int | None:
    framing, tokens = tokenizer.framing, tokenizer.vocabulary.pieces()
    named = [tokens.index(name) for name in ("[PAD]", "<pad>") if name in tokens]
    return next(iter([*named, *framing.end]), None) if framing.fill is None else framing.fill


def write(tokenizer: Tokenizer, folder: Path, **settings: Any) -> None:
    vocabulary, framing = tokenizer.vocabulary, tokenizer.framing
    if vocabulary.file_name == "tokenizer.json":
        fast = tokenizers.Tokenizer.from_buffer(vocabulary.to_bytes())
    else:
        fast = _unigram(_proto(tokenizer))
    if framing.cleaning != "none":
        fast.normalizer = normalizers.Sequence([*_cleaning(framing.cleaning), *filter(None, [fast.normalizer])])
    start, end = ([fast.id_to_token(index) for index in ids] for ids in (framing.start, framing.end))
    special: list[Any] = list(dict(zip([*start, *end], [*framing.start, *framing.end], strict=True)).items())
    if prefix := _prefix_ids(tokenizer):
        special.append({"id": "prefix", "ids": prefix, "tokens": list(map(fast.id_to_token, prefix))})
        start.append("prefix")
    fast.post_processor = processors.TemplateProcessing([*start, "$A", *end], special_tokens=special)
    fast.save(str(folder / "tokenizer.json"), pretty=False)

    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # a model's own class would replace the rules in the file
        "model_max_length": framing.max_tokens,
        "model_input_names": ["input_ids"] + ["attention_mask"] * (framing.fill is None),
        "split_special_tokens": True,  # a caption that says "[SEP]" is text
        "pad_token": fast.id_to_token(pad_id(tokenizer) or 0),
        **({"eos_token": end[-1]} if end else {}),
    }
    files.write_json(folder / "tokenizer_config.json", config | settings)


def _prefix_ids(tokenizer: Tokenizer) -> list[int]:
    return tokenizer.tokenize([""]).ids[: tokenizer.prefix_length].tolist()


def _cleaning(name: str) -> list[normalizers.Normalizer]:
    # Python gives the sigma that ends a word its final form.
    lower = [normalizers.Replace(Regex("(?<=\\p{L})\u03a3(?!\\p{L})"), "\u03c2"), normalizers.Lowercase()]
    punctuation = normalizers.Replace(Regex(f"[{re.escape(string.punctuation)}]"), "")
    spaces = [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()]
    return {"lower": lower, "canonical": [*lower, punctuation, *spaces]}[name]


def _proto(tokenizer: Tokenizer) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    return ModelProto.FromString(tokenizer.vocabulary.to_bytes())


def _unigram(proto: Any) -> tokenizers.Tokenizer:
    rules, kinds = proto.normalizer_spec, proto.SentencePiece
    # SentencePiece never finds a control piece such as </s> in a text. Here only a hopeless score keeps it out.
    hopeless = 100 * min(piece.score for piece in proto.pieces)
    pieces = [(p.piece, p.score if p.type in (kinds.NORMAL, kinds.USER_DEFINED) else hopeless) for p in proto.pieces]
    fast = tokenizers.Tokenizer(models.Unigram(pieces, proto.trainer_spec.unk_id, proto.trainer_spec.byte_fallback))
    steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" +"), " ")]
    fast.normalizer = normalizers.Sequence(steps)
    fast.pre_tokenizer = pre_tokenizers.Metaspace(_MARK, "always" if rules.add_dummy_prefix else "never", split=False)
    return fast
