"""To be deleted once its one caller uses `corpus.tokenize`."""

from types import SimpleNamespace
from typing import Any

from input_pipeline.text import corpus
from input_pipeline.text.tokenizer import RaggedTokens, Tokenizer


def tokenize_in_graph(tokenizer: Tokenizer, captions: Any) -> RaggedTokens:
    pairs: Any = SimpleNamespace(in_graph=True, captions=captions)
    return corpus.tokenize(tokenizer, pairs)
