import json

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from input_pipeline.text import vocabulary
from input_pipeline.text.learn_vocabulary import learn_sentencepiece, learn_wordpiece
from input_pipeline.text.tf_tokenizer import GraphTokenizer, NoTwinError
from input_pipeline.text.tokenizer import Framing, Tokenizer
from lit_jax import formats

PROBES = [
    "A dog, running on the beach!",
    "",
    " ",
    "  two  spaces\tand\na line ",
    "Straße, año, naïve, İstanbul, e\u0301te\u0301",
    "ΟΔΟΣ οδος",
    "一只狗在海滩上跑。がか ｶﾞ か\u3099",
    "개가 달린다 \u1100\u1161",
    "Собака й кошка",
    "كلب يجري",
    "कुत्ता दौड़ रहा है",
    "สุนัขกำลังวิ่ง",
    "🐕‍🦺 ❤️ 👍🏽🦄",
    "ﬁne… ＦＵＬＬ ™ ½",
    "zero\u200bwidth no\xa0break soft\xadhyphen \x07\x85\ufffd\ue000",
    "it's $5+3 <b>_x_</b> [SEP] </s> ▁mark",
    "я" * 100 + " " + "dog" * 34,
    "a dog " * 30,
]


def mixed(count):
    """The probes, and seeded mixtures of their words."""
    words, rng = " ".join(PROBES[:-2]).split(" "), np.random.default_rng(0)
    return PROBES + [rng.choice([" ", ", ", "/"]).join(rng.choice(words, 5)) for _ in range(count)]


def unigram(splitter, normalise=(), fallback=False):
    """A tokenizer.json as Transformers converts a SentencePiece model."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto = ModelProto.FromString(learn_sentencepiece(PROBES[:9], 150).to_bytes())
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    pieces += [(f"<0x{byte:02X}>", 0.0) for byte in range(256 * fallback)]
    tokenizer = tokenizers.Tokenizer(models.Unigram(pieces, 2, fallback))
    table = normalizers.Precompiled(proto.normalizer_spec.precompiled_charsmap)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence([*normalise, table]), splitter
    return vocabulary.HuggingFaceVocabulary(tokenizer)


def bert(**rules):
    ids = {piece: index for index, piece in enumerate(learn_wordpiece(PROBES, 400).pieces())}
    return vocabulary.HuggingFaceVocabulary(vocabulary.wordpiece(ids, normalizers.BertNormalizer(**rules)))


CASES = {
    "learned wordpiece": lambda: (learn_wordpiece(PROBES, 400), Framing(12, (2,), (3,))),
    "uncased": lambda: (bert(), Framing(12, (2,))),
    "cased": lambda: (bert(lowercase=False, handle_chinese_chars=False), Framing(12)),
    "sentencepiece": lambda: (learn_sentencepiece(PROBES[:9], 150), Framing(12, (), (1,), fill=1)),
    "lower": lambda: (bert(lowercase=False), Framing(12, cleaning="lower")),
    "canonical": lambda: (learn_sentencepiece(PROBES[:9], 150), Framing(12, cleaning="canonical")),
    "xlm-r": lambda: (
        unigram(pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])),
        Framing(12, (0,), (1,)),
    ),
    "siglip": lambda: (
        unigram(
            pre_tokenizers.Metaspace(),
            [normalizers.Replace(",", ""), normalizers.Replace(tokenizers.Regex(r"\s+"), " "), normalizers.Strip()],
            fallback=True,
        ),
        Framing(12, (), (1,), fill=1),
    ),
}


def assert_twins(tokenizer, texts):
    twin = GraphTokenizer(tokenizer)
    stream = twin.tf.data.Dataset.from_tensor_slices(texts).batch(len(texts))
    pieces = next(iter(stream.map(twin.tokenize)))
    ids, lengths = twin.frame(pieces)
    cut = tokenizer.tokenize(texts)
    expected = [ids.tolist() for ids in np.split(cut.ids, cut.offsets[1:-1])]
    assert [text for text, one, other in zip(texts, pieces.to_list(), expected, strict=True) if one != other] == []
    tokens = tokenizer(texts)
    np.testing.assert_array_equal(ids[:, : tokens.ids.shape[1]], tokens.ids)
    np.testing.assert_array_equal(lengths, tokens.lengths)


@pytest.mark.heavy
@pytest.mark.parametrize("case", CASES)
def test_the_twin_gives_the_tokenizers_pieces_and_frames(case):
    assert_twins(Tokenizer(*CASES[case]()), mixed(200))


@pytest.mark.heavy
def test_the_twin_makes_open_clips_common_repairs():
    texts = ["men\u2019s \u201cdog\u201d", "a &amp;amp; dog&#39;s", " golden_retriever&nbsp;&lt;3 "]
    for cleaning in ("open_clip_whitespace", "open_clip_canonicalize"):
        assert_twins(Tokenizer(bert(), Framing(12, cleaning=cleaning)), texts)


@pytest.mark.heavy
def test_a_text_goes_on_after_nul_and_after_bytes_that_are_not_utf8():
    tokenizer = Tokenizer(*CASES["uncased"]())
    assert GraphTokenizer(tokenizer).tokenize([b"a \xff\0 dog"]).to_list() == tokenizer.vocabulary.encode(["a dog"])


@pytest.mark.heavy
def test_a_step_without_a_twin_is_named():
    settings = json.loads(bert().to_bytes()) | {"pre_tokenizer": {"type": "Digits", "individual_digits": True}}
    pieces = vocabulary.HuggingFaceVocabulary(tokenizers.Tokenizer.from_str(json.dumps(settings)))
    with pytest.raises(NoTwinError, match="Digits splitting"):
        GraphTokenizer(Tokenizer(pieces, Framing(8)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "google-bert/bert-base-multilingual-cased",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "google-t5/t5-small",
        "google/siglip-base-patch16-224",
    ],
)
def test_published_tokenizers_have_twins(name):
    pieces = formats.load_vocabulary(name)
    assert_twins(Tokenizer(pieces, Framing(24, pieces.start, pieces.end)), mixed(500))
