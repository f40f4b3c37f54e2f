"""Patterns for credentials in text. This module is imported when a text first passes prefilter.py.

To keep the search linear, a repetition is bounded, or stops where the next match could start.
"""

import re
from base64 import urlsafe_b64decode
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from toolcrib.screening import names
from toolcrib.screening.names import compile_pattern


class Span(NamedTuple):
    """The offsets and the kind of one credential in a text."""

    start: int
    end: int
    kind: str


_B64 = "[A-Za-z0-9+/]"
_JWT = r"eyJ[\w-]{8,}+\.eyJ[\w-]{2,}+\.[\w-]*+"
_COOKIE_HEADER = r"""cookie["']?[ \t]?[:=][ \t]?(?:\[\s{0,40}+)?["']?[\w.-]{1,100}+="""
# The words between a program's name and one of its options. They stop where another command starts.
_WORD_SEPARATOR = r"(?:[ \t]|\\\r?\n)++"
_WORD = r"(?![|&]|curl |mysql -|sqlcmd )[^\s\\]\S*+(?<!;)"
_OPTIONS = rf"(?:\.exe)?(?:{_WORD_SEPARATOR}{_WORD}){{0,40}}?{_WORD_SEPARATOR}"
_LOGIN_COMMAND = "(?:docker|podman|az|oc|registry) login|mongo(?:sh|dump|restore)"
_CURL_USER = rf"\bcurl{_OPTIONS}(?:-[a-zA-Z]{{0,4}}[uU] ?|--(?:proxy-)?user[ =])"
_ARGUMENT = r"""("[^"\n]++"|'[^'\n]++'|(?!-)(?:[^\s"'`;|\\]|\\++(?![nrt"'\n]))++)"""
# Not a product code such as SALE-2027, or an error code such as not-found.
_CODE_PARAMETER = (
    r"/[^\s\"'?]{0,200}+\?(?:[^\s\"'&]{1,200}+&){0,20}?code="
    r"(?!(?:[A-Z0-9_-]{1,24}+|[a-z]{1,15}+(?:[_-][a-z]{1,15}+){1,5}+)(?![\w%+/=-]))"
)
KEY_VAULT_SECRET_ID = r"https://[\w-]{1,64}\.vault\.[a-z.]{1,30}(?::443)?/(?:deleted)?secrets/"
_STRING_LITERAL = r"""N?('(?:[^'\n]|''){1,200}+'|"[^"\n]{1,200}+")"""
_SQL_ACCOUNT = r"(?i:\b(?:(?:create|alter)\s++(?:user|role|login)|grant)\s[^;]{1,200}?)"
_IDENTIFIED_BY = r"IDENTIFIED\s++(?:WITH\s++\w++\s++)?BY\s++(?:PASSWORD\s++)?"
_PEM_LABEL = "[A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"

