"""OAuth checks: the 401 challenge, the protected resource metadata, audiences and the user's token."""

import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from toolcrib.auth.claims import get_app_id, get_client_id, is_access_token, list_audience_forms
from toolcrib.config.settings import BASE_ROLE
from toolcrib.protocol.contract import Entry, get_controls
from toolcrib.protocol.errors import McpClientError
from toolcrib.protocol.transport import fetch_json
from toolcrib.release.checks import CheckResult, skip_checks
from toolcrib.release.endpoint import get_origin

AUTH_LEVEL_SETTING = "AzureFunctionsJobHost__extensions__mcp__system__webhookAuthorizationLevel"
METADATA_FIX = (
    "Turn on built-in authentication with Return401, and set WEBSITE_AUTH_PRM_DEFAULT_WITH_SCOPES to "
    "api://ID/user_impersonation."
)
_GATEWAY_FIX = "A gateway must publish its own document. With `toolcrib serve`, set TOOLCRIB_PUBLIC_URL."
_AUDIENCE_FIX = "Give the server its own app registration, and use its identifier URI (api://ID) everywhere."
_METADATA_PATH = "/.well-known/oauth-protected-resource"
# Graph and the other directory services, Resource Manager, and any host in Microsoft's service domains.
_MICROSOFT_AUDIENCE = re.compile(
    r"0000000[0-9a-f]-0000-0(000-c|ff1-ce)0+-0{12}|797f4846-ba00-4fd7-ba43-dac1f8f63013"
    r"|https://([\w-]+\.)*(microsoft\.com|(?<!cloudapp\.)azure\.com|azure\.net|windows\.net|office\.com)(/.*)?",
    re.IGNORECASE,
)


@dataclass
class Discovery:
    """What a client learns from a server's challenge and metadata, and the checks of both."""

    results: list[CheckResult]
    audiences: list[str] = field(default_factory=list)
    issuers: list[str] = field(default_factory=list)


def parse_challenge(header: str) -> dict[str, str]:
    """Return the parameters of the Bearer challenge in a `WWW-Authenticate` header.

    A challenge without `realm`, `scope` or `resource_metadata` yields no parameters: the Functions host may
    send one for a missing key.
    """
    from urllib.request import parse_http_list

    scheme_index = header.lower().find("bearer ")
    if scheme_index < 0:
        return {}
    parameters = {}
    for item in parse_http_list(header[scheme_index + len("bearer ") :]):
        name, _, value = item.partition("=")
        parameters[name.strip().lower()] = value.strip(' "')
    return parameters if parameters.keys() & {"realm", "scope", "resource_metadata"} else {}


async def discover_authorization(url: str, challenge: dict[str, str], timeout_seconds: float) -> Discovery:
    """Fetch and check the metadata that `challenge` names, if it is on the origin of the endpoint `url`."""
    if metadata_url := challenge.get("resource_metadata"):
        results = [CheckResult("challenge", "passed", "The 401 says where the metadata is.")]
    else:
        results = [CheckResult("challenge", "failed", "The 401 names no resource_metadata.", METADATA_FIX)]
        metadata_url = get_origin(url) + _METADATA_PATH + urlsplit(url).path
    skipped = skip_checks("There is no metadata to read.", "scope", "audience")
    if get_origin(metadata_url) != get_origin(url):
        detail = f"The 401 points to another origin, which was not fetched: {metadata_url}"
        return Discovery([*results, CheckResult("metadata", "warning", detail, _GATEWAY_FIX), *skipped])
    try:
        metadata = await _fetch_metadata(metadata_url, timeout_seconds)
    except McpClientError as error:
        detail = f"{metadata_url} {error}"
        return Discovery([*results, CheckResult("metadata", "failed", detail, METADATA_FIX), *skipped])

    resource = metadata["resource"]
    if resource.rstrip("/").lower() in (url.partition("?")[0].rstrip("/").lower(), get_origin(url)):
        results.append(CheckResult("metadata", "passed", f"It describes {resource}."))
    else:
        detail = f"It describes {resource}, so clients of this URL reject it."
        results.append(CheckResult("metadata", "failed", detail, _GATEWAY_FIX))
    scopes = [*challenge.get("scope", "").split(), *_filter_strings(metadata.get("scopes_supported"))]
    # Scopes such as offline_access belong to no resource.
    audiences = list(dict.fromkeys(scope.rpartition("/")[0] for scope in scopes if "/" in scope))
    results += _check_scopes(resource, audiences)
    return Discovery(results, audiences, _filter_strings(metadata["authorization_servers"]))


def check_audiences(audiences: Iterable[str]) -> CheckResult:
    """Check that no audience belongs to one of Microsoft's services."""
    if microsoft_audiences := list(filter(_MICROSOFT_AUDIENCE.fullmatch, audiences)):
        detail = (
            f"{', '.join(microsoft_audiences)} is a Microsoft service's audience. Foundry sends no such "
            "token to your server, and accepting one would admit tokens that were meant for that service."
        )
        return CheckResult("audience", "failed", detail, _AUDIENCE_FIX)
    return CheckResult("audience", "passed", "It is not one of Microsoft's well-known audiences.")


