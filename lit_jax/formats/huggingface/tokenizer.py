"""Transformers' tokenizer files -> the tokenizer that AutoTokenizer would build from them.

The vocabulary comes from tokenizer.json or, failing that, from the class's own files. The class, with the options in
tokenizer_config.json, then overrides the rules in tokenizer.json, and the side files add words.
"""

import json
import re
from collections.abc import Callable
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


def _unwrap(token: Any) -> Any:
    """Older files wrap a token's text in an object."""
    return token.get("content") if isinstance(token, dict) else token


def _unname(tokens: Any) -> Any:
    """Some files give a list of tokens as an object, with a name for each."""
    return list(tokens.values()) if isinstance(tokens, dict) else tokens


_Token: Any = Annotated[str, BeforeValidator(_unwrap)]
_Tokens: Any = Annotated[list[_Token], BeforeValidator(_unname)]
_Entry = dict[str, Any]  # an added token, as tokenizer.json lists it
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
# By the first word of model_type.
_USUAL = {name.lower(): name for name in _CLASSES} | {"xlm": "XLMRoberta", "metaclip": "XLMRoberta"}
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
        _, roles = _CLASSES[name]
        special, added = _side_files(folder, config, roles)
        found = _vocabulary(folder, config, name, special, added)
        own_limit = config.get("model_max_length", Length, config.get("max_len", Length, length))

        fill = None
        if model.get("model_type", str, "").startswith("siglip"):  # it has no padding mask, and reads the padding
            config.require(padding_side="right", model_input_names=["input_ids"])
            tokens = found.pieces()
            if special.get("pad") not in tokens:
                config.refuse("pad_token", "the vocabulary has no such token")
            fill = tokens.index(special["pad"])

        cleaning: Any = "lower" if lower else "none"
        if name == "Siglip":
            config.require(do_lower_case=True)
            cleaning = "canonical"
        elif name in ("Siglip2", "Gemma") and fill is not None:  # SigLIP 2 was trained on lower case
            cleaning = "lower"
        max_tokens = min(length, most or own_limit)
        return Tokenizer(found, Framing(max_tokens, found.start, found.end, fill, cleaning))


def read_vocabulary(folder: Path) -> Vocabulary:
    """Reads the vocabulary alone, for a new tower. Any tokenizer.json will do for that, whatever its class."""
    model = Settings.read(folder / "config.json", optional=True)
    config = Settings.read(folder / "tokenizer_config.json", optional=True)
    if _class(config, model) not in _CLASSES and (folder / "tokenizer.json").is_file():
        return vocabulary.read(folder / "tokenizer.json")
    return read(folder, model, 64).vocabulary


def pad_token(folder: Path) -> str | None:
    """Returns the token that the files name for padding, if they do."""
    config = Settings.read(folder / "tokenizer_config.json", optional=True)
    special, _ = _side_files(folder, config, {})
    return special.get("pad")


def _class(config: Settings, model: Settings) -> str:
    """Returns the class that AutoTokenizer would choose, by its name in `_CLASSES`."""
    kind = re.split("[-_]", model.get("model_type", str, ""))[0]
    folder = config.path.parent
    has_json = (folder / "tokenizer.json").exists()
    usual = _USUAL.get(kind, "PreTrained")
    if usual != "MPNet" and (folder / "vocab.txt").exists() and not has_json:
        usual = "Bert"
    name = config.get("tokenizer_class", str, model.get("tokenizer_class", str, usual))
    if kind == "modernbert" and has_json:  # Transformers overrules the file here too
        return "PreTrained"
    return re.sub("Tokenizer(Fast)?$", "", name)


def _side_files(folder: Path, config: Settings, roles: dict[str, str]) -> tuple[dict[str, str], dict[int, _Entry]]:
    """Returns the special tokens by role, and the added tokens by id. One whose id no file gives has a negative key."""
    special = roles | _tokens_by_role(config)
    named = _named_tokens(config)
    added = {}
    if "added_tokens_decoder" in config:  # which supersedes the two older files
        listed = config.section("added_tokens_decoder")
        for key in listed.keys():  # noqa: SIM118
            if re.fullmatch("[0-9]{1,8}", key):
                added[int(key)] = _read_entry(listed.section(key))
    else:
        with Settings.read(folder / "special_tokens_map.json", optional=True) as older:
            special |= _tokens_by_role(older)
            named |= _named_tokens(older)
        listed = Settings.read(folder / "added_tokens.json", optional=True)
        for content in listed.keys():  # noqa: SIM118
            is_special = content in named or content in special.values()
            added[listed.get(content, Index)] = _entry(content, is_special)
    for number, content in enumerate(sorted(named), start=1):
        added[-number] = _entry(content, is_special=True)
    return special, added


def _tokens_by_role(source: Settings) -> dict[str, str]:
    return {role: source.get(f"{role}_token", _Token) for role in _ROLES if f"{role}_token" in source}


def _named_tokens(source: Settings) -> set[str]:
    """Returns every token that a file calls special, with a role or without."""
    tokens = set()
    for key in ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"):
        tokens.update(source.get(key, _Tokens, []))
    for key in source.keys():  # noqa: SIM118
        if re.fullmatch(r"(?!add_)\w+_token", key):
            tokens.add(source.get(key, _Token))
    return tokens