# Credentials with a recognisable format: the kind, lower-case substrings of which one must occur, and
# a pattern whose first group is the secret.
_FORMATS = [
    (
        "private-key",
        ["private key"],
        rf"(-----BEGIN {_PEM_LABEL}(?=[\s\S]{{0,200}}?{_B64}{{20}})"
        rf"(?:(?:[^\"-]|-(?!----))*+-----END {_PEM_LABEL}|(?:(?:\s|\\[nr])*+{_B64}{{16,}}+=*+)++))",
    ),
    ("sas-signature", ["sig="], r"(?i)(?<![a-z0-9_])sig=([a-z0-9%+/=_-]{20,}+)"),
    ("sas-signature", ["sig%3d"], r"(?i)%(?:26|3f)sig%3d((?:[a-z0-9_-]|%(?!26)){20,}+)"),
    ("password", ["://"], r"://[^\s/:,;\"<>]*+:(?!\d++[?#])([^\s/\"<>]+)@(?=[\w\[])"),
    # A Base64 key without URL encoding. What follows a host's colon is a port, so this is not a path.
    ("password", ["://"], rf"://[\w.%-]*+:(?!\d*+/)({_B64}{{8,200}}+=*+)@(?=[\w\[])"),
    # In a connection string it extends to the semicolon, including spaces and apostrophes.
    (
        "password",
        [";password=", ";pwd="],
        r"(?i)\w;(?:password|pwd)=(?![\"'{<\s/~])([^;\"\\\r\n]{1,128}+)(?=;)",
    ),
    ("password", ["password>"], r"(?i)<(?:\w{1,20}:)?password(?: [^<>]{0,200})?>([^<>\s]{1,200}+)</"),
    ("bearer-token", ["bearer"], r"(?i)\bbearer[ \t]++((?=[a-z._~+/-]{0,200}\d)[\w.~+/-]{16,}+=*+)"),
    ("bearer-token", ["bearer"], r"\b(?i:bearer)[ \t]++((?=(?:[a-z]{0,9}[A-Z]){8})[\w.~+/-]{20,}+=*+)"),
    (
        "authorization",
        ["authorization"],
        r"(?i)authorization[\"']?\s{0,3}[:=,]\s{0,3}[\"']?"
        r"(?:bearer|(?:basic|token)(?! ++(?-i:[A-Z]?[a-z]{1,15})(?![\w+/=-]))) ++([\w.~+/-]{8,}+=*+)",
    ),
    ("storage-key", ["+ast"], rf"(?<![A-Za-z0-9+/])({_B64}{{76}}\+ASt{_B64}{{5}}[AQgw]==)"),
    ("service-bus-key", ["+asb", "+aeh"], rf"(?<![A-Za-z0-9+/])({_B64}{{33}}\+A(?:Sb|Eh)[A-P]{_B64}{{5}}=)"),
    ("api-key", ["azfu"], r"(?<![\w-])([\w-]{44}AzFu[\w-]{5}[AQgw]==)"),
    ("api-key", ["jqqj9"], r"(?<![A-Za-z0-9])([A-Za-z0-9]{52}JQQJ9[A-Za-z0-9]{27,31}+=*+)"),
    ("secret", ["q~"], r"(?<![\w~.-])([\w~.-]{3}[78]Q~[\w~.-]{31,34}+)(?![\w~-])"),
    (
        "token",
        ["gh", "github_pat_", "xox", "k_live_"],
        r"\b(gh[pousr]_[A-Za-z0-9]{36,}+|github_pat_\w{50,}+|xox[abp]-\d[\w-]{20,}+|[sr]k_live_\w{20,}+)",
    ),
    (
        "api-key",
        ["sk-", "aiza", "sg.", "k_test_"],
        r"(?<![\w-])(sk-(?:(?:proj|svcacct|admin|ant|or)-[\w-]{20,}+|[A-Za-z0-9]{32,}+)|AIza[\w-]{35}"
        r"|SG\.[\w-]{22}\.[\w-]{43}|[sr]k_test_\w{20,}+)",
    ),
    (
        "token",
        ["glpat-", "gldt-", "glrt-", "xapp-", "whsec_", "ya29.", "npm_", "pypi-ag", "hf_", "hvs."],
        r"(?<![\w-])((?:gl(?:pat|dt|rt)-|xapp-\d|whsec_|ya29\.|pypi-Ag|hvs\.)[\w+/-]{20,}+(?:\.[\w-]++)*+=*+"
        r"|(?:npm|hf)_[A-Za-z0-9]{34,}+)",
    ),
    ("token", ["hooks.slack"], r"hooks\.slack\.com/services/T\w{1,20}/B\w{1,20}/(\w{20,}+)"),
    # A function key. The less the URL looks like a function's, the longer the value must be.
    ("api-key", ["code="], rf"(?:\.azurewebsites\.net|/runtime/webhooks){_CODE_PARAMETER}([\w%+/=-]++)"),
    ("api-key", ["code="], rf"/(?:api|admin){_CODE_PARAMETER}([\w%+/=-]{{12,}}+)"),
    ("api-key", ["code="], r"[?&]code=([\w%+/=.-]{40,}+)"),
    ("cookie", ["set-cookie"], rf"(?i)\bset-{_COOKIE_HEADER}(\"[^\s\";]++\"|[^\s;\"'\\]++)"),
    (
        "cookie",
        ["cookie"],
        rf"(?i)(?<!set-)\b{_COOKIE_HEADER}([^\s;\"'\\]++(?:; ?[\w.-]{{1,100}}+=[^\s;\"'\\]*+)*+)",
    ),
    # In lower case these are also English, so the start of the statement is required.
    ("password", ["identified"], rf"\b{_IDENTIFIED_BY}{_STRING_LITERAL}"),
    ("password", ["identified"], rf"(?i){_SQL_ACCOUNT}\b{_IDENTIFIED_BY}{_STRING_LITERAL}"),
    ("password", ["identified"], rf"{_SQL_ACCOUNT}\b{_IDENTIFIED_BY}(?!RANDOM)(\w[\w#$]*+)"),
    ("password", ["password"], rf"\b(?:WITH|ENCRYPTED|LOGIN)\s++PASSWORD\s++{_STRING_LITERAL}"),
    ("password", ["password"], rf"(?i){_SQL_ACCOUNT}\bpassword\s++{_STRING_LITERAL}"),
    (
        "password",
        ["securestring"],
        rf"(?i)\bConvertTo-SecureString(?: ++-(?:AsPlainText|Force|String))*+ ++{_STRING_LITERAL}",
    ),
    ("password", ["securestring"], r"""(?i)["']([^"'\n]{1,200}+)["'] ?\| ?ConvertTo-SecureString"""),
    ("password", ["machine"], rf"\bmachine\s++\S++\s++login\s++\S++\s++password\s++{_ARGUMENT}"),
]
# Short options mean a password only to these programs.
_COMMAND_FORMATS = [
    ("password", ["curl"], rf"{_CURL_USER}[^\s:\"']{{0,100}}+:{_ARGUMENT}"),
    ("password", ["curl"], rf"{_CURL_USER}[\"'][^\s:\"']{{0,100}}+:([^\"'\n]{{1,200}}+)"),
    (
        "password",
        ["mysql", "mariadb"],
        rf"\b(?:mysql|mariadb)(?:dump|admin)?(?= -| \w++ -){_OPTIONS}-p(?!assword){_ARGUMENT}",
    ),
    ("password", ["sshpass"], rf"\bsshpass -p ?{_ARGUMENT}"),
    ("password", [" login", "mongo"], rf"\b(?:{_LOGIN_COMMAND}){_OPTIONS}-p {_ARGUMENT}"),
    ("password", ["redis-cli"], rf"\bredis-cli{_OPTIONS}(?:-a|--pass) {_ARGUMENT}"),
    ("password", ["sqlcmd"], rf"\bsqlcmd{_OPTIONS}-P ?{_ARGUMENT}"),
]

