"""Transformers' tokenizer files -> the tokenizer that AutoTokenizer would build from them.

The vocabulary comes from tokenizer.json or, failing that, from the class's own files. The class, with the options in
tokenizer_config.json, then overrides the rules in tokenizer.json, and the side files add words.
"""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import tokenizers
from pydantic import BeforeValidator
from tokenizers import models, normalizers, pre_tokenizers, processors

from input_pipeline.errors import InputError
from input_pipeline.text import vocabulary
from input_pipeline.text.tokenizer import Framing, Tokenizer
from input_pipeline.text.vocabulary import HuggingFaceVocabulary, Vocabulary
from lit_jax.formats.huggingface import harmless
from lit_jax.formats.settings import Flag, Index, Settings, whole

# A token's text, which older files wrap in an object.
_Token: Any = Annotated[str, BeforeValidator(lambda token: token.get("content") if isinstance(token, dict) else token)]
_Tokens: Any = Annotated[list[_Token], BeforeValidator(lambda x: list(x.values()) if isinstance(x, dict) else x)]
Length: Any = whole(1, 10**40)  # Transformers writes 1e30 for no limit

_BERT = {"cls": "[CLS]", "sep": "[SEP]", "unk": "[UNK]"}
_ROBERTA = {"cls": "<s>", "sep": "</s>"}
# Each class: its kind of model, and the roles of its special tokens with their defaults.
_CLASSES: dict[str, tuple[str, dict[str, str]]] = {
    **dict.fromkeys(["Bert", "DistilBert", "Electra", "MobileBert", "ConvBert", "SqueezeBert"], ("WordPiece", _BERT)),
    "MPNet": ("WordPiece", _BERT | _ROBERTA),
    "Roberta": ("BPE", _ROBERTA),
    "CLIP": ("BPE", {"bos": "<|startoftext|>", "eos": "<|endoftext|>", "unk": "<|endoftext|>"}),
    "XLMRoberta": ("Unigram", {"bos": "<s>", "eos": "</s>"}),
    **dict.fromkeys(["T5", "MT5"], ("Unigram", {"eos": "</s>"})),
    # The rest use their file as it is.
    "Siglip": ("", {"pad": "</s>"}),
    **dict.fromkeys(["Siglip2", "Gemma", "PreTrained", "TokenizersBackend"], ("", {"pad": "<pad>"})),
}
_USUAL = {name.lower(): name for name in _CLASSES} | {"xlm": "XLMRoberta"}  # by the first word of model_type
_ROLES = ("bos", "cls", "eos", "sep", "unk", "pad", "mask")
# In a caption these are text, like the tokens that have a role.
_CONTROLS = re.compile(r"\[(CLS|SEP|PAD|UNK|MASK)\]|<(/?s|pad|unk|mask|bos|eos|extra_id_\d+|\|\w+text\||\|padding\|)>")


def read(folder: Path, model: Settings, length: int, most: int | None = None, lower: bool = False) -> Tokenizer:
    """Reads the tokenizer of the model in `folder`.

    Args:
        folder: Holds the tokenizer's files.
        model: The model's config.json, which may name the class.
        length: The most tokens that a caption keeps, unless the files ask for fewer.
        most: Sentence Transformers' limit, which replaces the tokenizer's own.
        lower: Sentence Transformers' do_lower_case.
    """
    with Settings.read(folder / "tokenizer_config.json", optional=True) as config:
        config.ignore(harmless.TOKENIZER)
        config.require(truncation_side="right")
        name = _class(config, model)
        if name not in _CLASSES:
            owner = config if "tokenizer_class" in config else model
            owner.refuse("tokenizer_class", f"lit_jax follows only the tokenizers of {', '.join(_CLASSES)}")
        special, words = _side_files(folder, config, _CLASSES[name][1])
        found = _vocabulary(folder, config, name, special, words)
        own_limit = config.get("model_max_length", Length, config.get("max_len", Length, length))
        fill, cleaning = None, "lower" if lower else "none"
        if name == "Siglip":
            config.require(do_lower_case=True)
            cleaning = "canonical"
        if model.get("model_type", str, "").startswith("siglip"):  # it has no padding mask, and reads the padding
            config.require(padding_side="right", model_input_names=["input_ids"])
            if special.get("pad") not in (tokens := found.pieces()):
                config.refuse("pad_token", "the vocabulary has no such token")
            fill = tokens.index(special["pad"])
        if name in ("Siglip2", "Gemma") and fill is not None:  # SigLIP 2 was trained on lower case
            cleaning = "lower"
        return Tokenizer(found, Framing(min(length, most or own_limit), found.start, found.end, fill, cleaning))  # type: ignore[arg-type]


