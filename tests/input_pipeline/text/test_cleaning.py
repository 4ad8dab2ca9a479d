"""Each cleaning against the library that it follows, and the patterns that stand in for it outside Python."""

import numpy as np
import pytest
from tokenizers import normalizers

from input_pipeline.text.cleaning import STEPS, clean, repairs
from input_pipeline.text.tokenizer import Framing, Tokenizer
from input_pipeline.text.vocabulary import Placeholder
from lit_jax.formats.export import fast_tokenizer

COMMON = ["Dog", "é", "猫", " ", "  ", "\t", "\u00a0", *"_.-[]`~", "\u2019", "\u201c", "&amp; ", "&#39;", "&quot;"]
RARE = ["Ã©", "â€™", "\ufb01", "\uff21", "e\u0301", "\x00", "\x1b[1m", "\r\n", "<", "&", "amp;", "&eacute;", "\x7f"]


def texts(bits):
    rng = np.random.default_rng(0)
    return ["".join(bits[index] for index in rng.integers(len(bits), size=rng.integers(7))) for _ in range(500)]


@pytest.mark.heavy
@pytest.mark.parametrize("cleaning", [name for name in STEPS if repairs(name)])
def test_we_clean_as_open_clip_does(cleaning):
    from open_clip.tokenizer import get_clean_fn

    theirs = get_clean_fn(cleaning.removeprefix("open_clip_"))
    for text in texts(COMMON + RARE):
        assert clean(text, cleaning) == theirs(text)


@pytest.mark.parametrize(
    ("cleaning", "expected"),
    [
        ("none", "Men\u2019s  Golden_retriever &amp; co."),
        ("lower", "men\u2019s  golden_retriever &amp; co."),
        ("canonical", "men\u2019s goldenretriever amp co"),
        ("open_clip_lower", "men's golden_retriever & co."),
        ("open_clip_canonicalize", "mens golden retriever co"),
    ],
)
def test_a_stored_name_keeps_its_meaning(cleaning, expected):
    assert clean("Men\u2019s  Golden_retriever &amp; co.", cleaning) == expected


@pytest.mark.parametrize("cleaning", STEPS)
def test_a_tokenizer_file_cleans_common_texts_alike(cleaning):
    normaliser = normalizers.Sequence(fast_tokenizer._cleaning(cleaning))
    for text in texts(COMMON):
        assert normaliser.normalize_str(text) == clean(text, cleaning)


@pytest.mark.parametrize(
    ("framing", "expected"),
    [
        (Framing(64, fill=0, cleaning="lower"), "a closeup of golden retriever (c++) a pet"),
        (Framing(64, fill=1, cleaning="canonical"), "a closeup of golden retriever (c++) a pet"),
        (Framing(64, cleaning="lower"), "a close-up of golden_retriever (c++), a pet ."),
        (Framing(64, fill=0), "a close-up of golden_retriever (c++), a pet ."),
    ],
)
def test_only_big_visions_models_get_its_prompts(framing, expected):
    tokenizer = Tokenizer(Placeholder(10), framing)
    assert tokenizer.prompt("a close-up of {}, a pet .", "golden_retriever (c++)") == expected
