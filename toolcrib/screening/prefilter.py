"""A single-pass test that lets nearly every text skip the full scan for credentials."""

from collections.abc import Callable
from functools import cache

from toolcrib.schema.patterns import compile_matcher
from toolcrib.screening.known_secrets import KNOWN_SECRETS

# Prefixes that turn an ambiguous "pass", "key" or "token" into the name of a credential. See names.py.
PASS_PREFIXES = "db|database|sql|pg|postgres|mongo|redis|smtp|mail|ftp|ssh|ldap|proxy|admin|root|user|store"
KEY_PREFIXES = "encryption|signing|hmac|jwt|admin|function|openai|anthropic|stripe|sendgrid|toolcrib"
TOKEN_PREFIXES = (
    "access|refresh|auth|session|api|sas|bearer|security|private|personal|admin|deploy|bot"
    "|github|gitlab|slack|jira|vault|npm|pypi"
)

# Every credential that a pattern can find contains a match of this, also when encoded as a JSON string.
_INDICATOR_PATTERN = (
    r"(?i-u:passw|passphrase|pwd|secret|bearer|authorization|cookie|sig=|sig%3d|connection[_-]?string"
    rf"|(?:account|access|api|private|subscription|functions|master|primary|secondary|shared)[ _-]?key"
    rf"|(?:{KEY_PREFIXES})[_-]?key|(?:id|{TOKEN_PREFIXES})[_-]?token|(?:{PASS_PREFIXES})[_-]?p(?:ass|w)"
    r"|identified(?:\s|\\[nrt])+(?:by|with)|securestring|auths"
    r"|(?:\b|\\[nrt])token(?:[\\\"']* ?[:=]|[\\\"']+,)"
    r"|[\"']key[\\\"']+: ?[\\\"']+[a-z0-9]{20}"
    r"|identity[_-]header|key(?:[12]|_?name|-data)|systemkeys|\.vault\.|[?&]code=|--token|--pass|\"pass\")"
    r"|_(?:KEY|PASS|PW|PAT)|TOKEN"
    r"|curl|mysql|mariadb|redis-cli|sqlcmd|mongo|Opaque"
    r"|(?:docker|podman|az|oc|registry)(?:[\s\"',-]|\\[nrt]?)+login"
    r"|://[^/ ]*@|://[^/ ]*:[^ \"]*@"
    r"|\.eyJ|\+AS[tb]|\+AEh|AzFu|JQQJ9|Q~|gh[pousr]_|github_pat_|xox[abp]-|xapp-|k_live_|k_test_|whsec_"
    r"|sk-[A-Za-z0-9_-]{20}|gl(?:pat|dt|rt)-|AIza|ya29\.|npm_|pypi-Ag|hf_|hvs\.|SG\.|hooks\.slack"
    r"|\\u00[2-7]|\\/"
)


def may_contain_secret(text: str) -> bool:
    """Return False only if neither `text` nor, when it is JSON, its decoded data has anything to redact."""
    # The engine takes UTF-8, and would report a text with a lone surrogate as having no match.
    if _compile_indicator_matcher()(text if text.isascii() else text.encode(errors="replace")):
        return True
    return any(map(text.__contains__, KNOWN_SECRETS.kinds_by_form))


@cache
def _compile_indicator_matcher() -> Callable[[str | bytes], bool]:
    return compile_matcher(_INDICATOR_PATTERN)
