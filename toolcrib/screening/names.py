"""Classifies a value as a credential by its field, variable or option name."""

import re
from functools import cache, lru_cache
from typing import NamedTuple

from toolcrib.screening.prefilter import KEY_PREFIXES, PASS_PREFIXES, TOKEN_PREFIXES

compile_pattern = cache(re.compile)


class NameRule(NamedTuple):
    """The kind of credential that a name introduces."""

    kind: str
    name_pattern: str
    """Searched for at the end of the name, in lower case."""
    value_pattern: str | None = None
    """For an ambiguous name: what the whole value must match."""


_BASE64_KEY = r"[A-Za-z0-9+/]{43,}+={1,2}"
RANDOM_VALUE = r"(?=\D*+\d)(?=[^A-Za-z]*+[A-Za-z])[\w+/=~.-]{16,}+"
OAUTH_FIELD = "(?i)expires_?in|token_?type|refresh_?token"
"""Beside one of these fields, a bare `token` is a credential."""
_NOT_NUMERIC = r"(?![\d.%]++$)\S++"
# Such as "westeurope-01" or "ACC-1001".
_IDENTIFIER = (
    r"[A-Za-z][a-z]{0,15}+\d{0,4}+(?:[-_.](?:[a-z]{1,15}+\d{0,4}+|\d{1,8}+)){1,2}|[A-Z]{1,8}+-?\d{1,12}+"
)
# Such as "db", "db-credentials", "DB_PASSWORD" or "dbPassword": the items of a list of secret names.
_RESOURCE_NAME = (
    r"(?:[a-z]{1,15}+\d{0,2}+[-_./])*+[a-z]{1,15}+(?:-?v?\d{1,4}+)?|[A-Z]{1,15}+(?:_[A-Z0-9]{1,15}+)*+"
    r"|[A-Z]?[a-z]{2,15}+(?:[A-Z][a-z]{2,15}+)*+"
)
OPAQUE_VALUE = rf"(?!(?:{_RESOURCE_NAME}|[\d.:TZ+-]++)$|\w++://|arn:|[/#])\S{{8,}}+"
_RULES = [
    NameRule("password", "passwords", _NOT_NUMERIC),
    NameRule("secret", "secrets", OPAQUE_VALUE),
    NameRule("api-key", "(?:api|access)[_-]?keys", OPAQUE_VALUE),
    NameRule("token", "(?:access|refresh|auth|api)[_-]?tokens", OPAQUE_VALUE),
    # Helm charts and operators refer to a Kubernetes Secret by its name.
    NameRule("secret", "(?:existing[a-z_-]*|tls|pull)[_-]?secret", OPAQUE_VALUE),
    NameRule("password", r"(?:password|passwd|passphrase|pwd)(?:_?\d)?"),
    NameRule("password", rf"(?:{PASS_PREFIXES})[_-]?(?:pass|pw)"),
    NameRule("storage-key", "account[_-]?key", rf"(?!(?:{_IDENTIFIER}|\d{{1,12}})$)[\s\S]++"),
    NameRule("access-key", "shared[_-]?key", OPAQUE_VALUE),
    NameRule("service-bus-key", "shared[_-]?access[_-]?key"),
    NameRule("private-key", "private[_-]?key|client-key-data"),
    NameRule("api-key", r"(?:api[ _-]?|(?:access|secret|subscription|functions|master)[_-]?)key(?:_?\d)?"),
    NameRule("api-key", rf"(?:{KEY_PREFIXES})[_-]?key(?:_?\d)?", r"\S++"),
    # A table's primary key is not a credential.
    NameRule("access-key", "primary[_-]?key", _BASE64_KEY),
    NameRule("access-key", "secondary[_-]?key|^key[12]", rf"{_BASE64_KEY}|(?=.{{32}}){RANDOM_VALUE}"),
    NameRule("secret", "secret(?:[_-]?(?:text|value|string|key[_-]?base))?|identity[_-]header"),
    NameRule("token", rf"(?:{TOKEN_PREFIXES}|(?<![a-z])id)[_-]?token"),
    NameRule("connection-string", "connection[_-]?string"),
]
_NOT_IDENTIFIER = rf"(?!(?!.*(?i:secret|key|pass))(?:{_IDENTIFIER})$)"
_SERVICE_WORDS = (
    "azure|aws|gcp|google|openai|anthropic|gemini|mistral|cohere|bing|stripe|twilio|mailgun|datadog|algolia"
    "|cosmos|cosmosdb|supabase|maps|speech|translator|api|auth|secret|license|app|client|service|webhook"
)
# In JSON, most names that end in "key" or "token" are identifiers. In an environment variable they are not.
_VARIABLE_RULES = [
    NameRule("token", "(?:^|_)token|_pat", _NOT_NUMERIC),
    NameRule("password", "_(?:pass|pw)", _NOT_NUMERIC),
    NameRule("api-key", rf"(?:^|_)(?:{_SERVICE_WORDS})_(?:\w+_)?key(?:_?\d)?", r"(?!\d{1,12}$)\S++"),
    # Without a service's name it can be a column, such as STORE_KEY, so the value decides.
    NameRule(
        "api-key", r"_key(?:_?\d)?", _NOT_IDENTIFIER + r"(?=\D*+\d|.{20})(?=[^A-Za-z]*+[A-Za-z])\S{8,}+"
    ),
]
_IDENTIFIER_VARIABLE = (
    "(?:^|_)(?:partition|row|sort|range|hash|hub|primary|foreign|surrogate|business|lookup|cache|object|blob"
    "|s3|file|routing|idempotency|dedup|public|publishable|site|host|project|issue|customer|order|product"
    "|item|date|boarding|season|day|first|second|test|render|eos|bos|pad)_[a-z]+$"
)
_METADATA_PREFIX = r"(?:has|is|use|needs?|requires?|reset|change|forgot)(?:_|-|[A-Z])"
_TOPIC_PREFIX = r"(?i)(?:forgot|forgotten|lost|reset|change|expired|wrong) "
_CREDENTIAL_OWNERS = r"(?i)(?:client|app|application|api|shared|webhook|signing|jwt|consumer|oauth) secret$"
_CURSOR_NAME = (
    "(?:^|_)(?:cursor|next|prev|previous|after|before|page|paging|pagination|marker|bookmark|continuation"
    "|continue|offset|skip|sync|delta|resume|scroll)(?:_?(?:page|token|cursor|marker|link|url|uri|id|key))*$"
    "|cursors?$|(?:last_?evaluated|exclusive_?start)_?key$"
)

