"""Images and texts -> the towers' inputs, by the settings in export.json."""

import functools
import json
import string
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from preprocessing import Preprocessing

FOLDER = Path(__file__).parent
SETTINGS = json.loads((FOLDER / "export.json").read_bytes())


def pixels(paths: Sequence[Any]) -> np.ndarray:
    """uint8 [batch, size, size, 3]. A model without an image tower takes rows of features, as they are."""
    if SETTINGS["preprocessing"] is None:
        return np.asarray(paths, np.float32)
    return np.stack(list(map(Preprocessing(**SETTINGS["preprocessing"]), paths)))


def tokens(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """int32 ids [batch, max_tokens] and lengths [batch]."""
    framing = SETTINGS["framing"]
    most, start, end, fill = (framing[key] for key in ("max_tokens", "start", "end", "fill"))
    rows = [
        start + _tokenizer()(_clean(framing["prefix"] + text))[: most - len(start) - len(end)] + end for text in texts
    ]
    ids = [row + [fill or 0] * (most - len(row)) for row in rows]
    lengths = [max(len(row), 1) if fill is None else most for row in rows]
    return np.array(ids, np.int32), np.array(lengths, np.int32)


def demonstrate(encode_images: Callable[..., np.ndarray], encode_texts: Callable[..., np.ndarray]) -> None:
    """Prints how well each text on the command line fits the image."""
    if len(sys.argv) < 3:
        sys.exit(f"usage: python {sys.argv[0]} PICTURE TEXT [TEXT ...]")
    image, *texts = sys.argv[1:]
    cosines = encode_texts(texts) @ encode_images([image])[0]
    odds = np.exp(SETTINGS["logit_scale"] * (cosines - cosines.max()))
    for text, cosine, share in zip(texts, cosines, odds / odds.sum(), strict=True):
        print(f"{share:6.1%}  cosine {cosine:7.4f}  {text}")


def _clean(text: str) -> str:
    cleaning = SETTINGS["framing"]["cleaning"]
    if cleaning == "canonical":
        return " ".join(text.lower().translate(str.maketrans("", "", string.punctuation)).split())
    return text.lower() if cleaning == "lower" else text


@functools.cache
def _tokenizer() -> Callable[[str], list[int]]:
    if (FOLDER / "sentencepiece.model").exists():
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(str(FOLDER / "sentencepiece.model")).encode
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    tokenizer.encode_special_tokens = True  # a caption that says "[SEP]" is text
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids
