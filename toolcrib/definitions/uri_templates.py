"""Resource URIs. The extension matches a template but passes only the raw URI, so it is matched again."""

import re
from urllib.parse import quote, unquote

from toolcrib.config.resource_uris import EXPRESSION, TemplateMatcher, validate_uri
from toolcrib.errors import DefinitionError, ToolError

MAX_URI_LENGTH = 8192

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_NEEDS_ENCODING = re.compile(r"[^A-Za-z0-9._~:/?#\[\]@!$&'()*+,;=%{}-]|%(?![0-9A-Fa-f]{2})")
_ABSOLUTE_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://[^\s{}]+")
# No registered literal contains it, so only a parameter can match it.
_ANY_VALUE = "\x00"
_PATH_TRAVERSAL = re.compile(r"^[/\\]|^[A-Za-z]:[/\\]|(^|[/\\])\.\.($|[/\\])|\x00")


class UriTemplate:
    """A URI with `{name}` parameters. Raises DefinitionError if the extension cannot serve it."""

    def __init__(self, text: str) -> None:
        if not _ABSOLUTE_URI.fullmatch(EXPRESSION.sub("x", text)):
            raise DefinitionError(f"{text!r} is not an absolute URI. Write it like shop://orders/{{id}}.")
        if "}{" in text:
            raise DefinitionError(f"{text!r} has two adjacent parameters. Put a / between them.")
        self.names: list[str] = []
        self._query_names: set[str] = set()
        for expression in EXPRESSION.finditer(text):
            name = expression[1]
            if name.startswith("+"):
                raise DefinitionError(
                    f"The extension never matches a / in {expression[0]} of {text!r}. "
                    f"Write {{{name[1:]}}}: clients then send each / as %2F, and the function receives a /."
                )
            if not _NAME.fullmatch(name) or name.lower() in map(str.lower, self.names):
                raise DefinitionError(
                    f"The extension cannot serve {expression[0]} in {text!r}. "
                    "Use each {name} once, ignoring case, and write a query as ?q={q}."
                )
            self.names.append(name)
            if "?" in text[: expression.start()]:
                self._query_names.add(name)
        _validate_for_extension(text)
        self._matcher = TemplateMatcher(text)
        self.outline = EXPRESSION.sub("{}", text)

    def shadows(self, other: UriTemplate) -> bool:
        """Return whether this template matches every URI of the template `other`."""
        return bool(other.names and self._matcher.match(other.outline.replace("{}", _ANY_VALUE)))

    def match(self, uri: str) -> dict[str, str]:
        """Return the decoded value of each parameter. Raises INVALID_ARGUMENT."""
        if not self.names:
            return {}
        values = self._matcher.match(uri) if len(uri) <= MAX_URI_LENGTH else None
        if values is None:
            raise ToolError("INVALID_ARGUMENT", "The URI is too long or does not match the template.")
        return {name: self._decode_value(name, raw) for name, raw in zip(self.names, values, strict=True)}

    def _decode_value(self, name: str, raw: str) -> str:
        try:
            value = unquote(raw, errors="strict")
        except UnicodeDecodeError:
            raise ToolError("INVALID_ARGUMENT", f"{name} is not percent-encoded UTF-8.") from None
        if name in self._query_names:
            if "&" in raw:
                raise ToolError("INVALID_ARGUMENT", f"An unknown query parameter follows {name}.")
        elif _PATH_TRAVERSAL.search(value):  # Authors join these values to directory paths.
            raise ToolError("INVALID_ARGUMENT", f"{name} may not be an absolute path or contain '..'.")
        return value


def _validate_for_extension(text: str) -> None:
    """Refuse a URI that stops the Functions host, or that clients rewrite so that it no longer matches."""
    try:
        validate_uri(text)
    except ValueError as error:
        raise DefinitionError(
            f"{text!r} would stop the Functions host: {error}. "
            "Put names and parameters in the path, as in shop://orders/{id}."
        ) from None
    encoded = _NEEDS_ENCODING.sub(lambda character: quote(character[0], errors="replace"), text)
    if encoded == text:
        return
    try:
        validate_uri(encoded)
    except ValueError:
        correction = "Use only ASCII letters, digits, '-', '_' and '.' in the host (the part after //)."
    else:
        correction = f"Write {encoded!r}."
    raise DefinitionError(
        f"Clients percent-encode {text!r}, and the extension compares URIs without decoding. {correction}"
    )
