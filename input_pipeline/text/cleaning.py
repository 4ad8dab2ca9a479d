"""What each library does to a text before its vocabulary splits it. Exports carry a copy of this file.

A model folder stores the name of its cleaning, so a name never changes its meaning.
"""

import html
import string
from collections.abc import Callable
from typing import Literal

Cleaning = Literal[
    "none",
    "lower",
    "canonical",
    "open_clip_whitespace",
    "open_clip_whitespace_underscore",
    "open_clip_lower",
    "open_clip_canonicalize",
]
Step = Literal["repair", "underscores", "punctuation", "lower", "spaces"]

STEPS: dict[Cleaning, tuple[Step, ...]] = {
    "none": (),
    "lower": ("lower",),  # the LiT models with a SentencePiece vocabulary, and SigLIP 2
    "canonical": ("lower", "punctuation", "spaces"),  # Transformers' SigLIP
    # One for each value of open_clip's `clean`.
    "open_clip_whitespace": ("repair", "spaces"),
    "open_clip_whitespace_underscore": ("repair", "underscores", "spaces"),
    "open_clip_lower": ("repair", "spaces", "lower"),
    "open_clip_canonicalize": ("repair", "underscores", "punctuation", "lower", "spaces"),
}


def clean(text: str, cleaning: Cleaning) -> str:
    for step in STEPS[cleaning]:
        text = _FUNCTIONS[step](text)
    return text


def repairs(cleaning: Cleaning) -> bool:
    """Tells whether the cleaning runs ftfy, which needs the whole text and has no exact twin outside Python."""
    return "repair" in STEPS[cleaning]


def without_punctuation(text: str) -> str:
    return text.translate(_NO_PUNCTUATION)


def _repair(text: str) -> str:
    """Straightens quotes, undoes wrong decodings and unescapes HTML."""
    if text.isascii() and text.isprintable() and "&" not in text:
        return text  # most captions, which ftfy would be slow to leave as they are
    import ftfy  # an export needs it only if its model does

    return html.unescape(html.unescape(ftfy.fix_text(text)))


_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_FUNCTIONS: dict[Step, Callable[[str], str]] = {
    "repair": _repair,
    "underscores": lambda text: text.replace("_", " "),
    "punctuation": without_punctuation,
    "lower": str.lower,
    "spaces": lambda text: " ".join(text.split()),
}

# The steps as patterns and their replacements, for TensorFlow and for tokenizer.json, which cannot run Python.
# Each has its own way to lower-case. The repairs are only the common ones: quotes and the usual HTML entities.
PATTERNS: dict[Step, list[tuple[str, str]]] = {
    "repair": [
        ("&(?:amp;)+", "&"),
        ("&nbsp;", " "),
        ("&lt;", "<"),
        ("&gt;", ">"),
        ("[\u02bc\u2018-\u201b]|&(?:apos|[lr]squo|#0?39|#x27|#821[67]);", "'"),
        ("[\u201c-\u201f]|&(?:quot|[lr]dquo|#0?34|#822[01]);", '"'),
    ],
    "underscores": [("_", " ")],
    "punctuation": [(r"[!-/:-@\[-`{-~]", "")],
    "spaces": [(r"[\t-\r\x1c-\x1f" + "\x85" + r"\p{Z}]+", " "), (r"\A | \z", "")],
}