class UnverifiedToken:
    """The claims of a bearer token, or none if it is not a JWT. Only the server verifies its signature."""

    def __init__(self, encoded_token: str) -> None:
        import jwt

        try:
            self._claims: dict[str, Any] = jwt.decode(encoded_token, options={"verify_signature": False})
        except jwt.PyJWTError, ValueError, RecursionError:
            self._claims = {}
        self.client_id = get_client_id(self._claims)
        self._audiences = _parse_list_claim(self._claims.get("aud"))
        self._roles = _parse_list_claim(self._claims.get("roles"))

    @property
    def summary(self) -> str:
        """The token's audiences, client and roles."""
        audiences = ", ".join(self._audiences) or "none"
        roles = ", ".join(self._roles) or "none"
        return f"Audience: {audiences}. Client: {self.client_id or 'none'}. Roles: {roles}."

    def find_problems(self, discovery: Discovery) -> Iterator[CheckResult]:
        """Yield a failed check for each reason that the discovered server would reject this token."""
        from toolcrib.auth.tokens import CLOCK_SKEW_SECONDS  # It imports PyJWT.

        claims = self._claims
        resource = next(iter(discovery.audiences), "api://ID")
        renew_fix = (
            f"Get a token for the scope {resource}/.default, and put only the token in TOOLCRIB_TOKEN."
        )
        if not claims:
            yield CheckResult("token", "failed", "TOOLCRIB_TOKEN is not a JWT.", renew_fix)
            return
        # A v2 token's audience is a client id, which cannot be derived from a scope under a URL.
        is_comparable = get_app_id(discovery.audiences) or not get_app_id(self._audiences)
        expected = {audience.lower().rstrip("/") for audience in list_audience_forms(discovery.audiences)}
        actual = {audience.lower().rstrip("/") for audience in self._audiences}
        if any(map(_MICROSOFT_AUDIENCE.fullmatch, self._audiences)):
            fix = _AUDIENCE_FIX if _MICROSOFT_AUDIENCE.fullmatch(resource) else renew_fix
            yield CheckResult("token", "failed", f"It is for a Microsoft service. {self.summary}", fix)
        elif expected and is_comparable and expected.isdisjoint(actual):
            yield CheckResult("token", "failed", f"It is not for {resource}. {self.summary}", renew_fix)
        expires_at = claims.get("exp")
        if isinstance(expires_at, int | float) and expires_at < time.time() - CLOCK_SKEW_SECONDS:
            yield CheckResult("token", "failed", "It has expired.", renew_fix)
        if not is_access_token(claims):
            yield CheckResult("token", "failed", "It is an ID token, or names no client.", renew_fix)
        tenant_id = str(claims.get("tid")).lower()
        if discovery.issuers and not any(tenant_id in issuer.lower() for issuer in discovery.issuers):
            detail = f"It is from the tenant {tenant_id}, and the server trusts {discovery.issuers[0]}."
            yield CheckResult("token", "failed", detail, "Sign in to the server's tenant.")

    def check_roles(self, tools: list[Entry]) -> CheckResult:
        """Check that the token has every role that `tools` declare."""
        required_roles = {
            role for tool in tools for role in _parse_list_claim(get_controls(tool).get("roles"))
        }
        if not self._roles and not all(get_controls(tool).get("open_to_tenant") for tool in tools):
            detail = (
                "The token has no app role, so it gets FORBIDDEN except where a definition declares "
                "open_to_tenant=True, or declares no roles in an app with TOOLCRIB_OPEN_TO_TENANT=true."
            )
            if required_roles:
                detail += f" Some tools need {', '.join(sorted(required_roles))}."
            fix = f"Assign {BASE_ROLE}, or another role of this app, in Entra, and get a new token."
            return CheckResult("roles", "warning", detail, fix)
        if missing_roles := sorted(required_roles.difference(self._roles)):
            detail = f"Tools that need {', '.join(missing_roles)} return FORBIDDEN for this token."
            fix = "If it should call them, assign those app roles in Entra, and get a new token."
            return CheckResult("roles", "warning", detail, fix)
        return CheckResult("roles", "passed", "The token has every role that a listed tool declares.")


async def _fetch_metadata(url: str, timeout_seconds: float) -> dict[str, Any]:
    """Raises `McpClientError`, whose message continues a sentence that starts with `url`."""
    try:
        status, metadata = await fetch_json(url, {}, timeout_seconds=timeout_seconds)
    except McpClientError as error:
        raise McpClientError(f"could not be read. {error}") from None
    if status != 200:
        raise McpClientError(f"returns HTTP {status}. It must allow anonymous requests.")
    if not isinstance(metadata, dict) or not isinstance(metadata.get("resource"), str):
        raise McpClientError("is not a JSON document with a resource.")
    if not _filter_strings(metadata.get("authorization_servers")):
        raise McpClientError("names no authorization_servers.")
    return metadata


def _check_scopes(resource: str, audiences: list[str]) -> Iterator[CheckResult]:
    if not audiences:
        yield CheckResult("scope", "failed", "No scope of this server is advertised.", METADATA_FIX)
        yield CheckResult("audience", "not_checked", "No scope names one.")
        return
    fix = (
        f"Register exactly {resource} as an identifier URI, add it to TOOLCRIB_AUDIENCE, and set "
        f"WEBSITE_AUTH_PRM_DEFAULT_WITH_SCOPES to {resource}/user_impersonation."
    )
    if not resource.startswith("https://"):
        fix = "Entra registers no http identifier URI. Give such a client a token, or use an https address."
    other_audiences = [audience for audience in audiences if audience != resource]
    detail = (
        f"The resource is {resource} but the scope is under {', '.join(other_audiences)}. Entra returns "
        "AADSTS9010010 to a client that sends both."
    )
    if not other_audiences:
        yield CheckResult("scope", "passed", "The scope belongs to the resource.")
    elif any(map(get_origin, other_audiences)):  # An http(s) audience was meant to equal the resource.
        yield CheckResult("scope", "failed", detail, fix)
    else:
        detail += " VS Code and managed identities are not affected."
        yield CheckResult("scope", "warning", detail, fix)
    yield check_audiences(audiences)


def _filter_strings(value: Any) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def _parse_list_claim(claim: Any) -> list[str]:
    return [str(item) for item in claim] if isinstance(claim, list) else str(claim or "").split()
