"""The console's HTTP requests and responses, independent of any web framework."""

import base64
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from toolcrib.display import escape_invisible, format_caller, format_field_name, format_literal, format_time

_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
_STYLESHEET = (_TEMPLATE_DIRECTORY / "style.css").read_text(encoding="utf-8")
_STYLESHEET_HASH = base64.b64encode(hashlib.sha256(_STYLESHEET.encode()).digest()).decode()
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; style-src 'sha256-{_STYLESHEET_HASH}'; form-action 'self'; "
        "frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    # With no-referrer a browser posts `Origin: null`, which App Service's CSRF check rejects.
    "Referrer-Policy": "same-origin",
}


@dataclass(repr=False)  # Headers and the query hold credentials.
class Request:
    method: str
    path: str  # Relative to the console's base path.
    query: Mapping[str, str]
    headers: Mapping[str, str]
    body: bytes

    def __post_init__(self) -> None:
        self.headers = {name.lower(): value for name, value in self.headers.items()}


@dataclass(frozen=True)
class Response:
    status_code: int
    headers: Mapping[str, str]
    text: str = ""


@dataclass
class PageError(Exception):
    """Ends a request with an error page."""

    status_code: int
    title: str
    message: str
    link: tuple[str, str] | None = None  # The label and URL of the page's button.


@dataclass
class RedirectError(Exception):
    """Ends a request with a same-site redirect."""

    location: str
    cookie: str | None = field(default=None, repr=False)


def _escape_value(value: object) -> Markup:
    """Escape each value that a template prints, and highlight its invisible characters."""
    if isinstance(value, Markup):
        return value
    return Markup(escape_invisible(str(escape(value)), template="<mark>{}</mark>"))


_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY),
    autoescape=True,
    finalize=_escape_value,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.globals["stylesheet"] = Markup(_STYLESHEET)
_environment.filters.update(
    literal=format_literal, field_name=format_field_name, caller_name=format_caller, time=format_time
)


def render_page(template: str, status_code: int = 200, **values: Any) -> Response:
    html = _environment.get_template(template).render(values)
    return Response(status_code, {**_SECURITY_HEADERS, "content-type": "text/html; charset=utf-8"}, html)


def build_redirect(location: str, cookie: str | None = None) -> Response:
    headers = {**_SECURITY_HEADERS, "Location": location}
    if cookie:
        headers["Set-Cookie"] = cookie
    return Response(303, headers)
