"""Formatting for messages that agents and people read."""

from collections.abc import Iterable
from datetime import UTC, datetime


def format_timestamp(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def find_similar(name: str, candidates: Iterable[str], *, limit: int = 1) -> list[str]:
    """Return up to `limit` candidates that `name` may be a misspelling of, best first, ignoring case."""
    from difflib import get_close_matches

    by_lower_case = {candidate.lower(): candidate for candidate in sorted(candidates)}
    return [by_lower_case[match] for match in get_close_matches(name.lower(), by_lower_case, limit)]


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" to append to an error message, or "" if no candidate is similar."""
    similar = find_similar(name, candidates)
    return f" Did you mean {similar[0]!r}?" if similar else ""


def replace_surrogates(text: str) -> str:
    """Return `text` with "?" for each unpaired UTF-16 surrogate, which UTF-8 cannot encode."""
    return text if text.isascii() else text.encode(errors="replace").decode()
