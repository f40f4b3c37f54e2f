"""Checks of a running server. They request only the handshake, the OAuth metadata and the list of tools."""

from dataclasses import replace
from typing import NamedTuple

from toolcrib.config.settings import MCP_PATH
from toolcrib.doctor import tools
from toolcrib.doctor.clients import KEY_HEADER
from toolcrib.doctor.oauth import (
    AUTH_LEVEL_SETTING,
    METADATA_FIX,
    Discovery,
    UnverifiedToken,
    discover_authorization,
    parse_challenge,
)
from toolcrib.protocol.contract import Entry
from toolcrib.protocol.errors import McpClientError
from toolcrib.release.checks import CheckResult, Status, skip_checks
from toolcrib.release.endpoint import Endpoint
from toolcrib.release.redaction import CredentialMasker
from toolcrib.release.session import Response, Session

TIMEOUT_SECONDS = 45
"""An app that has scaled to zero may take 30 seconds to start."""
_KEY_FIX = "Read it with: az functionapp keys list -g GROUP -n APP --query systemKeys.mcp_extension -o tsv"
_LOCAL_CHECK_FIX = "Run `toolcrib doctor` in the app's directory, with its settings."


async def check_server(endpoint: Endpoint, key: str | None, token: str | None) -> list[CheckResult]:
    """Check a running server. The results never contain the function `key` or the bearer `token`."""
    masker = CredentialMasker(filter(None, [key, token]))
    checker = _ServerChecker(endpoint, masker, key, token)
    try:
        await checker.run()
    finally:
        for session in checker.sessions:
            await session.close()
    return [
        replace(result, detail=masker.sanitize_text(result.detail), fix=masker.mask_credentials(result.fix))
        for result in checker.results
    ]


class _ConnectionAttempt(NamedTuple):
    session: Session
    response: Response
    challenge: dict[str, str]

    @property
    def is_accepted(self) -> bool:
        return self.response.result is not None


