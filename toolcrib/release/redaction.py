"""Detects credentials in a server's responses, and keeps them out of check results."""

import base64
import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from toolcrib.screening import redact, redact_data

MARKER = "(REDACTED:plan-credential)"
MAX_LISTED_ITEMS = 10
_MIN_SUBSTRING_LENGTH = 8
# Characters that XML cannot represent, or that a terminal or a browser would interpret.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class CredentialMasker:
    """Masks the keys and tokens that this process sends, also in URL-encoded and Base64 form."""

    def __init__(self, credentials: Iterable[str] = ()) -> None:
        encodings = set()
        for credential in credentials:
            as_base64 = base64.b64encode(credential.encode()).decode()
            encodings |= {credential, quote(credential, safe=""), as_base64}
        patterns = []
        for encoded in sorted(encodings, key=len, reverse=True):
            pattern = re.escape(encoded)
            if len(encoded) < _MIN_SUBSTRING_LENGTH:  # A short key also occurs inside ordinary words.
                pattern = rf"(?<![\w-]){pattern}(?![\w-])"
            patterns.append(pattern)
        self._pattern = re.compile("|".join(patterns)) if patterns else None

    def mask_credentials(self, value: Any) -> Any:
        """Return JSON data with `MARKER` in place of each known credential."""
        if self._pattern is None:
            return value
        if isinstance(value, dict):
            return {self.mask_credentials(name): self.mask_credentials(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.mask_credentials(item) for item in value]
        if isinstance(value, str):
            return self._pattern.sub(MARKER, value)
        return value

    def contains_secret(self, value: Any) -> bool:
        """Return whether JSON data contains a known credential, or matches a secret pattern."""
        return bool(redact_data(self.mask_credentials(value)) != value)

    def sanitize_text(self, text: str) -> str:
        """Return `text` with all secrets redacted and unprintable characters escaped."""
        redacted = redact(self.mask_credentials(text))
        return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", redacted)


def format_excerpt(text: str, max_length: int = 300) -> str:
    """Return the start of `text` on one line. It is redacted first: a truncated secret matches no pattern."""
    text = " ".join(redact(text).split())
    return text if len(text) <= max_length else f"{text[:max_length]}..."


def format_json_excerpt(value: Any) -> str:
    """As `format_excerpt`, for JSON data."""
    return format_excerpt(json.dumps(redact_data(value), ensure_ascii=False))


def format_truncated_list(items: list[str], separator: str = ", ") -> str:
    """Join excerpts of the first `MAX_LISTED_ITEMS` items, followed by the count of the rest."""
    parts = [format_excerpt(item) for item in items[:MAX_LISTED_ITEMS]]
    if len(items) > MAX_LISTED_ITEMS:
        parts.append(f"and {len(items) - MAX_LISTED_ITEMS} more")
    return separator.join(parts)