# Credentials that only their name identifies. These are the suffixes of all the names in names.py.
_NAME_SUFFIX = (
    r"(?:pass(?:word|wd|phrase)?|pwd?|(?:api\ )?key(?:-data|[_-]?base)?|secret(?:[_-]?(?:text|value|string))?"
    r"|token|_pat|identity[_-]header|connection[_-]?string)(?:_?\d)?"
)
_ASSIGNMENT = rf"""(?ix)
    {_NAME_SUFFIX} (?P<sign> ["']? [ \t]{{0,40}}+ (?:=>(?=\ ?["'])|[:=]) (?!=) [ \t]{{0,40}} )
"""
_QUOTED_VALUE = r"""
    "(?P<double> (?:[^"\\\n]|\\.)*+ )" | '(?P<single> (?:[^'\\\n]|\\.|'')*+ )'
"""
_VALUE = rf"""(?x)
    {_QUOTED_VALUE}
  | (?P<enclosed> <[^<>\n]{{0,80}}+> | \$?\{{\{{?[^{{}}\n"]{{0,200}}+\}}\}}? )
  | (?P<spaced> (?<==) [^\s;"'=]{{1,64}}+ (?:\ [^\s;"'=,]{{1,64}}+){{1,5}}+ (?=;\w) )
  | (?P<bare> (?:[^\s;"'`&\\] | &(?![\w-]{{1,40}}=) | \\++(?![nrt"']|u002[267]))++ )
"""
_LONG_OPTION = r"(?<![\w-])(--[a-z][a-z-]{1,40}+|-[A-Z][A-Za-z]{1,40}+)(?:[ \t]++|=|[\"'],\s{0,40}+(?=[\"']))"
# What follows an option's name in a sentence or in a usage message.
_OPTION_PROSE = (
    r"(?:flag|option|argument|parameter|switch|value|is|was|to|and|or|if|in|on|for|with|when|the|a|as|instead"
    r"|can|must|will|should|requires|takes)[,.:)]?"
    r"|[A-Z_]{0,30}(?:PASS|PASSWORD|KEY|TOKEN|SECRET|TEXT|STRING|VALUE)\]?|\[.*"
)
# A setting as a pair of fields, in JSON or YAML, with at most one other field between them.
_LABELLED_VALUE = rf"""(?ix)
    \b(?P<field> key_?name|name|key) ["']?:\ ?["']? (?P<label> [\w.:-]{{1,100}}+ ) ["']?,?\s{{0,40}}+
    (?: ["']?(?!value)\w{{1,30}}+["']?:\ ?[^\s,{{}}]{{1,40}}+,?\s{{0,40}}+ )?
    ["']?value["']?:\ ?+ (?: {_QUOTED_VALUE} | (?P<bare> [^\s,"'{{}}\[]++ ) )
"""
_VALUE_FIELD = rf"""(?ix) ["']value["']:\ ?+ (?: {_QUOTED_VALUE} )"""
_XML_LABEL = r"""\b(?:key|name)=["'](?P<label>[^"'<>]{1,100}+)["']"""
_XML_VALUE = rf"\bvalue=(?:{_QUOTED_VALUE})"
# A setting as two XML attributes, in either order, or as a Dockerfile instruction.
_SETTING_PATTERNS = (
    rf"(?ix){_XML_LABEL}[^<>]{{1,200}}?{_XML_VALUE}",
    rf"(?ix){_XML_VALUE}(?=[^<>]{{1,200}}?{_XML_LABEL})",
    rf"""(?x)\b(?:ENV|setenv|setx)[ \t]++(?P<label>\w{{1,100}}+)[ \t]++
        (?:{_QUOTED_VALUE}|(?P<bare>[^\s"'\\]++))""",
)
_BARE_TOKEN = r"""(?i)(?<![\w-])token["']?\ ?[:=]\ ?["']?([\w%+/=~.-]{8,}+)"""
_TOKEN_CONTEXT_DISTANCE = 200
"""The most characters between a bare `token` and the text that shows whether it is a credential."""
AUTH_PATH = (
    r"(?i)/(?:log-?in|sign-?in|o?auth2?|authenticate|authorize|sso|(?:password-)?reset(?:-password)?)"
    r"(?![\w-])"
)
# Unquoted only: in JSON, records.py reads the sibling fields.
_LOGIN_CONTEXT = (
    r"(?i)\b(?:auth|login|credentials?|user(?:name)?|expires(?:_?(?:at|on))?)[:=]|\b(?:logged|signed) in\b"
)
_PAGING_CONTEXT = r"(?i)next|cursor|pag(?:e|ing|ination)|limit|has_?more|continuation|items|results"
_KEY_VAULT_DISTANCE = 1000
"""The most characters between the `id` and the `value` of one Key Vault secret."""
_CODE_EXPRESSION = r"""(?x)
    [a-z_][A-Za-z_.]{0,80}+ (?: \([A-Za-z_.]{0,80}+\) | \[[A-Za-z_.]{1,80}+\] ) (?![^\s,;).])
  | [a-z_][A-Za-z_.]{0,80}+ [(\[] ["'][\w./ -]{1,80}+["'] [,)\]]
  | (?:None|null|nil|True|False) \)
  | (?:self|this|settings|config|cfg|conf|args|options|env|creds|credentials|secrets|request|var)
    \.[A-Za-z_.]{1,80}+ (?![^\s,;)])
"""
_ACCESS_TOKEN_CLAIM = rb'"(?:scp|scope|roles|appid|azp|oid|upn|client_id)"'


