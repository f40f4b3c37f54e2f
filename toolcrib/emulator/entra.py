"""Emulates App Service authentication (Easy Auth): bearer tokens, resource metadata and browser sign-in."""

import hashlib
import hmac
import json
import re
import secrets
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import jwt
from cachetools import FIFOCache

from toolcrib.auth.tokens import Verifier
from toolcrib.config.settings import MCP_PATH, Settings
from toolcrib.config.urls import is_loopback
from toolcrib.emulator.http import (
    JSON_HEADERS,
    HttpError,
    Request,
    RequestGuard,
    build_rpc_error,
    parse_hostname,
)
from toolcrib.errors import ToolError

LOGIN_PATH = "/.auth/login/aad"
CALLBACK_PATH = "/.auth/login/aad/callback"
DONE_PATH = "/.auth/login/done"
LOGOUT_PATH = "/.auth/logout"
SESSION_COOKIE = "AppServiceAuthSession"
MAX_SESSIONS = 4096
SIGN_IN_SECONDS = 10 * 60

_ATTEMPT_COOKIE_PREFIX = "ToolcribSignIn-"
_MAX_FORM_FIELDS = 20
# Browsers read a backslash as a slash and skip tabs, so "/\host" and "/<tab>/host" would leave this site.
_LOCAL_PATH = re.compile(r"/(?!/)[^\\\x00-\x1f\x7f]{0,1000}")
_URL_SAFE_CHARACTERS = "/?&=%#:@+,;"
_NO_STORE_HEADER = (b"cache-control", b"no-store")
_TEXT_HEADERS = (
    (b"content-type", b"text/plain; charset=utf-8"),
    (b"x-content-type-options", b"nosniff"),
    _NO_STORE_HEADER,
)
_METADATA_PATH = "/.well-known/oauth-protected-resource"
_PLATFORM_HEADERS = ("x-ms-client-principal", "x-ms-token-")

type _Header = tuple[bytes, bytes]


class EntraAuthenticator:
    """Authenticates every request before it reaches the extension or an HTTP trigger."""

    def __init__(self, settings: Settings, guard: RequestGuard) -> None:
        assert settings.entra is not None
        self._issuer = settings.entra.issuer
        self._verifier = Verifier(settings.entra)
        self._sign_in = _BrowserSignIn(self._verifier)
        scopes = settings.environment.get("WEBSITE_AUTH_PRM_DEFAULT_WITH_SCOPES", "")
        self._scopes = re.findall(r"[^\s,\"]+", scopes) or [_build_default_scope(settings.entra.audiences)]
        public_url = settings.environment.get("TOOLCRIB_PUBLIC_URL", "").strip().rstrip("/")
        self._public_url = "" if is_loopback(urlsplit(public_url).hostname or "") else public_url
        # Browsers hide the origin, as "null", when an https page posts to http://localhost.
        issuer = urlsplit(self._issuer)
        guard.allow_posts(CALLBACK_PATH, origins=[f"{issuer.scheme}://{issuer.netloc}", "null"])

    async def authenticate(self, request: Request) -> bool:
        """Return True to continue, or False if a response has been sent. Raises HttpError to reject."""
        headers = request.headers
        for name in [name for name in headers if name.startswith(_PLATFORM_HEADERS)]:
            del headers[name]
        path = request.scope["path"].lower()
        if path.startswith("/.") and await self._handle_public_path(request, path.rstrip("/")):
            return False
        try:
            scheme, _, token = headers.get("Authorization", "").partition(" ")
            if scheme.lower() == "bearer":
                await self._verifier.verify_access_token(token.strip())
                return True
            is_page = not scheme and not path.startswith(MCP_PATH)
            if is_page and (id_token := await self._sign_in.get_id_token(request)):
                headers["x-ms-token-aad-id-token"] = id_token
                return True
        except ToolError as error:
            raise self._convert_error(request, error) from None
        if is_page and request.method == "GET" and "text/html" in headers.get("Accept", ""):
            raise _build_sign_in_redirect(request)
        raise self._build_challenge(request, "Sign in, and send the access token as `Authorization: Bearer`.")

    async def _handle_public_path(self, request: Request, path: str) -> bool:
        """Respond if `path` requires no authentication. Return False otherwise."""
        if path not in (_METADATA_PATH, _METADATA_PATH + MCP_PATH):
            return await self._sign_in.handle_request(request, path, self._get_origin(request))
        if request.method != "GET":
            raise HttpError(405, headers=[(b"allow", b"GET")])
        metadata = {
            # RFC 9728: the resource is the URL from which the well-known path was derived.
            "resource": self._get_origin(request) + path.removeprefix(_METADATA_PATH),
            "authorization_servers": [self._issuer],
            "scopes_supported": self._scopes,
        }
        await request.respond(200, json.dumps(metadata).encode(), JSON_HEADERS)
        return True

    def _convert_error(self, request: Request, error: ToolError) -> HttpError:
        if error.code == "UNAUTHENTICATED":
            return self._build_challenge(request, error.message, ', error="invalid_token"')
        if error.code == "FORBIDDEN":
            return build_rpc_error(403, f"{error.message} {error.hint}")
        retry_after = b"%d" % (error.retry_after_seconds or 1)
        return build_rpc_error(503, error.message, [(b"retry-after", retry_after)])

    def _build_challenge(self, request: Request, message: str, error_parameter: str = "") -> HttpError:
        origin = self._get_origin(request)
        challenge = (
            f'Bearer realm="{urlsplit(origin).netloc}", scope="{" ".join(self._scopes)}", '
            f'resource_metadata="{origin}{_METADATA_PATH}{MCP_PATH}"{error_parameter}'
        )
        return build_rpc_error(401, message, [(b"www-authenticate", challenge.encode())])

    def _get_origin(self, request: Request) -> str:
        """Return the origin that the client used. `RequestGuard` has already validated the Host header."""
        if self._public_url:
            return self._public_url
        host = request.headers["Host"].lower()
        scheme = "http" if is_loopback(parse_hostname(host) or "") else "https"
        return f"{scheme}://{host}"