def _entry(content: str, is_special: bool) -> _Entry:
    flags = {"single_word": False, "lstrip": False, "rstrip": False}
    return flags | {"content": content, "normalized": not is_special, "special": is_special}


def _read_entry(token: Settings) -> _Entry:
    token.ignore("__type")
    entry = _entry(token.get("content", str), token.get("special", Flag, False))
    for flag in ("single_word", "lstrip", "rstrip", "normalized"):
        if flag in token:
            entry[flag] = token.get(flag, Flag)
    return entry


def _vocabulary(
    folder: Path, config: Settings, name: str, special: dict[str, str], added: dict[int, _Entry]
) -> Vocabulary:
    kind, roles = _CLASSES[name]
    # Gemma's other special tokens mark a chat's turns.
    all_are_controls = config.get("split_special_tokens", Flag, False) or name in ("Gemma", "Siglip2")

    def is_word(token: _Entry) -> bool:
        """Tells whether a caption that holds the token's text gets its id."""
        content = token["content"]
        is_control = all_are_controls or content in special.values() or _CONTROLS.fullmatch(content)
        return not (token["special"] and is_control)

    path = _vocabulary_file(folder, name)
    if path.suffix == ".model" and name != "XLMRoberta":
        words = [token["content"] for token in added.values() if is_word(token)]
        if not words:
            return vocabulary.read(path)
        if not kind:
            raise InputError(f"{folder} adds the token {words[0][:40]!r}, which lit_jax cannot add to {path.name}.")
    with vocabulary.reading(path):
        tokenizer = _open(path, config, name)
        follows_class = type(tokenizer.model).__name__ == kind
        if follows_class:
            _apply_class(tokenizer, config, name, special)
        tokenizer = _add_words(tokenizer, added, is_word)
        if follows_class:
            _add_ends(tokenizer, [special[role] for role in roles if role != "unk"])
        return HuggingFaceVocabulary(tokenizer)


def _vocabulary_file(folder: Path, name: str) -> Path:
    kind, _ = _CLASSES[name]
    own_file = {"WordPiece": "vocab.txt", "BPE": "vocab.json"}.get(kind, "*piece*.model")
    patterns = [own_file, "tokenizer.json"] if name == "Siglip" else ["tokenizer.json", own_file]
    for pattern in patterns:
        paths = sorted(folder.glob(pattern))
        if paths:
            return paths[0]
    raise InputError(f"{folder} has no {' or '.join(patterns)}, which its {name} tokenizer needs.")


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
        first = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
        model = models.Unigram([*first, *scores[3:], ("<mask>", 0.0)], 3)
    else:
        count = config.get("extra_ids", whole(0, 10_000), 100)
        sentinels = [(f"<extra_id_{number}>", 0.0) for number in reversed(range(count))]
        model = models.Unigram(scores + sentinels, proto.trainer_spec.unk_id)
    tokenizer = tokenizers.Tokenizer(model)
    if proto.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(proto.normalizer_spec.precompiled_charsmap)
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


def _add_words(
    tokenizer: tokenizers.Tokenizer, added: dict[int, _Entry], is_word: Callable[[_Entry], bool]
) -> tokenizers.Tokenizer:
    """Returns a tokenizer in which each added word is a whole token."""
    own = {index: token.__getstate__() for index, token in tokenizer.get_added_tokens_decoder().items()}
    tokens = _entries_by_id(tokenizer, own, added)
    words = {index for index, token in tokens.items() if is_word(token)}
    if all(own.get(index) == tokens[index] | {"special": False} for index in words):
        return tokenizer

    last = max([*words, *own])
    settings = json.loads(tokenizer.to_str())
    settings["added_tokens"] = [
        tokens[index] | {"id": index, "special": index not in words} for index in sorted(tokens) if index <= last
    ]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
    for index in sorted(words):
        content = tokens[index]["content"]
        given = tokenizer.token_to_id(content)
        if given != index:
            raise ValueError(f"the added token {content[:40]!r} gets the id {given}, not its {index}")
    return tokenizer


def _entries_by_id(
    tokenizer: tokenizers.Tokenizer, own: dict[int, _Entry], added: dict[int, _Entry]
) -> dict[int, _Entry]:
    """Joins the added tokens of tokenizer.json and of the side files, which win where they give an id."""
    numbered = {}
    unnumbered = {}  # these keep the id that they have in the vocabulary, if they have one
    for key, token in added.items():
        if key >= 0:
            numbered[key] = token
            continue
        index = tokenizer.token_to_id(token["content"])
        if index is not None:
            unnumbered[index] = token
    return unnumbered | own | numbered


def _add_ends(tokenizer: tokenizers.Tokenizer, ends: list[str]) -> None:
    """Ends each text with the last of `ends`, and starts it with the one before, if any."""
    ids: list[Any] = [tokenizer.token_to_id(token) for token in ends]
    if None in ids:
        raise ValueError(f"it lacks the special token {ends[ids.index(None)][:40]!r}")
    if len(ends) == 2:
        tokenizer.post_processor = processors.BertProcessing((ends[1], ids[1]), (ends[0], ids[0]))
    else:
        tokenizer.post_processor = processors.TemplateProcessing(["$A", *ends], special_tokens=[(ends[0], ids[0])])
