"""Our tokenizer as the files that Transformers' AutoTokenizer reads: cleaning, vocabulary and framing in one."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors

from input_pipeline.io import files
from input_pipeline.text import cleaning
from input_pipeline.text.tokenizer import Tokenizer
from lit_jax.formats.export.settings import require_known
from lit_jax.formats.export.target import require
from lit_jax.formats.local_paths import sentencepiece_proto

_MARK = "\u2581"  # SentencePiece's space
_PROBES = ["a dog.", "Dogs", " 2  dogs", "(dog)", "\u72d7"]


def check(tokenizer: Tokenizer) -> None:
    """Raises `Unrepresentable` unless `write` can give the same ids."""
    require_known(tokenizer.framing, "framing")
    prefix = tokenizer.framing.prefix
    if prefix:  # it goes into the template, so its tokens must not depend on the text
        bare = tokenizer.with_prefix("")
        for text in _PROBES:
            together = tokenizer.tokenize([text]).ids.tolist()
            apart = _prefix_ids(tokenizer) + bare.tokenize([text]).ids.tolist()
            require(together == apart, f"its prefix {prefix!r} merges with the first word of a text")
    if tokenizer.vocabulary.file_name != "tokenizer.json":
        trainer = sentencepiece_proto(tokenizer.vocabulary).trainer_spec
        require(trainer.model_type == trainer.UNIGRAM, "its SentencePiece model is not Unigram")
    require(pad_id(tokenizer) is not None, "its vocabulary has no token to pad with")


def pad_id(tokenizer: Tokenizer) -> int | None:
    """Returns the id that another library should pad with, or None if the vocabulary has none to spare."""
    if tokenizer.framing.fill is not None:
        return tokenizer.framing.fill
    tokens = tokenizer.vocabulary.pieces()
    for name in ("[PAD]", "<pad>"):
        if name in tokens:
            return tokens.index(name)
    return next(iter(tokenizer.framing.end), None)


def write(tokenizer: Tokenizer, folder: Path, **settings: Any) -> None:
    """Writes tokenizer.json, and tokenizer_config.json with these further `settings`."""
    vocabulary = tokenizer.vocabulary
    framing = tokenizer.framing
    if vocabulary.file_name == "tokenizer.json":
        fast = tokenizers.Tokenizer.from_buffer(vocabulary.to_bytes())
    else:
        fast = _unigram(sentencepiece_proto(vocabulary))
    if framing.cleaning != "none":
        steps = _cleaning(framing.cleaning)
        if fast.normalizer:
            steps.append(fast.normalizer)
        fast.normalizer = normalizers.Sequence(steps)
    fast.post_processor = _template(tokenizer, fast)
    fast.save(str(folder / "tokenizer.json"), pretty=False)

    inputs = ["input_ids"]
    if framing.fill is None:
        inputs.append("attention_mask")
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # a model's own class would replace the rules in the file
        "model_max_length": framing.max_tokens,
        "model_input_names": inputs,
        "split_special_tokens": True,  # a caption that says "[SEP]" is text
        "pad_token": fast.id_to_token(pad_id(tokenizer) or 0),
    }
    if framing.end:
        config["eos_token"] = fast.id_to_token(framing.end[-1])
    files.write_json(folder / "tokenizer_config.json", config | settings)


def _template(tokenizer: Tokenizer, fast: tokenizers.Tokenizer) -> processors.TemplateProcessing:
    """Returns the step that puts the start tokens and the prefix before a text, and the end tokens after it."""
    framing = tokenizer.framing
    start = [fast.id_to_token(index) for index in framing.start]
    end = [fast.id_to_token(index) for index in framing.end]
    ids = {fast.id_to_token(index): index for index in (*framing.start, *framing.end)}
    special: list[Any] = list(ids.items())
    prefix = _prefix_ids(tokenizer)
    if prefix:
        special.append({"id": "prefix", "ids": prefix, "tokens": [fast.id_to_token(index) for index in prefix]})
        start.append("prefix")
    return processors.TemplateProcessing([*start, "$A", *end], special_tokens=special)


def _prefix_ids(tokenizer: Tokenizer) -> list[int]:
    return tokenizer.tokenize([""]).ids[: tokenizer.prefix_length].tolist()


def _cleaning(name: cleaning.Cleaning) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = []
    for step in cleaning.STEPS[name]:
        if step == "lower":  # Python gives the sigma that ends a word its final form
            steps += [normalizers.Replace(Regex("(?<=\\p{L})\u03a3(?!\\p{L})"), "\u03c2"), normalizers.Lowercase()]
        else:
            steps += [normalizers.Replace(Regex(pattern), new) for pattern, new in cleaning.PATTERNS[step]]
    return steps


def _unigram(proto: Any) -> tokenizers.Tokenizer:
    """Converts a SentencePiece model of the Unigram kind."""
    # SentencePiece never finds a control piece such as </s> in a text. Here only a hopeless score keeps it out.
    hopeless = 100 * min(piece.score for piece in proto.pieces)
    scores = []
    for piece in proto.pieces:
        is_text = piece.type in (piece.NORMAL, piece.USER_DEFINED)
        scores.append((piece.piece, piece.score if is_text else hopeless))
    fast = tokenizers.Tokenizer(models.Unigram(scores, proto.trainer_spec.unk_id, proto.trainer_spec.byte_fallback))

    rules = proto.normalizer_spec
    steps: list[Any] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" +"), " ")]
    fast.normalizer = normalizers.Sequence(steps)
    fast.pre_tokenizer = pre_tokenizers.Metaspace(_MARK, "always" if rules.add_dummy_prefix else "never", split=False)
    return fast
