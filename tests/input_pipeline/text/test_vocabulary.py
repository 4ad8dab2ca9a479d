import importlib.metadata
import runpy
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from input_pipeline.errors import InputError
from input_pipeline.text import vocabulary
from input_pipeline.text.tokenizer import Framing, Tokenizer

TEXTS = [
    "",
    "A dog's ball isn't RED!!  (costs $12.50)",
    "Un niño, un an\u0303o; Straße",
    "两只狗 がか йи 🐕‍🦺",
    "tab\tline\nbreak\xa0space",
    "unpronounceable " * 30,
]


def ids_of(path):
    read = vocabulary.read(Path(path))
    ids, lengths = Tokenizer(read, Framing(32, read.start, read.end))(TEXTS)
    return [row[:length].tolist() for row, length in zip(ids, lengths, strict=True)]


def test_bert_matches_transformers():
    from transformers import BertTokenizer

    try:
        files = [hf_hub_download("google-bert/bert-base-uncased", name) for name in ("tokenizer.json", "vocab.txt")]
    except OSError:
        pytest.skip("BERT's vocabulary cannot be downloaded")
    expected = BertTokenizer.from_pretrained(Path(files[0]).parent)(TEXTS, truncation=True, max_length=32).input_ids
    for file in files:
        assert ids_of(file) == expected
        assert 102 not in vocabulary.read(Path(file)).encode(["a [SEP] b"])[0]


def test_clip_matches_open_clip():
    folder = importlib.metadata.distribution("open_clip_torch").locate_file("open_clip")
    reference = runpy.run_path(str(folder / "tokenizer.py"))["SimpleTokenizer"]()  # the whole package loads slowly
    expected = [row[: row.index(49407) + 1] for row in reference(TEXTS, context_length=32).tolist()]
    assert ids_of(folder / "bpe_simple_vocab_16e6.txt.gz") == expected


@pytest.mark.parametrize("name", ["tokenizer.json", "vocab.txt", "merges.txt.gz", "spiece.model"])
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n"], ids=["empty", "pointer"])
def test_damaged_files_are_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} is not a tokenizer file"):
        vocabulary.read(tmp_path / name)
