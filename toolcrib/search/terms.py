"""Tokenization and stemming for keyword search."""

import re
import unicodedata
from functools import lru_cache

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, where spaces do not mark every word.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af"
)
# \w excludes the vowel signs of Indic scripts, which would split their words.
_INDIC = "\u0900-\u0963\u0966-\u0dff"
_WORD = re.compile(f"[{_UNSPACED}]+|(?:[^\\W_{_UNSPACED}]+|[{_INDIC}]+)+")
_ASCII_SEPARATOR_TABLE = "".join(
    character if character.isalnum() else " " for character in map(chr, range(128))
)
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
_HAN = re.compile("[\u3400-\u9fff]")
_ACCENT = re.compile("[\u0300-\u036f]")
_IDENTIFIER_BOUNDARY = re.compile(
    r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z](?!s\b)[a-z])|(?<=\d)(?=\D)|(?<=\D)(?=\d)"
)
_MAX_CACHED_WORD_LENGTH = 100

# Only words with no topical meaning, so not "not", "down" or "out".
_STOP_WORD_TEXT = """
    a about also am an and any are as at be been but by can could did do does for from had has have he her his
    how i if in into is it its m me my of on or our please s she should so some t than that the their them
    then there these they this those to us was we were what when where which who why will with would you your
"""
_STOP_WORDS = frozenset(_STOP_WORD_TEXT.split())


def extract_terms(text: str) -> list[str]:
    if text.isascii():  # Equivalent, and several times faster.
        words = text.translate(_ASCII_SEPARATOR_TABLE).split()
    else:
        words = _WORD.findall(unicodedata.normalize("NFKC", text))
    terms: list[str] = []
    for word in words:
        terms += _stem_word_cached(word) if len(word) <= _MAX_CACHED_WORD_LENGTH else _stem_word(word)
    return terms


def split_identifier(identifier: str) -> str:
    """Convert `getOrder_status` to "get Order status"."""
    return " ".join(part for word in _WORD.findall(identifier) for part in _IDENTIFIER_BOUNDARY.split(word))


def _stem_word(word: str) -> tuple[str, ...]:
    if _UNSPACED_CHARACTER.match(word):
        bigrams = [word[start : start + 2] for start in range(len(word) - 1)]
        return (*bigrams, *_HAN.findall(word)) if bigrams else (word,)

    from Stemmer import Stemmer  # type: ignore[import-not-found]

    word = _ACCENT.sub("", unicodedata.normalize("NFD", word))
    parts = _IDENTIFIER_BOUNDARY.split(word)
    if len(parts) > 1:
        parts.append(word)  # So that "github" finds GitHub, and an exact identifier comes first.
    significant_parts = [part for part in map(str.casefold, parts) if part not in _STOP_WORDS]
    # A stemmer is not thread-safe, and one without a cache is cheap to create.
    return tuple(Stemmer("english", 0).stemWords(significant_parts))


_stem_word_cached = lru_cache(maxsize=50_000)(_stem_word)
