"""The rule for which hosts may be reached over plain HTTP, or served without a key."""

import re
from ipaddress import ip_address

_HTTP_ORIGIN = re.compile(r"http://(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+))(?::\d+)?(?:/|\Z)")


def is_loopback(host: str | None) -> bool:
    """Return whether `host`, without port or brackets, is `localhost` or a loopback IP. No DNS is used."""
    if not host:
        return False
    if host == "127.0.0.1" or host.lower() == "localhost":
        return True
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return False


def is_loopback_http_url(url: str) -> bool:
    """Return whether `url` is an `http://` URL with a loopback host and no user information."""
    match = _HTTP_ORIGIN.match(url)
    return match is not None and is_loopback(match[1] or match[2])
