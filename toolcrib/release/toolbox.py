"""A client for one Foundry toolbox. Microsoft's SDK (the `foundry` extra) is imported on first use."""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any

from toolcrib.config.extras import format_install_hint
from toolcrib.release.endpoint import remove_url_secrets
from toolcrib.release.plan import Credential, Toolbox
from toolcrib.schema.canonical import compute_digest
from toolcrib.screening import redact

if TYPE_CHECKING:
    from azure.ai.projects.aio import AIProjectClient

_REQUEST_TIMEOUT_SECONDS = 30
_TOKEN_CACHE_SECONDS = 60


class FoundryError(Exception):
    """A request to Foundry failed. `status` is the HTTP status, or None if there was no response."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_rejection(self) -> bool:
        """Whether Foundry rejected the request, so that it certainly had no effect."""
        return self.status is not None and 400 <= self.status < 500 and self.status != 408


class ToolboxClient:
    """Manages the versions of one toolbox. Every method raises `FoundryError` if a request fails.

    Reads are retried. Writes are sent once, because the SDK's retry policy would repeat them after a 500.
    """

    def __init__(self, client: AIProjectClient, name: str) -> None:
        self._client = client
        self.name = name

    async def get_default_version(self) -> str:
        """Return the version that unpinned consumers use."""
        with _translate_errors(f"read the toolbox {self.name}"):
            version = (await self._client.toolboxes.get(self.name)).default_version
        if not version:
            raise FoundryError(f"Foundry reports no default version for the toolbox {self.name}.")
        return str(version)

    async def get_version(self, version: str) -> dict[str, Any]:
        """Return the definition of `version`."""
        with _translate_errors(f"read version {version} of {self.name}"):
            return (await self._client.toolboxes.get_version(self.name, version)).as_dict()

    async def list_versions(self) -> list[dict[str, Any]]:
        """Return the definitions of all versions, newest first."""
        with _translate_errors(f"list the versions of {self.name}"):
            versions = self._client.toolboxes.list_versions(self.name, order="desc")
            return [version.as_dict() async for version in versions]

    async def set_default_version(self, version: str) -> None:
        """Make `version` the default, unconditionally."""
        with _translate_errors(f"make version {version} the default"):
            await self._client.toolboxes.update(self.name, default_version=version, retry_total=0)

    async def create_version(self, definition: dict[str, Any]) -> str:
        """Create a version from `definition`, and return its name."""
        with _translate_errors(f"create a version of {self.name}"):
            created = await self._client.toolboxes.create_version(self.name, definition, retry_total=0)
        return str(created.version)

    async def get_connection(self, name_or_id: str) -> dict[str, Any]:
        """Return a connection's target, authentication type and audience. Its secrets are never requested."""
        name = name_or_id.rpartition("/")[2]
        with _translate_errors(f"read the connection {name}"):
            connection = (await self._client.connections.get(name)).as_dict()
        return {
            "target": remove_url_secrets(connection.get("target") or ""),
            "auth_type": (connection.get("credentials") or {}).get("type"),
            "audience": (connection.get("metadata") or {}).get("audience"),
        }

    async def compute_version_digest(self, version: str) -> str:
        """Return a digest of the tools, policies and skills of `version`, and of its current connections."""
        definition = await self.get_version(version)
        tools = [remove_tool_secrets(tool) for tool in definition.get("tools") or []]
        connections = {
            name: await self.get_connection(name) for name in sorted(set(_find_connection_names(tools)))
        }
        return "sha256:" + compute_digest(
            tools, definition.get("policies") or {}, definition.get("skills") or [], connections
        )


@asynccontextmanager
async def open_toolbox(toolbox: Toolbox) -> AsyncIterator[ToolboxClient]:
    """Yield a client. Raise `FoundryError` without the `foundry` extra, `PlanError` without a credential."""
    try:
        from azure.ai.projects.aio import AIProjectClient
        from azure.core.pipeline.policies import SansIOHTTPPolicy
    except ImportError:
        raise FoundryError(f"A toolbox needs {format_install_hint('foundry')}") from None

    token_cache = _TokenCache(toolbox.credential)

    # The SDK's bearer token policy rejects http, which a plan allows on loopback.
    class AuthenticationPolicy(SansIOHTTPPolicy[Any, Any]):
        async def on_request(self, request: Any) -> None:
            request.http_request.headers.update(await token_cache.get_headers())

    await token_cache.get_headers()  # Report a missing credential before any request.
    async with AIProjectClient(
        toolbox.project_endpoint.rstrip("/"),
        token_cache,  # type: ignore[arg-type]
        authentication_policy=AuthenticationPolicy(),
        permit_redirects=False,
        retry_total=3,
        retry_backoff_factor=0.3,
        connection_timeout=_REQUEST_TIMEOUT_SECONDS,
        read_timeout=_REQUEST_TIMEOUT_SECONDS,
    ) as client:
        yield ToolboxClient(client, toolbox.name)


class _TokenCache:
    """Caches the authentication header, because acquiring a token may start an `az` process."""

    def __init__(self, credential: Credential) -> None:
        self._credential = credential
        self._headers: dict[str, str] = {}
        self._expires_at = float("-inf")

    async def get_headers(self) -> dict[str, str]:
        if time.monotonic() > self._expires_at:
            self._headers = self._credential.build_headers(await self._credential.get_secret())
            self._expires_at = time.monotonic() + _TOKEN_CACHE_SECONDS
        return self._headers


def remove_tool_secrets(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a toolbox entry without credentials, so that rotating one changes no digest."""
    sanitized = {name: value for name, value in tool.items() if name != "authorization" and value is not None}
    if "headers" in sanitized:
        sanitized["headers"] = sorted(sanitized["headers"])
    if "server_url" in sanitized:
        sanitized["server_url"] = remove_url_secrets(sanitized["server_url"])
    return sanitized


def _find_connection_names(value: Any) -> Iterator[str]:
    """Search recursively, because search and OpenAPI tools nest their `project_connection_id`."""
    if isinstance(value, dict):
        if (name := value.get("project_connection_id")) and isinstance(name, str):
            yield name
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _find_connection_names(item)


@contextmanager
def _translate_errors(action: str) -> Iterator[None]:
    from azure.core.exceptions import AzureError

    try:
        yield
    except AzureError as error:
        status: int | None = getattr(error, "status_code", None)
        reason = redact(str(error).partition("\n")[0])[:300].rstrip(".") or "no response"
        hint = " The credential needs the role Foundry User on the project." if status in (401, 403) else ""
        status_text = f"HTTP {status}, " if status else ""
        raise FoundryError(f"Cannot {action}: {status_text}{reason}.{hint}", status) from None