def _build_default_scope(audiences: tuple[str, ...]) -> str:
    uri = next((audience for audience in audiences if "://" in audience), f"api://{audiences[0]}")
    return f"{uri.rstrip('/')}/user_impersonation"


class _BrowserSignIn:
    """The browser sign-in under /.auth. Sessions are in memory, and expire with their ID token.

    The issuer posts an ID token to the callback from its own site, so browsers omit SameSite cookies.
    The callback therefore redirects to itself, and that GET proves which browser started the sign-in.
    """

    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier
        self._posted_tokens: FIFOCache[str, tuple[str, str]] = FIFOCache(MAX_SESSIONS)
        self._sessions: FIFOCache[str, str] = FIFOCache(MAX_SESSIONS)

    async def get_id_token(self, request: Request) -> str | None:
        """Return the ID token of the request's session, or None if there is no valid session."""
        session = _get_cookie(request, SESSION_COOKIE)
        if token := self._sessions.get(session):
            try:
                await self._verifier.verify_id_token(token)
            except ToolError as error:
                if error.code == "UNAVAILABLE":
                    raise
                self._sessions.pop(session, None)
                return None
        return token

    async def handle_request(self, request: Request, path: str, origin: str) -> bool:
        """Respond to a sign-in or sign-out request. Return False for any other request."""
        route = (request.method, path)
        try:
            if route == ("GET", LOGIN_PATH):
                await self._start_sign_in(request, origin)
            elif route == ("POST", CALLBACK_PATH):
                await self._receive_token(request)
            elif route == ("GET", CALLBACK_PATH):
                await self._finish_sign_in(request, origin)
            elif route == ("GET", DONE_PATH):
                await request.respond(200, b"You have signed in.", _TEXT_HEADERS)
            elif route == ("GET", LOGOUT_PATH):
                await self._sign_out(request, origin)
            else:
                return False
        except ToolError as error:
            status = {"INVALID_ARGUMENT": 400, "UNAUTHENTICATED": 401}.get(error.code, 503)
            await request.respond(status, error.message.encode(), _TEXT_HEADERS)
        return True

    async def _start_sign_in(self, request: Request, origin: str) -> None:
        target = _validate_local_path(request.get_query_parameter("post_login_redirect_uri") or DONE_PATH)
        if self._verifier.app_id is None:
            raise ToolError("UNAVAILABLE", "Signing in needs the app's client id in TOOLCRIB_AUDIENCE.")
        endpoint = (await self._verifier.issuer.get_configuration()).get("authorization_endpoint")
        if not endpoint:
            raise ToolError("UNAVAILABLE", "The issuer publishes no authorization_endpoint to sign in at.")
        state = secrets.token_hex(8)
        attempt = secrets.token_hex(32) + quote(target, safe="/")
        query = {
            "client_id": self._verifier.app_id,
            "response_type": "id_token",
            "response_mode": "form_post",
            "redirect_uri": origin + CALLBACK_PATH,
            "scope": "openid profile",
            "state": state,
            "nonce": _compute_nonce(attempt),
        }
        cookie = _build_cookie_header(
            origin, _ATTEMPT_COOKIE_PREFIX + state, attempt, CALLBACK_PATH, SIGN_IN_SECONDS
        )
        await _send_redirect(
            request, f"{endpoint}{'&' if '?' in endpoint else '?'}{urlencode(query)}", cookie
        )

    async def _receive_token(self, request: Request) -> None:
        try:
            form = dict(parse_qsl((await request.read_body()).decode(), max_num_fields=_MAX_FORM_FIELDS))
        except ValueError:
            raise ToolError("INVALID_ARGUMENT", "The body is not the issuer's form.") from None
        if "id_token" not in form:
            # Anyone can post here, so the response echoes only the error code.
            error_code = re.search(r"AADSTS\d{1,10}", form.get("error_description", ""))
            reason = f" ({error_code[0]})" if error_code else ""
            raise ToolError("UNAUTHENTICATED", f"The issuer did not sign you in{reason}.")
        await self._verifier.verify_id_token(form["id_token"])
        ticket = secrets.token_urlsafe()
        self._posted_tokens[ticket] = (form["id_token"], form.get("state", "")[:64])
        await _send_redirect(request, f"{CALLBACK_PATH}?ticket={ticket}")

    async def _finish_sign_in(self, request: Request, origin: str) -> None:
        token, state = self._posted_tokens.pop(request.get_query_parameter("ticket") or "", ("", ""))
        attempt = _get_cookie(request, _ATTEMPT_COOKIE_PREFIX + state) if token and state.isalnum() else ""
        if not attempt or not hmac.compare_digest(
            _compute_nonce(attempt).encode(), _get_nonce(token).encode()
        ):
            raise ToolError(
                "UNAUTHENTICATED", "This browser did not start this sign-in, or it has expired. Try again."
            )
        target = _validate_local_path(unquote(attempt[64:]))
        self._sessions.pop(_get_cookie(request, SESSION_COOKIE), None)
        session = secrets.token_urlsafe()
        self._sessions[session] = token
        expired_cookie = _build_cookie_header(origin, _ATTEMPT_COOKIE_PREFIX + state, "", CALLBACK_PATH, 0)
        await _send_redirect(
            request, target, _build_cookie_header(origin, SESSION_COOKIE, session, "/"), expired_cookie
        )

    async def _sign_out(self, request: Request, origin: str) -> None:
        self._sessions.pop(_get_cookie(request, SESSION_COOKIE), None)
        cookie = _build_cookie_header(origin, SESSION_COOKIE, "", "/", 0)
        if target := request.get_query_parameter("post_logout_redirect_uri"):
            await _send_redirect(request, _validate_local_path(target), cookie)
        else:
            await request.respond(200, b"You have signed out.", (*_TEXT_HEADERS, cookie))