def find_spans(text: str, *, is_cursor: bool = False) -> Iterator[Span]:
    """Yield each credential's span; they may overlap. With `is_cursor`, `text` may have its own signature."""
    lower_text = text.lower()
    for kind, substrings, pattern in _FORMATS + _COMMAND_FORMATS:
        if kind == "sas-signature" and is_cursor and "sv=" not in lower_text and "sv%3d" not in lower_text:
            continue  # Every shared access signature has a version. This one only signs the cursor.
        if any(substring in lower_text for substring in substrings):
            for match in compile_pattern(pattern, re.ASCII).finditer(text):
                span = _strip_quotes(text, Span(*match.span(1), kind))
                if not names.is_placeholder(text[span.start : span.end]):
                    yield span
    if ".eyJ" in text:
        yield from _find_jwts(text, is_cursor)
    yield from _find_assignments(text)
    yield from _find_option_values(text)
    if "token" in lower_text and not is_cursor:
        yield from _find_bare_tokens(text)
    if "value=" in lower_text or "env" in lower_text or "setx" in lower_text:
        yield from _find_settings(text)
    if "value" in lower_text:
        yield from _find_labelled_values(text)
        yield from _find_key_vault_values(text)


def find_argument_credentials(arguments: Sequence[str]) -> Iterator[tuple[int, int, str]]:
    """Yield the index of each argument that ends in a credential, the credential's offset, and its kind."""
    # Each argument becomes one shell word of the same length.
    words = [compile_pattern(r"[\s\"'`;|&\\]").sub("_", argument) for argument in arguments]
    command = " ".join(words)
    offsets = list(accumulate((len(word) + 1 for word in words), initial=0))
    for kind, substrings, pattern in _COMMAND_FORMATS:
        if any(substring in command for substring in substrings):
            for match in compile_pattern(pattern, re.ASCII).finditer(command):
                index = bisect_right(offsets, match.start(1)) - 1
                offset = match.start(1) - offsets[index]
                if not names.is_placeholder(arguments[index][offset:]):
                    yield index, offset, kind


