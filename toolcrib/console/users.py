"""Authenticates console users: by a verified ID token, or in development mode by a secret link."""

import hmac
from dataclasses import dataclass, field
from urllib.parse import urlencode

from toolcrib.approvals.requests import ApprovalRequest
from toolcrib.caller import Caller
from toolcrib.console.messages import PageError, RedirectError, Request
from toolcrib.errors import ToolError
from toolcrib.server import Server

_AGENT_CREDENTIAL_HEADERS = ("authorization", "x-zumo-auth", "x-functions-key")
_DEVELOPER = Caller(tenant_id="local", object_id="developer")


@dataclass(frozen=True)
class ConsoleUser:
    caller: Caller
    credential: str = field(repr=False)
    is_developer: bool = False

    def has_role(self, role: str) -> bool:
        return self.is_developer or role in self.caller.roles

    def can_view(self, request: ApprovalRequest) -> bool:
        return self.has_role(request.role) or request.requester.id == self.caller.id

    def get_rejection_reason(self, request: ApprovalRequest) -> str | None:
        return None if self.is_developer else request.get_rejection_reason(self.caller)

    def create_csrf_token(self, subject: str) -> str:
        """Keyed by the user's credential, which every instance receives and other sites cannot read."""
        return _compute_hmac(self.credential, f"form {self.caller.id} {subject}")

    def check_csrf_token(self, subject: str, actual: str) -> None:
        if not _compare_secrets(actual, self.create_csrf_token(subject)):
            message = "It is from an earlier sign-in or another site. Nothing has changed. Reload the page."
            raise PageError(403, "This form is not valid", message)


async def authenticate_user(request: Request, server: Server, base_path: str, page_path: str) -> ConsoleUser:
    """Return the user, or raise `PageError` or `RedirectError`."""
    has_key_in_query = "code" in map(str.lower, request.query)
    if has_key_in_query or any(name in request.headers for name in _AGENT_CREDENTIAL_HEADERS):
        message = "The request came with a key or an access token. Agents hold those, so they cannot decide."
        raise PageError(403, "This page is for people", message)
    settings = server.settings
    secret = settings.environment.get("TOOLCRIB_DEV_SECRET") if settings.dev else None
    if secret and (developer := _find_developer(request, secret, base_path, page_path)):
        return developer
    if settings.entra:
        return await _authenticate_with_entra(request, server, page_path)
    if secret:
        message = "`toolcrib serve --dev` printed a sign-in link. Open it in this browser, then try again."
        raise PageError(403, "Open the link from the terminal", message, ("Try again", page_path))
    message = (
        "This server uses keys, so it cannot tell people from agents. An administrator runs "
        "`toolcrib approvals list`, then `toolcrib approvals approve ID`."
    )
    raise PageError(403, "An administrator decides", message, ("Try again", page_path))


def _find_developer(request: Request, secret: str, base_path: str, page_path: str) -> ConsoleUser | None:
    # Browsers share cookies between ports, so each server needs a name of its own.
    name = f"toolcrib-dev-{request.headers.get('host', '').rpartition(':')[2].encode().hex()}"
    cookie = f"{name}={_compute_hmac(secret, 'cookie')}"
    if _compare_secrets(request.query.get("dev", ""), secret):
        raise RedirectError(page_path, f"{cookie}; Path={base_path}; HttpOnly; SameSite=Lax")
    if any(_compare_secrets(pair.strip(), cookie) for pair in request.headers.get("cookie", "").split(";")):
        return ConsoleUser(_DEVELOPER, secret, is_developer=True)
    return None


async def _authenticate_with_entra(request: Request, server: Server, page_path: str) -> ConsoleUser:
    # `signed_in` marks a return from the sign-in page, so that an invalid token cannot cause a redirect loop.
    has_returned = "signed_in" in request.query
    failure_message = "The sign-in gave this app no ID token. Its owner must turn on the token store."
    if token := request.headers.get("x-ms-token-aad-id-token"):
        try:
            caller = await server.verifier.verify_id_token(token)
        except ToolError as error:
            if error.retryable:
                raise PageError(503, "Your sign-in cannot be checked", error.message) from None
            failure_message = error.message
        else:
            if caller.kind != "user":
                raise PageError(403, "This page is for people", "An agent's account cannot decide.")
            if has_returned and request.method == "GET":
                raise RedirectError(page_path)
            return ConsoleUser(caller, token)
    sign_in_url = "/.auth/login/aad?" + urlencode({"post_login_redirect_uri": f"{page_path}?signed_in=1"})
    if request.method != "GET":
        message = "Your sign-in has expired. Nothing has changed."
        raise PageError(401, "Sign in again", message, ("Sign in", sign_in_url))
    if has_returned:
        raise PageError(401, "The sign-in did not work", failure_message, ("Sign in again", sign_in_url))
    raise RedirectError(sign_in_url)


def _compute_hmac(key: str, message: str) -> str:
    return hmac.new(key.encode(), message.encode(), "sha256").hexdigest()


def _compare_secrets(actual: str, expected: str) -> bool:
    return hmac.compare_digest(actual.encode(errors="replace"), expected.encode())
