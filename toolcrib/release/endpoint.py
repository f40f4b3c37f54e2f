"""Parses a server URL from user input, and removes its secrets."""

import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlencode, urlsplit

from toolcrib.config.settings import MCP_PATH
from toolcrib.config.urls import is_loopback

SECRET_PARAMETER = re.compile(r"code|sig|.*(key|token|secret|password)", re.IGNORECASE)
# No braces, quotes or spaces: clients expand ${...} in a URL, and people paste it into commands.
_PLAIN_URL = re.compile(
    r"https?://([\w.-]+|\[[\da-f:.]+\])(:\d+)?/[\w./~%+:@-]*(\?[\w.~%+=&-]+)?", re.I | re.A
)


class EndpointError(ValueError):
    """A URL is unusable. The message never quotes it, since it may hold a key."""


@dataclass(frozen=True)
class Endpoint:
    """An MCP endpoint whose `url` holds no secret."""

    url: str
    is_local: bool
    key: str | None = field(default=None, repr=False)
    """The value of the `code` query parameter."""

    @classmethod
    def parse(cls, text: str) -> Endpoint:
        """Parse `text`, or raise `EndpointError`. A URL with no path means a function app's MCP endpoint."""
        try:
            parts = urlsplit(text.strip())
            path = MCP_PATH if parts.path in ("", "/") else parts.path
            url = remove_url_secrets(parts._replace(path=path, fragment="").geturl())
            is_valid = parts.port != 0 and _PLAIN_URL.fullmatch(url)
        except ValueError:
            is_valid = False
        if not is_valid:
            raise EndpointError(f"The URL must look like https://HOST{MCP_PATH}.")
        is_local = is_loopback(parts.hostname or "")
        if parts.scheme == "http" and not is_local:
            raise EndpointError("Use https: a key or token goes to another machine only over https.")
        keys = [value for name, value in parse_qsl(parts.query) if name.lower() == "code"]
        return cls(url, is_local, keys[0] if keys else None)


def remove_url_secrets(url: str) -> str:
    """Return `url` without credentials, so that rotating a key in it changes no digest."""
    parts = urlsplit(url)
    query = [(name, value) for name, value in parse_qsl(parts.query) if not SECRET_PARAMETER.fullmatch(name)]
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query=urlencode(query)).geturl()


def get_origin(url: str) -> str:
    """Return the scheme, host and any non-default port in lower case, or "" if `url` is not a URL."""
    match = re.match(r"(https?)://[^/?#]+", url.lower())
    if not match:
        return ""
    return match[0].removesuffix(":443" if match[1] == "https" else ":80")