def classify_option(option: str, value: str) -> str | None:
    """Return the kind of credential that `value` is as the argument of a command-line `option`, or None."""
    name = option.lstrip("-")
    if name.startswith(("no-", "ask-", "skip-", "prompt-", "show-", "with-")) or value.startswith("-"):
        return None  # A flag, which takes no argument.
    kind = names.classify_value({"token": "TOKEN", "pass": "password"}.get(name, name), value)
    if name.lower() == "secret" and not compile_pattern(names.RANDOM_VALUE).fullmatch(value):
        return None  # The name of a secret.
    return kind


def classify_key_entry(key_name: str, value: str) -> str | None:
    """Return the kind of the `value` beside a `keyName`, as Azure's listKeys operations return them."""
    if names.is_placeholder(value):
        return None
    has_standard_name = compile_pattern(r"(?i)(?:key|kerb)\d|primary|secondary").fullmatch(key_name)
    if has_standard_name or compile_pattern(r"[A-Za-z0-9+/]{20,}+=*+").fullmatch(value):
        return "access-key"
    return None


def _strip_quotes(text: str, span: Span) -> Span:
    if span.end - span.start > 2 and text[span.start] == text[span.end - 1] and text[span.start] in "\"'":
        return Span(span.start + 1, span.end - 1, span.kind)
    return span


def _find_jwts(text: str, is_cursor: bool) -> Iterator[Span]:
    """Some services sign their page cursors, which then look like access tokens."""
    for match in compile_pattern(rf"(?<![\w-]){_JWT}", re.ASCII).finditer(text):
        preceding = text[max(match.start() - 40, 0) : match.start()]
        name = preceding.rstrip("\"':= ")
        has_cursor_name = preceding[len(name) :].strip() != "" and names.is_cursor_name(name)
        if not (is_cursor or has_cursor_name) or _grants_access(match[0]):
            yield Span(*match.span(), "token")


