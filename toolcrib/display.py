"""Formats untrusted values for terminals and the console, so that the reader sees exactly what will run."""

import json
import re
import unicodedata
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from itertools import groupby
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from toolcrib.caller import Caller

_CALLER_TEMPLATES = {
    "key": "A holder of the shared key",
    "app": "The app {}",
    "agent": "The agent {}",
    "agent_for_user": "An agent for {}",
}
_NOT_PRINTABLE_ASCII = re.compile(r"[^ -~]")
# `str.isprintable` accepts these, but they have no glyph: fillers, joiners, variation selectors and blanks.
_BLANK_CHARACTER = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U00016fe4\U0001d159\U000e0100-\U000e01ef]"
)
_LATIN = "LATIN"
# Chinese, Japanese, Korean and the scripts of South-East Asia join Latin words without a space, and no
# letter of theirs resembles one. The other prefixes belong to letters that every script shares.
_NEUTRAL_NAME_PREFIXES = (
    *("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "BOPOMOFO", "HANGUL", "HALFWIDTH"),
    *("THAI CHARACTER", "LAO LETTER", "LAO VOWEL", "KHMER LETTER"),
    *("MODIFIER", "MICRO", "OHM", "FEMININE", "MASCULINE", "DIGIT"),
)
# Cyrillic and Greek letters with a Latin homoglyph. A word made only of these mixes no scripts by itself.
_LATIN_HOMOGLYPHS = frozenset("асԁеһіјӏорԛѕԝхуАВСЕНІЈКМОРЅТХУӀοινρυαΑΒΕΖΗΙΚΜΝΟΡΤΥΧ")  # noqa: RUF001
_IDENTIFIER_SEPARATORS = ".@-_"


def escape_invisible(
    text: str, *, allowed: str = "", escape_homoglyphs: bool = True, template: str = "{}"
) -> str:
    """Replace control and invisible characters, except those in `allowed`, with JSON escapes.

    A homoglyph is, for example, a Cyrillic letter in a Latin word. `template` formats each escape.
    """
    homoglyph_indexes = _find_homoglyphs(text) if escape_homoglyphs else set()

    def escape_match(match: re.Match[str]) -> str:
        character = match[0]
        is_visible = character.isprintable() and not _BLANK_CHARACTER.match(character)
        if character in allowed or (is_visible and match.start() not in homoglyph_indexes):
            return character
        return template.format(json.dumps(character)[1:-1])

    return _NOT_PRINTABLE_ASCII.sub(escape_match, text)


def format_literal(value: object) -> str:
    """Format `value` as JSON, to distinguish "5" from 5. The result still needs `escape_invisible`."""
    if isinstance(value, str):
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return json.dumps(value)


def format_field_name(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else format_literal(name)


def format_caller(caller: Caller) -> str:
    return _CALLER_TEMPLATES.get(caller.kind, "{}").format(caller)


def format_time(unix_time: float, now: float) -> str:
    """Format in UTC, since the reader's time zone is unknown, and also relative to `now` within one day."""
    absolute = datetime.fromtimestamp(unix_time, UTC).strftime("%Y-%m-%d %H:%M UTC")
    seconds = abs(unix_time - now)
    if seconds >= 86400:
        return absolute
    if seconds >= 7200:
        duration = f"{round(seconds / 3600)} h"
    elif seconds >= 60:
        duration = f"{round(seconds / 60)} min"
    else:
        duration = f"{round(seconds)} s"
    return f"in {duration} ({absolute})" if unix_time > now else f"{duration} ago ({absolute})"


def _find_homoglyphs(text: str) -> set[int]:
    """Return the indexes of the characters in `text` whose script differs from that of their word."""
    indexes: set[int] = set()
    if text.isascii():
        return indexes
    for words in _split_identifiers(text):
        is_latin_identifier = any(_get_script(text[index]) == _LATIN for word in words for index in word)
        for word in words:
            scripts = {index: script for index in word if (script := _get_script(text[index]))}
            if not scripts:
                continue
            imitates_latin = is_latin_identifier and all(text[i] in _LATIN_HOMOGLYPHS for i in scripts)
            if imitates_latin or _LATIN in scripts.values():
                expected_script = _LATIN
            else:
                expected_script = next(iter(scripts.values()))
            indexes.update(index for index, script in scripts.items() if script != expected_script)
    return indexes


def _split_identifiers(text: str) -> Iterator[list[list[int]]]:
    """Yield each run of words that separators join, as in a host name. A word is a list of indexes."""
    words: list[list[int]] = []
    for is_word, group in groupby(range(len(text)), key=lambda index: _is_word_character(text[index])):
        indexes = list(group)
        if is_word:
            words.append(indexes)
        elif any(text[index] not in _IDENTIFIER_SEPARATORS for index in indexes):
            yield words
            words = []
    yield words


def _is_word_character(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"


@lru_cache(maxsize=4096)
def _get_script(character: str) -> str | None:
    """Return the script of a letter or digit, or None if it may appear in any word.

    `unicodedata` has no Script property, but a character's name starts with its script. This also makes
    FULLWIDTH and MATHEMATICAL letters scripts of their own, as they should be here.
    """
    if not (character.isalpha() or character.isdecimal()):
        return None
    name = unicodedata.name(character, "UNNAMED").removeprefix("EXTENDED ")
    if name.startswith(_NEUTRAL_NAME_PREFIXES):
        return None
    return name.replace("-", " ").partition(" ")[0]