_PLACEHOLDER = r"""(?x)
    <[^<>]*> | \$?\{+\ ?[A-Za-z_.\ -]*\}+ | \$\{\w+\} | \$[A-Z_]+ | \$\(.* | %s | \? | \$\{\{.*
  | %(?:[A-Z0-9_]+|[A-Za-z_]+)%
  | (?:os\.environ|os\.getenv|process\.env)\b.*
  | \$[a-z_]{0,30}(?:password|pwd|secret|key|token)
  | [*.…•_-]* | [xX]{3,} | \(REDACTED:.* | @Microsoft\.KeyVault\(.*
  | (?i: \[?redacted\]? | your[a-z_\ -]* | null | none | true | false | yes | no | string | required
       | password | token | secret )
"""
_MONETARY_AMOUNT = r"-?\d[\d.,]*+ (?:[A-Z]{3}|[$€£¥%])|(?:[A-Z]{3} |[€£¥] ?)-?\d[\d.,]*+"
# Only a message's usual subject can precede the phrase: a passphrase can contain "is not" too.
_VALIDATION_MESSAGE = r"""(?ix)
    (?: (?: the|this|that|your|an?|it|new|old|current|given|provided|two|field|value|input|string|length
          | \w*pass(?:word|phrase)s?|confirmation|client|access|api|\w*(?:key|secret|token)
          | ensure|please|use|enter|is|are|was|has|needs|requires ) ["':]*+\ ["']? )*
    (?: too\ (?:short|long|weak|common|similar) | (?:must|should|may|cannot|can't)\ (?:not\ )?
          (?:be|have|contain|include|match) | at\ (?:least|most)\ \d | (?:does|do|did)(?:\ not|n't)\ match
      | (?:is|are|was|has|field)\ (?:required|invalid|incorrect|missing|expired|wrong
          | not\ (?:a\ )?(?:valid|set|allowed|correct|strong|long|secure|provided|found|configured|been) ) )
  | (?:invalid|incorrect|missing|wrong|enter\ your)\ (?:password|token|secret|key|api|value)
"""


def classify_value(name: str, value: str) -> str | None:
    """Return the kind of credential that `value` is because of `name`, or None."""
    rule = find_rule(name)
    if rule is None or is_placeholder(value):
        return None
    if rule.value_pattern and not compile_pattern(rule.value_pattern).fullmatch(value):
        return None
    if name.lower() in ("pwd", "oldpwd") and compile_pattern(r"/|~|[A-Z]:\\").match(value):
        return None  # The working directory.
    if compile_pattern(_MONETARY_AMOUNT).fullmatch(value):
        return None
    is_sentence = " " in value and len(value) <= 300
    if is_sentence and compile_pattern(_VALIDATION_MESSAGE).match(value) and not has_random_word(value):
        return None
    if is_sentence and compile_pattern(_TOPIC_PREFIX).match(name):
        return None
    return rule.kind


def find_rule(name: str) -> NameRule | None:
    """Return the rule for a name that can introduce a credential. Only its suffix is matched."""
    return _find_rule(name[-64:])


@lru_cache(maxsize=2048)
def _find_rule(name: str) -> NameRule | None:
    if compile_pattern(_METADATA_PREFIX).match(name):
        return None
    lower_name = name.lower()
    rules = _RULES
    is_variable = compile_pattern("[A-Z0-9_]+").fullmatch(name)
    if is_variable and not (compile_pattern(_IDENTIFIER_VARIABLE).search(lower_name) or is_cursor_name(name)):
        rules = _RULES + _VARIABLE_RULES
    for rule in rules:
        if compile_pattern(f"(?:{rule.name_pattern})$").search(lower_name):
            is_title = lower_name.endswith(" secret") and not compile_pattern(_CREDENTIAL_OWNERS).search(name)
            if is_title:  # "Victoria's Secret"
                return rule._replace(value_pattern=RANDOM_VALUE)
            return rule
    return None


def is_cursor_name(name: str) -> bool:
    """Whether `name` is that of a page cursor, such as `nextPageToken`."""
    words = compile_pattern(r"[^A-Za-z0-9]+|(?<=[a-z])(?=[A-Z])").sub("_", name[-40:])
    return bool(compile_pattern(_CURSOR_NAME).search(words.lower().strip("_")))


def is_random_value(value: str) -> bool:
    """Whether `value` looks generated. A hexadecimal address, as of a crypto token, does not count."""
    if value.startswith("0x") or not compile_pattern(OPAQUE_VALUE).fullmatch(value):
        return False
    return bool(compile_pattern(RANDOM_VALUE).fullmatch(value))


def has_random_word(text: str) -> bool:
    """Whether any word of `text` looks generated."""
    return any(map(is_random_value, compile_pattern(r"[\w+/=~-]{16,}+").findall(text)))


def is_placeholder(value: str) -> bool:
    """Whether `value` is a template variable, a mask or a redaction marker."""
    return bool(compile_pattern(_PLACEHOLDER).fullmatch(value))