class _ServerChecker:
    def __init__(
        self, endpoint: Endpoint, masker: CredentialMasker, key: str | None, token: str | None
    ) -> None:
        self.results: list[CheckResult] = []
        self.sessions: list[Session] = []
        self._endpoint = endpoint
        self._masker = masker
        self._key_headers = {KEY_HEADER: key} if key else {}
        self._token_headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._token = UnverifiedToken(token) if token else None

    async def run(self) -> None:
        anonymous_attempt = await self._connect({})
        attempt = await self._check_access(anonymous_attempt)
        if self._token and not any(result.id == "token" for result in self.results):
            self._add_result("token", "not_checked", f"The server did not validate it. {self._token.summary}")

        listed_tools = await self._list_tools(attempt)
        if listed_tools is None:
            self.results += skip_checks("The tools could not be listed.", *tools.CHECK_IDS)
        else:
            self.results += tools.check_tools(listed_tools)
            if self._token and anonymous_attempt.challenge:
                self.results.append(self._token.check_roles(listed_tools))
        if any("outputSchema" in tool for tool in listed_tools or ()):
            self._add_result("bundle", "passed", "It lists output schemas, which older bundles cannot.")
        else:
            self._add_result("bundle", "not_checked", "No output schema shows its version.", _LOCAL_CHECK_FIX)
        self._add_result("store", "not_checked", "Only a tool call would reach it.", _LOCAL_CHECK_FIX)

    async def _check_access(self, anonymous_attempt: _ConnectionAttempt) -> _ConnectionAttempt | None:
        """Return the attempt with which to list the tools, if there is one."""
        if anonymous_attempt.is_accepted:
            self._report_anonymous_access()
            return anonymous_attempt
        if anonymous_attempt.response.status != 401:
            self._report_endpoint_failure(anonymous_attempt.response)
            self._add_result("access", "not_checked", "The endpoint failed.")
            return None
        if anonymous_attempt.challenge:
            return await self._check_token_access(anonymous_attempt.challenge)
        return await self._check_key_access()

    async def _check_key_access(self) -> _ConnectionAttempt | None:
        key_attempt = await self._connect(self._key_headers) if self._key_headers else None
        if key_attempt and key_attempt.is_accepted:
            self._add_result("access", "passed", "It rejects anonymous requests, and accepts the key.")
            return key_attempt
        if self._token_headers:
            token_attempt = await self._connect(self._token_headers)
            detail = "The 401 has no challenge, so no client can start a sign-in."
            if not token_attempt.is_accepted:
                detail += " It also rejects the token, as an app that takes only a key does."
            self._add_result("challenge", "failed", detail, f"{METADATA_FIX} For a key, set TOOLCRIB_KEY.")
            if token_attempt.is_accepted:
                self._add_result("token", "passed", "It is accepted.")
                return token_attempt
        if key_attempt is None:
            detail = "It returns 401 with no challenge, as an app with a key does. No key was given."
            self._add_result("access", "not_checked", detail, f"Set TOOLCRIB_KEY. With Entra: {METADATA_FIX}")
        elif key_attempt.response.status in (401, 403):
            detail = "The key is rejected. This endpoint accepts only the system key mcp_extension."
            self._add_result("access", "failed", detail, _KEY_FIX)
        else:
            self._report_endpoint_failure(key_attempt.response)
        return None

    async def _check_token_access(self, challenge: dict[str, str]) -> _ConnectionAttempt | None:
        self._add_result("access", "passed", "It rejects anonymous requests, and asks for a token.")
        discovery = await discover_authorization(self._endpoint.url, challenge, TIMEOUT_SECONDS)
        self.results += discovery.results
        if self._token is None:
            detail = "None was given."
            if self._key_headers:
                detail += " This server does not accept a key instead."
            self._add_result("token", "not_checked", detail, "Set TOOLCRIB_TOKEN to an access token.")
            return None
        token_attempt = await self._connect(self._token_headers)
        if token_attempt.is_accepted:
            self._add_result("token", "passed", f"It is accepted. {self._token.summary}")
            return token_attempt
        combined_attempt = token_attempt
        if self._key_headers:
            combined_attempt = await self._connect(self._token_headers | self._key_headers)
        # The platform's 401 has a challenge. A 401 without one comes from the host's key check.
        failed_key_check = token_attempt.response.status == 401 and not token_attempt.challenge
        if combined_attempt.is_accepted or failed_key_check:
            detail = "The token is valid, but was rejected without the key: the webhook requires both."
            fix = (
                f"Keep built-in authentication on, and set {AUTH_LEVEL_SETTING} to Anonymous. "
                "Locally, drop --key."
            )
            self._add_result("token", "failed", detail, fix)
        else:
            self._report_token_rejection(self._token, token_attempt.response, discovery)
        return combined_attempt

    async def _list_tools(self, attempt: _ConnectionAttempt | None) -> list[Entry] | None:
        if attempt is None or not attempt.is_accepted:
            return None
        try:
            return await attempt.session.list_all("tools")
        except McpClientError as error:
            self._add_result("endpoint", "failed", str(error), "Look in the server's log for the cause.")
            return None

    async def _connect(self, headers: dict[str, str]) -> _ConnectionAttempt:
        session = Session(self._endpoint.url, headers, self._masker, TIMEOUT_SECONDS)
        self.sessions.append(session)
        response = await session.open()
        return _ConnectionAttempt(session, response, parse_challenge(response.auth_header))

    def _report_anonymous_access(self) -> None:
        if self._endpoint.is_local:
            self._add_result("access", "passed", "It asks for no key or token, as is usual on this machine.")
        else:
            detail = "Anyone can connect: the webhook is anonymous, and Entra is not in front of it."
            fix = f"Turn on built-in authentication, or set {AUTH_LEVEL_SETTING} to System."
            self._add_result("access", "failed", detail, fix)

    def _report_token_rejection(
        self, token: UnverifiedToken, response: Response, discovery: Discovery
    ) -> None:
        if response.status not in (401, 403):
            self._report_endpoint_failure(response)
        elif problems := list(token.find_problems(discovery)):
            self.results += problems
        elif response.status == 403:
            fix = (
                f"Add {token.client_id} to TOOLCRIB_ALLOWED_CLIENTS, and to built-in auth's "
                "allowedApplications."
            )
            self._add_result("token", "failed", f"Its client is not allowed (HTTP 403). {token.summary}", fix)
        else:
            fix = (
                "Compare its audience with TOOLCRIB_AUDIENCE, and with built-in auth's allowedAudiences "
                "and issuer."
            )
            self._add_result("token", "failed", f"It is rejected. {token.summary}\n{response.summary}", fix)

    def _report_endpoint_failure(self, response: Response) -> None:
        if response.status == 404:
            fix = f"The path is {MCP_PATH}. If that is right, deploy the code, with bundle 4.36.0 or later."
        elif response.status == 403:
            fix = "Check that the app is started, and that its network rules admit this machine."
        elif response.status >= 500:
            fix = "Look in the host's log. It does not start while its storage account is unreachable."
        elif "redirects to" in response.summary:
            fix = "If that is a sign-in page, set built-in auth's unauthenticatedClientAction to Return401."
        else:
            fix = "Check the URL, that the app is running, and that this machine can reach its network."
        self._add_result("endpoint", "failed", response.summary, fix)

    def _add_result(self, check_id: str, status: Status, detail: str, fix: str = "") -> None:
        self.results.append(CheckResult(check_id, status, detail, fix))
