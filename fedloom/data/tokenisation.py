"""Converting text to token indices, with one token per word."""

import re
from collections.abc import Sequence

UNKNOWN_TOKEN, END_TOKEN = 0, 1
"""The tokens for an out-of-vocabulary word and for the end of a post."""
RESERVED_WORDS = ("<unknown>", "<end>")
IGNORED_LABEL = -100
"""The label of a position that is excluded from training and testing: padding, or an out-of-vocabulary word."""

_WORD_PATTERN = re.compile(r"[^\W_]+(?:'[^\W_]+)*")


def split_words(text: str) -> list[str]:
    """Split `text` into lower-case words, dropping punctuation."""
    return _WORD_PATTERN.findall(text.lower().replace("’", "'"))


def encode_words(text: str, vocabulary: Sequence[str]) -> list[int]:
    """Return the index in `vocabulary` of each word of `text`, or `UNKNOWN_TOKEN`."""
    token_by_word = {word: token for token, word in enumerate(vocabulary)}
    return [token_by_word.get(word, UNKNOWN_TOKEN) for word in split_words(text)]
