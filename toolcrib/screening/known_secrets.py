"""Exact values to redact wherever they appear, whether or not a pattern recognises them."""

import json
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from urllib.parse import quote, unquote

MIN_SECRET_LENGTH = 8
"""A shorter value would match inside ordinary words and numbers."""
MAX_SECRETS = 4096
"""The limit for secrets from settings, and again for secrets that calls register."""

# Settings are scanned at every start-up, so this avoids the large patterns of names.py and credentials.py.
_KINDS_BY_SUFFIX = {
    "password": ("password", "passwd", "passphrase", "_pwd", "_pass", "_pw"),
    "secret": ("secret", "identity_header", "secret_key_base"),
    "token": ("token", "_pat"),
    "api-key": ("key", "keys"),
}
_IDENTIFIER_WORDS = frozenset(
    ("partition", "row", "sort", "foreign", "cache", "object", "routing", "idempotency", "project", "public")
)
# Development defaults, which are also ordinary words in results.
_COMMON_VALUES = frozenset(
    ("password", "postgres", "changeme", "rabbitmq", "required", "disabled", "optional")
)
_REFERENCE_PREFIXES = ("@Microsoft.", "http://", "https://", "./", "~/", "<", "${")
_EMBEDDED_SECRET = (
    r"(?i)(?:(?:account|access|api|instrumentation)-?key|password|pwd|secret)=([^;,&]+)"
    r"|[?&;=](?:sig|code)=([^;&]+)|://[^/:@]*+:([^/@]++)@|bearer(?: |%20)([^;, ]+)"
)


class KnownSecrets:
    """A bounded, thread-safe set of secrets. Past `max_count`, the least recently added one is evicted.

    Secrets from settings are counted separately, so that values that vary by call cannot evict them.

    Attributes:
        kinds_by_form: The kind of each secret, by its plain, URL-encoded and JSON-escaped forms. It is
            replaced and never mutated, so readers need no lock.
    """

    def __init__(self, max_count: int = MAX_SECRETS) -> None:
        self.kinds_by_form: Mapping[str, str] = {}
        self._max_count = max_count
        # Each maps a secret to its forms, oldest first. cachetools would add to every app's start-up.
        self._setting_secrets: dict[str, dict[str, str]] = {}
        self._call_secrets: dict[str, dict[str, str]] = {}
        self._lock = threading.Lock()

    def add_secrets(self, values_and_kinds: Iterable[tuple[str, str]], *, is_setting: bool) -> None:
        """Add secrets. A value that is already known keeps its kind and becomes the most recent."""
        secrets = self._setting_secrets if is_setting else self._call_secrets
        with self._lock:
            has_new_secret = False
            for value, kind in values_and_kinds:
                if value in secrets:
                    secrets[value] = secrets.pop(value)
                elif len(value) >= MIN_SECRET_LENGTH:
                    secrets[value] = dict.fromkeys(_list_forms(value), kind)
                    has_new_secret = True
                if len(secrets) > self._max_count:
                    del secrets[next(iter(secrets))]
            if has_new_secret:
                all_forms = (self._call_secrets | self._setting_secrets).values()
                self.kinds_by_form = {form: kind for forms in all_forms for form, kind in forms.items()}


KNOWN_SECRETS = KnownSecrets()
"""Process-wide, because a log record belongs to no server."""


def register_secret(value: str, kind: str = "api-key", *, is_setting: bool = False) -> None:
    """Redact `value` from now on, unless it is shorter than `MIN_SECRET_LENGTH`.

    `is_setting` is for a value that is registered once, and not again by each call that uses it.
    """
    KNOWN_SECRETS.add_secrets([(value, kind)], is_setting=is_setting)


def register_secret_settings(environment: Mapping[str, str]) -> None:
    """Redact the secrets among the variables in `environment` from now on."""
    secrets = [secret for name, value in environment.items() for secret in _list_secrets(name, value)]
    KNOWN_SECRETS.add_secrets(secrets, is_setting=True)


def _list_forms(value: str) -> list[str]:
    return [
        value,
        quote(value, safe="", errors="replace"),
        json.dumps(value)[1:-1],
        json.dumps(value, ensure_ascii=False)[1:-1],
    ]


@lru_cache(maxsize=1024)
def _list_secrets(name: str, value: str) -> list[tuple[str, str]]:
    secrets = _iter_secrets(name.lower().replace("-", "_"), value.strip())
    return [(secret, kind) for secret, kind in secrets if secret.lower() not in _COMMON_VALUES]


def _iter_secrets(name: str, value: str) -> Iterator[tuple[str, str]]:
    # A connection string, a URL or a list of headers, under any name.
    if ("=" in value or "@" in value) and re.match(r"[\w .+-]++(?:=|(?::\w++)?://)", value):
        for match in re.finditer(_EMBEDDED_SECRET, value):
            secret = match[match.lastindex or 0].strip("'\"{} ")
            yield secret, "secret"
            yield unquote(secret), "secret"
    kind = _classify_variable(name)
    if kind is None or value.startswith(_REFERENCE_PREFIXES) or _is_file_path(value):
        return
    yield value, kind
    if kind == "api-key" and "\n" not in value:  # During a rotation, a setting holds several keys.
        for key in value.split(","):
            yield key.strip(), kind


def _classify_variable(name: str) -> str | None:
    name = name.rstrip("0123456789_")
    for kind, suffixes in _KINDS_BY_SUFFIX.items():
        if name.endswith(suffixes):
            qualifier = name.removesuffix("s").removesuffix("key").rstrip("_").rpartition("_")[2]
            return None if qualifier in _IDENTIFIER_WORDS else kind
    return None


def _is_file_path(value: str) -> bool:
    """A Base64 key can start with a slash too, but it has upper-case letters."""
    return value.startswith("/") and value.islower()
