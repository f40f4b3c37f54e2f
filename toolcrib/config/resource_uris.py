"""How the extension parses and matches resource URIs. Registration and the emulator share these rules."""

import ipaddress
import re

MAX_PARSED_LENGTH = 65_519
EXPRESSION = re.compile(r"\{([^{}]+)\}")

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):")
_AUTHORITY = re.compile(r"//([^/?#]*)")
_HOST_AND_PORT = re.compile(r"(?:[^@\\]*@)?(\[[^\]]*\]|[^:]*)(?::(.*))?", re.DOTALL)
_LABEL = re.compile(r"(?:[A-Za-z0-9_-]|[^\x00-\x9f])+")
_PORT = re.compile(r"0*([0-9]{0,5})")
_SCHEMES_WITH_HOST = {"http", "https", "ws", "wss", "ftp"}
_MAX_HOST_LENGTH = 256
_MAX_LABEL_LENGTH = 63


def validate_uri(text: str) -> None:
    """Raise ValueError, with the cause, for a URI or template that the extension rejects.

    The extension checks declared and requested URIs alike. It fills each expression with a placeholder,
    and passes the result to .NET's `System.Uri`.
    """
    _validate_expressions(text)
    uri = EXPRESSION.sub("template", text).strip(" \t\r\n")
    if "{" in uri or "}" in uri:
        raise ValueError("it has unmatched or empty braces")
    if len(uri) > MAX_PARSED_LENGTH:
        raise ValueError(f"it is longer than {MAX_PARSED_LENGTH:,} characters")
    scheme_match = _SCHEME.match(uri)
    if scheme_match is None:
        raise ValueError("it needs a scheme, as in docs://readme")
    scheme = scheme_match[1].lower()
    authority_match = _AUTHORITY.match(uri, scheme_match.end())
    if len(scheme) == 1:
        # .NET reads a one-letter scheme as a Windows drive, and the rest as a path.
        if uri[2:3] not in ("/", "\\"):
            raise ValueError("its scheme needs at least two characters")
    elif authority_match and authority_match[1]:
        _validate_authority(scheme, authority_match[1])
    elif scheme in _SCHEMES_WITH_HOST or (scheme == "file" and not authority_match):
        raise ValueError(f"the scheme {scheme} needs // and a host")


def _validate_expressions(text: str) -> None:
    names = EXPRESSION.findall(text)
    if "}{" in text:
        raise ValueError("it has two parameters side by side")
    if any(re.search(r"[/#?& ]|%7[BD]", name, re.IGNORECASE) for name in names):
        raise ValueError("a template may hold only plain parameters, as in ?q={q}")
    if len({re.sub(r"[^A-Za-z0-9_]", "_", name).lower() for name in names}) < len(names):
        raise ValueError("two of its parameters have the same name, ignoring case")


def _validate_authority(scheme: str, authority: str) -> None:
    if scheme == "file" and re.fullmatch(r"[A-Za-z][:|]", authority):
        return
    if scheme == "file" and re.search(r"@|:[0-9]*$", authority):
        raise ValueError("the scheme file allows neither a user nor a port")
    parts = _HOST_AND_PORT.fullmatch(authority)
    if parts is None or not _is_valid_host(parts[1]):
        raise ValueError(
            "its host (the part after //) may hold only letters, digits, '-', '_' and single dots, "
            f"up to {_MAX_HOST_LENGTH} characters"
        )
    port = _PORT.fullmatch(parts[2] or "")
    if port is None or int(port[1] or 0) > 65_535:
        raise ValueError("a ':' after its host starts a port, which must be a literal number up to 65535")


def _is_valid_host(host: str) -> bool:
    if host.startswith("[") and host.endswith("]"):
        try:
            ipaddress.IPv6Address(host[1:-1])
        except ValueError:
            return False
        return True
    labels = host.removesuffix(".").split(".")
    if not all(_LABEL.fullmatch(label) for label in labels):
        return False
    is_dns_name = all(len(label) <= _MAX_LABEL_LENGTH and label[0] not in "-_" for label in labels)
    # .NET falls back to its rules for the name of a Windows file server.
    is_unc_name = (
        len(host) <= _MAX_HOST_LENGTH
        and not labels[0].isdecimal()
        and all(label[0] not in "-_" for label in labels[2:])
    )
    return is_dns_name or is_unc_name


class TemplateMatcher:
    """Matches a URI in linear time, ignoring case. Earlier parameters take as much text as they can."""

    def __init__(self, template: str) -> None:
        *literals, suffix = EXPRESSION.split(template)[::2]
        # Greedy groups backtrack polynomially on `{a}-{b}-{c}`. On the reversed URI, lazy atomic groups
        # find the same boundaries without backtracking.
        pattern = re.escape(suffix[::-1])
        for index, literal in reversed(list(enumerate(literals))):
            character_class = "[^&#]" if literal.endswith(("?", "&")) else "[^/?#]"
            anchor = r"\Z" if index == 0 else ""
            pattern += f"(?>({character_class}+?){re.escape(literal[::-1])}{anchor})"
        self._reversed_pattern = re.compile(pattern, re.IGNORECASE)

    def match(self, uri: str) -> list[str] | None:
        """Return the undecoded value of each parameter, in order, or None if `uri` does not match."""
        match = self._reversed_pattern.fullmatch(uri[::-1])
        if match is None:
            return None
        return [value[::-1] for value in reversed(match.groups())]