def read_vocabulary(folder: Path) -> Vocabulary:
    """The vocabulary alone, for a new tower. Any tokenizer.json will do for that, whatever its class."""
    model, config = (Settings.read(folder / name, optional=True) for name in ("config.json", "tokenizer_config.json"))
    if _class(config, model) not in _CLASSES and (folder / "tokenizer.json").is_file():
        return vocabulary.read(folder / "tokenizer.json")
    return read(folder, model, 64).vocabulary


def pad_token(folder: Path) -> str | None:
    """The token that the files name for padding, if they do."""
    return _side_files(folder, Settings.read(folder / "tokenizer_config.json", optional=True), {})[0].get("pad")


def _class(config: Settings, model: Settings) -> str:
    kind = re.split("[-_]", model.get("model_type", str, ""))[0]
    usual, folder = _USUAL.get(kind, "PreTrained"), config.path.parent
    if usual != "MPNet" and (folder / "vocab.txt").exists() and not (folder / "tokenizer.json").exists():
        usual = "Bert"
    name = config.get("tokenizer_class", str, model.get("tokenizer_class", str, usual))
    if kind == "modernbert" and (folder / "tokenizer.json").exists():  # Transformers overrules the file here too
        return "PreTrained"
    return re.sub("Tokenizer(Fast)?$", "", name)


def _side_files(folder: Path, config: Settings, roles: dict[str, str]) -> tuple[dict[str, str], dict[int, Any]]:
    """The special tokens by role, and the added tokens by id, as tokenizer.json would list them."""
    special, extra, added = dict(roles), set(), {}

    def note(source: Settings) -> None:
        special.update({role: source.get(f"{role}_token", _Token) for role in _ROLES if f"{role}_token" in source})
        for key in "additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens":
            extra.update(source.get(key, _Tokens, []))
        extra.update(source.get(key, _Token) for key in source.keys() if re.fullmatch(r"(?!add_)\w+_token", key))  # noqa: SIM118

    def entry(content: str, is_special: bool) -> dict[str, Any]:
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip"], False)
        return flags | {"content": content, "normalized": not is_special, "special": is_special}

    note(config)
    if "added_tokens_decoder" in config:  # which supersedes the two older files
        listed = config.section("added_tokens_decoder")
        for key in filter(re.compile("[0-9]{1,8}").fullmatch, listed.keys()):
            token = listed.section(key)
            token.ignore("__type")
            usual = entry(token.get("content", str), token.get("special", Flag, False))
            added[int(key)] = usual | {
                flag: token.get(flag, Flag) for flag in usual if flag in token and flag != "content"
            }
    else:
        with Settings.read(folder / "special_tokens_map.json", optional=True) as older:
            note(older)
        listed = Settings.read(folder / "added_tokens.json", optional=True)
        for content in listed.keys():  # noqa: SIM118
            added[listed.get(content, Index)] = entry(content, content in extra or content in special.values())
    return special, added | {-1 - place: entry(content, True) for place, content in enumerate(sorted(extra))}


def _vocabulary(
    folder: Path, config: Settings, name: str, special: dict[str, str], added: dict[int, Any]
) -> Vocabulary:
    kind, keeps_special = _CLASSES[name][0], config.get("split_special_tokens", Flag, False)
    keeps_special |= name in ("Gemma", "Siglip2")  # the rest of theirs mark a chat's turns

    def is_word(token: dict[str, Any]) -> bool:
        control = keeps_special or token["content"] in special.values() or _CONTROLS.fullmatch(token["content"])
        return not (token["special"] and control)

    names = {"WordPiece": ["vocab.txt"], "BPE": ["vocab.json"]}.get(kind, ["*piece*.model"])
    names = [*names, "tokenizer.json"] if name == "Siglip" else ["tokenizer.json", *names]
    path = next((path for pattern in names for path in sorted(folder.glob(pattern))), None)
    if path is None:
        raise InputError(f"{folder} has no {' or '.join(names)}, which its {name} tokenizer needs.")
    if path.suffix == ".model" and name != "XLMRoberta":
        words = [token["content"] for token in added.values() if is_word(token)]
        if not words:
            return vocabulary.read(path)
        if not kind:
            raise InputError(f"{folder} adds the token {words[0][:40]!r}, which lit_jax cannot add to {path.name}.")
    with vocabulary.reading(path):
        tokenizer = _open(path, config, name)
        if type(tokenizer.model).__name__ == kind:
            _apply_class(tokenizer, config, name, special)
        tokenizer = _add_words(tokenizer, added, is_word)
        if type(tokenizer.model).__name__ == kind:
            _add_ends(tokenizer, [special[role] for role in _CLASSES[name][1] if role != "unk"])
        return HuggingFaceVocabulary(tokenizer)


