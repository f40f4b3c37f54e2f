"""Access to azd's environment, and clients for Microsoft Graph and Resource Manager."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import HTTPRedirectHandler, Request, build_opener

APP_DIRECTORY = Path(__file__).resolve().parents[2]
GRAPH = "https://graph.microsoft.com"
RESOURCE_MANAGER = "https://management.azure.com"
RETRY_DELAYS: tuple[float, ...] = (2, 4, 8, 16, 30, 30, 30, 30, 30)
"""In seconds. A new registration, or a new app's key, can take minutes to replicate."""
_TRANSIENT_STATUSES = (429, 500, 502, 503, 504)


class HookError(Exception):
    """Ends a hook. The message is printed, so it must contain no secret."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def run_hook(hook: Callable[[], None]) -> None:
    try:
        hook()
    except HookError as error:
        sys.exit(f"{error}\nIt is safe to run azd again.")


def get_setting(name: str, default: str = "") -> str:
    return os.environ.get(name, "").strip() or default


def require_setting(name: str) -> str:
    if not (value := get_setting(name)):
        raise HookError(f"{name} is not set. Run hooks through azd, `azd provision` first.")
    return value


def uses_entra() -> bool:
    return get_setting("TOOLCRIB_AUTH") == "entra"


def save_setting(name: str, value: str) -> None:
    """Store a value in azd's environment, which main.parameters.json reads."""
    if get_setting(name) == value:
        return
    environment_name = require_setting("AZURE_ENV_NAME")
    if _run_program("azd", "env", "set", name, value, "--environment", environment_name) is None:
        raise HookError(f"`azd env set {name} {value}` failed.")


def poll_with_backoff() -> Iterator[None]:
    """Yield once immediately, and once after each delay in RETRY_DELAYS."""
    yield
    for delay in RETRY_DELAYS:
        time.sleep(delay)
        yield


class ApiClient:
    def __init__(self, origin: str, prefix: str = "") -> None:
        self._origin = origin
        self._prefix = prefix

    def find(self, path: str) -> Any:
        """Return the object at `path`, or None for a 404."""
        try:
            return self.send("GET", path)
        except HookError as error:
            if error.status != 404:
                raise
            return None

    def list_all(self, path: str) -> list[Any]:
        """Return every item of a paginated collection, which may be 404 until a new object replicates."""
        base_url = self._origin + self._prefix
        items = []
        while True:
            page = self.send("GET", path, retry_statuses=[404])
            items += page["value"]
            next_url = page.get("@odata.nextLink") or page.get("nextLink")
            if not next_url:
                return items
            if not next_url.startswith(base_url + "/"):
                raise HookError(f"The next page of {base_url}{path} has another origin and was not read.")
            path = next_url.removeprefix(base_url)

    def send(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        headers: dict[str, str] | None = None,
        retry_statuses: Collection[int] = (),
        secret: str = "",
    ) -> Any:
        """Send an idempotent request. Transient statuses and `retry_statuses` are retried."""
        request = Request(
            self._origin + self._prefix + path,
            data=None if body is None else json.dumps(body).encode(),
            headers={"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
            | (headers or {}),
            method=method,
        )
        for delay in RETRY_DELAYS:
            try:
                return _send_once(request, secret)
            except HookError as error:
                if error.status not in (*_TRANSIENT_STATUSES, *retry_statuses):
                    raise
            time.sleep(delay)
        return _send_once(request, secret)

    @cached_property
    def _token(self) -> str:
        scope = f"{self._origin}/.default"
        tenant = get_setting("AZURE_TENANT_ID")
        for command, tenant_option, field in (
            (("azd", "auth", "token"), "--tenant-id", "token"),
            (("az", "account", "get-access-token"), "--tenant", "accessToken"),
        ):
            options = (tenant_option, tenant) if tenant else ()
            if output := _run_program(*command, "--scope", scope, "--output", "json", *options):
                return str(json.loads(output)[field])
        raise HookError(f"Could not get a token for {self._origin}. Run `azd auth login`.")


def create_graph_client() -> ApiClient:
    return ApiClient(GRAPH, "/v1.0")


def create_arm_client() -> ApiClient:
    return ApiClient(RESOURCE_MANAGER)


class _NoRedirectHandler(HTTPRedirectHandler):
    """urllib would forward the token to the redirect's target."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


def _send_once(request: Request, secret: str) -> Any:
    request_line = f"{request.method} {request.full_url}"
    try:
        with build_opener(_NoRedirectHandler).open(request, timeout=60) as response:
            return json.loads(response.read() or "null")
    except HTTPError as error:
        with error:
            response_body = error.read().decode(errors="replace")
        if secret:  # An error may quote the request.
            response_body = response_body.replace(secret, "***")
        raise HookError(f"{request_line} returned {error.code}: {response_body[:1000]}", error.code) from None
    except (OSError, HTTPException, ValueError) as error:
        raise HookError(f"{request_line} failed: {error}") from None


def _run_program(program: str, *arguments: str) -> str | None:
    """Return the program's stdout, or None if it is not installed or fails."""
    if not (path := shutil.which(program)):  # On Windows `az` is az.cmd, so PATHEXT must be searched.
        return None
    process = subprocess.run([path, *arguments], cwd=APP_DIRECTORY, stdout=subprocess.PIPE, text=True)
    return None if process.returncode else process.stdout