def _build_sign_in_redirect(request: Request) -> HttpError:
    """Return a redirect to the sign-in page, which then returns to the requested URL."""
    query = request.scope["query_string"].decode("latin-1")
    target = quote(request.scope["path"]) + (f"?{query}" if query else "")
    location = f"{LOGIN_PATH}?{urlencode({'post_login_redirect_uri': target})}"
    return HttpError(302, headers=[(b"location", location.encode()), _NO_STORE_HEADER])


def _validate_local_path(target: str) -> str:
    if not _LOCAL_PATH.fullmatch(target):
        raise ToolError(
            "INVALID_ARGUMENT", "The redirect URI must be a short local path, such as /api/approvals."
        )
    return quote(target, safe=_URL_SAFE_CHARACTERS)


def _compute_nonce(attempt: str) -> str:
    """Hash the cookie's value, so that the ID token does not reveal it."""
    return hashlib.sha256(attempt.encode()).hexdigest()


def _get_nonce(verified_token: str) -> str:
    return str(jwt.decode(verified_token, options={"verify_signature": False}).get("nonce"))


def _get_cookie(request: Request, name: str) -> str:
    # http.cookies drops the whole header over one malformed cookie, and every app on localhost shares them.
    for pair in request.headers.get("Cookie", "").split(";"):
        cookie_name, _, value = pair.strip().partition("=")
        if cookie_name == name:
            return value
    return ""


def _build_cookie_header(
    origin: str, name: str, value: str, path: str, max_age: int | None = None
) -> _Header:
    parts = [f"{name}={value}", f"Path={path}", "HttpOnly", "SameSite=Lax"]
    if max_age is not None:
        parts.append(f"Max-Age={max_age}")
    if origin.startswith("https:"):
        parts.append("Secure")
    return b"set-cookie", "; ".join(parts).encode()


async def _send_redirect(request: Request, location: str, *cookies: _Header) -> None:
    status = 303 if request.method == "POST" else 302
    await request.respond(status, headers=((b"location", location.encode()), _NO_STORE_HEADER, *cookies))