def _open(path: Path, config: Settings, name: str) -> tokenizers.Tokenizer:
    if path.name == "tokenizer.json":
        return tokenizers.Tokenizer.from_file(str(path))
    if path.name == "vocab.txt":
        return tokenizers.Tokenizer(models.WordPiece.from_file(str(path)))
    if path.name == "vocab.json":
        ids, merges = models.BPE.read_file(str(path), str(path.with_name("merges.txt")))
        return tokenizers.Tokenizer(models.BPE(ids, merges, end_of_word_suffix="</w>" if name == "CLIP" else ""))

    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(path.read_bytes())
    scores = [(piece.piece, piece.score) for piece in proto.pieces]
    if name == "XLMRoberta":  # fairseq's order, which shifts SentencePiece's ids by one
        model = models.Unigram(
            [*((x, 0.0) for x in ("<s>", "<pad>", "</s>", "<unk>")), *scores[3:], ("<mask>", 0.0)], 3
        )
    else:
        sentinels = reversed(range(config.get("extra_ids", whole(0, 10_000), 100)))
        model = models.Unigram([*scores, *((f"<extra_id_{i}>", 0.0) for i in sentinels)], proto.trainer_spec.unk_id)
    tokenizer = tokenizers.Tokenizer(model)
    if table := proto.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(table)
    return tokenizer


def _apply_class(tokenizer: tokenizers.Tokenizer, config: Settings, name: str, special: dict[str, str]) -> None:
    """Sets how the class normalises a text and splits it into words."""
    kind, roles = _CLASSES[name]
    if "unk" in roles:
        tokenizer.model.unk_token = special["unk"]
    if kind == "WordPiece":
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=config.get("tokenize_chinese_chars", Flag, True),
            strip_accents=config.get("strip_accents", Flag, None),
            lowercase=config.get("do_lower_case", Flag, True),
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif name == "CLIP":
        vocabulary.split_as_clip(tokenizer)
    elif name == "Roberta":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(config.get("add_prefix_space", Flag, False))
    else:
        marked = name != "XLMRoberta" or config.get("add_prefix_space", Flag, True)
        mark = pre_tokenizers.Metaspace(prepend_scheme="always" if marked else "never")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), mark])


def _add_words(tokenizer: tokenizers.Tokenizer, added: dict[int, Any], is_word: Any) -> tokenizers.Tokenizer:
    """Makes each added word a whole token. One with a negative key keeps the id that it has, if it has any."""
    own = {index: token.__getstate__() for index, token in tokenizer.get_added_tokens_decoder().items()}
    named = {tokenizer.token_to_id(token["content"]): token for key, token in added.items() if key < 0}
    tokens = {key: token for key, token in (named | own | added).items() if key is not None and key >= 0}
    words = [index for index, token in tokens.items() if is_word(token)]
    if all(own.get(index) == tokens[index] | {"special": False} for index in words):
        return tokenizer
    last = max([*words, *own])
    listed: list[Any] = [tokens[i] | {"id": i, "special": i not in words} for i in sorted(tokens) if i <= last]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": listed}))
    for token in listed:
        if not token["special"] and (index := tokenizer.token_to_id(token["content"])) != token["id"]:
            raise ValueError(f"the added token {token['content'][:40]!r} gets the id {index}, not its {token['id']}")
    return tokenizer


def _add_ends(tokenizer: tokenizers.Tokenizer, ends: list[str]) -> None:
    """Ends each text with the last of `ends`, and starts it with the one before, if any."""
    ids: list[Any] = [tokenizer.token_to_id(token) for token in ends]
    if None in ids:
        raise ValueError(f"it lacks the special token {ends[ids.index(None)][:40]!r}")
    if len(ends) == 2:
        tokenizer.post_processor = processors.BertProcessing((ends[1], ids[1]), (ends[0], ids[0]))
    else:
        tokenizer.post_processor = processors.TemplateProcessing(["$A", *ends], special_tokens=[(ends[0], ids[0])])