def _grants_access(jwt: str) -> bool:
    payload = jwt.split(".")[1]
    claims = urlsafe_b64decode(payload[: len(payload) // 4 * 4])
    return bool(compile_pattern(_ACCESS_TOKEN_CLAIM).search(claims))


def _find_assignments(text: str, *, is_nested: bool = False) -> Iterator[Span]:
    position = 0
    while assignment := compile_pattern(_ASSIGNMENT, re.ASCII).search(text, position):
        position = assignment.end()
        name_start = _find_name_start(text, assignment.start())
        name = text[name_start : assignment.start("sign")]
        if names.find_rule(name) is None:
            continue
        match = compile_pattern(_VALUE, re.ASCII).match(text, position)
        if match is None:
            continue
        position, form = match.end(), match.lastgroup
        assert form is not None
        start = match.start(form)
        value = match[form]
        if form == "bare":
            value = value.rstrip(",.")
            if "(" not in value and "(" in text[max(name_start - 80, 0) : name_start]:
                value = value.removesuffix(")")  # It closes an argument list.
        kind = names.classify_value(name, value)
        if kind and form not in ("double", "single"):
            is_code = _is_code(match, name, name_start, assignment["sign"])
            is_literal = _is_literal_value(match, assignment["sign"], value, kind)
            if is_code or not (is_literal or _is_variable_line(match, name)):
                kind = None
        if kind:
            yield Span(start, start + len(value), kind)
        elif not is_nested:  # The match consumed text that may contain a real credential.
            for inner_span in _find_assignments(value, is_nested=True):
                yield Span(start + inner_span.start, start + inner_span.end, inner_span.kind)


def _find_name_start(text: str, suffix_start: int) -> int:
    reversed_prefix = compile_pattern(r"[\w-]*").match(text[max(suffix_start - 50, 0) : suffix_start][::-1])
    assert reversed_prefix is not None
    return suffix_start - reversed_prefix.end()


def _is_code(match: re.Match[str], name: str, name_start: int, sign: str) -> bool:
    """Whether an unquoted value is an expression, as in `connect(password=db_password)`."""
    text = match.string
    if compile_pattern(_CODE_EXPRESSION).match(text, match.start()):
        return True
    variable = compile_pattern(r"([A-Za-z_.]{1,80}+)([,)]|;?(?!\S))").match(text, match.start())
    if variable is None:
        return False
    preceding = text[max(name_start - 40, 0) : name_start]
    is_argument = variable[2] in (",", ")") and preceding.rstrip(" ").endswith(("(", ",", "\n"))
    if not (is_argument or sign == " = "):
        return False
    # A log line such as `Login(user=bob, password=swordfish)` has the same form, so the name must match too.
    if variable[1] in ("value", "secret", "credential", "key", "tok"):
        return True
    last_word = compile_pattern(r"[._]|(?<=[a-z])(?=[A-Z])").split(variable[1])[-1].lower()
    return last_word in ("password", "passwd", "pwd", "pw", "pass") or (
        len(last_word) > 2 and name.lower().endswith(last_word)
    )


def _is_variable_line(match: re.Match[str], name: str) -> bool:
    """Whether this is a YAML line such as `AZURE_OPENAI_KEY: swordfish`. A type annotation is not."""
    if not (name.isupper() and "_" in name):
        return False
    return bool(
        compile_pattern(r"(?m)(?!Secret|[Oo]ptional)[\w-]{6,}+\r?$").match(match.string, match.start())
    )


def _is_literal_value(match: re.Match[str], sign: str, value: str, kind: str) -> bool:
    """Unquoted, "Password: see below" is prose, and `password = read()` is code."""
    if sign == "=":
        return True
    if value.startswith(("https://", "http://")):  # "Forgot your password: https://..."
        return False
    if sign[0] in "\"'" or kind == "connection-string" or compile_pattern(r"[\w.]*[(\[{]").match(value):
        return False
    if "=" in sign and match.string.startswith(";", match.end()):
        return True
    min_length = 16 if kind == "secret" else 6  # "secret: grafana-v2" is a resource name.
    return len(value) >= min_length and bool(compile_pattern(r"[\d!@#$%^+=]").search(value))


def _find_option_values(text: str) -> Iterator[Span]:
    position = 0
    while option := compile_pattern(_LONG_OPTION, re.ASCII).search(text, position):
        position = option.end()
        if option[1] not in ("--token", "--pass") and names.find_rule(option[1].lstrip("-")) is None:
            continue
        argument = compile_pattern(_ARGUMENT).match(text, option.end())
        if argument is None:
            continue
        position = argument.end()
        if compile_pattern(_OPTION_PROSE).fullmatch(argument[0]):
            continue
        is_help_column = option[0].startswith(f"{option[1]}  ")
        is_placeholder = argument[0].startswith("<")
        if is_help_column or is_placeholder:
            continue
        start, end, _ = _strip_quotes(text, Span(*argument.span(), ""))
        if kind := classify_option(option[1], text[start:end]):
            yield Span(start, end, kind)


def _find_labelled_values(text: str) -> Iterator[Span]:
    for match in compile_pattern(_LABELLED_VALUE, re.ASCII).finditer(text):
        form = match.lastgroup
        assert form is not None
        if form == "bare" and match[form].isdigit():
            continue
        kind = names.classify_value(match["label"], match[form])
        if kind is None and match["field"].lower() in ("keyname", "key_name"):
            kind = classify_key_entry(match["label"], match[form])
        if kind:
            yield Span(*match.span(form), kind)


def _find_settings(text: str) -> Iterator[Span]:
    for pattern in _SETTING_PATTERNS:
        for match in compile_pattern(pattern, re.ASCII).finditer(text):
            form = next(form for form in ("double", "single", "bare") if match[form] is not None)
            if kind := names.classify_value(match["label"], match[form]):
                yield Span(*match.span(form), kind)


def _find_bare_tokens(text: str) -> Iterator[Span]:
    """A value named only `token` can be a page token, so the text around it decides."""
    for match in compile_pattern(_BARE_TOKEN, re.ASCII).finditer(text):
        if names.is_placeholder(match[1]) or not compile_pattern(names.OPAQUE_VALUE).fullmatch(match[1]):
            continue
        preceding = text[max(match.start() - _TOKEN_CONTEXT_DISTANCE, 0) : match.start()]
        following = text[match.end() : match.end() + _TOKEN_CONTEXT_DISTANCE]
        # Only the same JSON object is context.
        context = compile_pattern("[{}]").split(preceding)[-1] + compile_pattern("[{}]").split(following)[0]
        has_auth_path = compile_pattern(AUTH_PATH).search(preceding)
        is_login = has_auth_path or compile_pattern(_LOGIN_CONTEXT).search(context)
        is_page = compile_pattern(_PAGING_CONTEXT).search(preceding + following)
        # A quoted name is left to records.py, and a query parameter is usually a page token.
        is_unquoted = match[0][len("token")] not in "\"'"
        is_setting = is_unquoted and not preceding.endswith(("?", "&")) and names.is_random_value(match[1])
        if compile_pattern(names.OAUTH_FIELD).search(context) or ((is_login or is_setting) and not is_page):
            yield Span(*match.span(1), "token")


def _find_key_vault_values(text: str) -> Iterator[Span]:
    id_pattern = rf"""(?i)["']id["']: ?["']{KEY_VAULT_SECRET_ID}"""
    id_positions = [match.start() for match in compile_pattern(id_pattern).finditer(text)]
    if not id_positions:
        return
    for match in compile_pattern(_VALUE_FIELD).finditer(text):
        form = match.lastgroup
        assert form is not None
        index = bisect_left(id_positions, match.start() - _KEY_VAULT_DISTANCE)
        is_near_id = index < len(id_positions) and id_positions[index] <= match.end() + _KEY_VAULT_DISTANCE
        if is_near_id and match[form]:
            yield Span(*match.span(form), "secret")
