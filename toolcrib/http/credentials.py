"""Credentials for requests to other services. Creating one does no I/O and imports no SDK."""

import asyncio
import logging
import os
import re
import shutil
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

from cachetools import FIFOCache

from toolcrib.auth.claims import get_app_id
from toolcrib.concurrency import SingleFlight
from toolcrib.config.extras import format_install_hint
from toolcrib.config.settings import Settings, SettingsError
from toolcrib.context import current_context
from toolcrib.errors import DefinitionError, ToolError
from toolcrib.screening.known_secrets import register_secret

if TYPE_CHECKING:
    from azure.core.credentials import AccessToken
    from azure.core.credentials_async import AsyncTokenCredential

MAX_CACHED_TOKENS = 1024
RENEWAL_MARGIN_SECONDS = 120
"""A token that expires within this time is renewed."""
TIMEOUT_SECONDS = 30

_FEDERATED_IDENTITY = "OVERRIDE_USE_MI_FIC_ASSERTION_CLIENTID"
_CLIENT_SECRET = "TOOLCRIB_CLIENT_SECRET"
_CONFIGURATION_HINT = "Do not retry. Tell the user that the server's owner must fix this."
# Entra's error codes for missing consent, and for a second factor or policy that only the user can satisfy.
_INTERACTION_REQUIRED = re.compile(r"AADSTS(65001|65004|90094|50076|50079|50158)\b")
_USER_TOKEN_EXPIRED = re.compile(r"AADSTS(500133|50173)\b")

logger = logging.getLogger("toolcrib.identity")


class ManagedIdentity:
    """The app's own identity. Outside Azure, that is a service principal or the Azure CLI's login.

    Args:
        scope: The resource to request tokens for, with or without "/.default".
        client_id: The client id of a user-assigned identity. By default, the setting AZURE_CLIENT_ID.
    """

    def __init__(self, scope: str, client_id: str | None = None) -> None:
        # An app's token is always for a whole resource.
        self.scope = scope if scope.endswith("/.default") else f"{scope.rstrip('/')}/.default"
        self.client_id = client_id
        self._tokens = _TokenCache(self.scope)

    async def token(self) -> str:
        """Return a cached or new access token. Raises ToolError if none can be obtained."""
        return await self._tokens.get("", self._fetch_token)

    async def headers(self) -> dict[str, str]:
        """Return the Authorization header with `token()`."""
        return {"Authorization": f"Bearer {await self.token()}"}

    async def _fetch_token(self) -> AccessToken:
        async with build_azure_credential(self.client_id) as credential:
            return await credential.get_token(self.scope)


class OnBehalfOf:
    """The signed-in user's identity. Their token is exchanged for another, and never forwarded.

    Args:
        scope: The scopes to request, separated by spaces.
    """

    def __init__(self, scope: str) -> None:
        self.scope = scope
        self._tokens = _TokenCache(scope)
        self._federated_identities: dict[str, ManagedIdentity] = {}

    async def token(self) -> str:
        """Return an access token for the user of the current call.

        Raises:
            ToolError: FORBIDDEN if the call has no user's token, CONSENT_REQUIRED if the user has not
                consented, UNAUTHENTICATED if their session has ended, and otherwise UNAVAILABLE.
        """
        context = current_context.get()
        if context is None or context.token is None or not context.caller.is_person:
            raise ToolError(
                "FORBIDDEN",
                "This acts on behalf of a signed-in user, and the call has no user's token.",
                hint="Do not retry. It cannot work with a key, as an app, or in the background.",
                no_effect=True,
            )
        exchange = partial(self._exchange_token, context.token, context.resources.get(Settings))
        return await self._tokens.get(context.token, exchange)

    async def headers(self) -> dict[str, str]:
        """Return the Authorization header with `token()`."""
        return {"Authorization": f"Bearer {await self.token()}"}

    async def _exchange_token(self, user_token: str, settings: Settings) -> AccessToken:
        entra = settings.entra
        if entra is None:
            raise SettingsError("OnBehalfOf needs TOOLCRIB_AUTH=entra.")
        client_id = get_app_id(entra.audiences)
        if client_id is None:
            raise SettingsError("OnBehalfOf needs the app's client id in TOOLCRIB_AUDIENCE.")
        async with _import_sdk().OnBehalfOfCredential(
            entra.tenant_id,
            client_id,
            user_assertion=user_token,
            authority=urlsplit(entra.issuer).netloc,
            retry_total=2,
            **await self._get_client_authentication(),
        ) as credential:
            token: AccessToken = await credential.get_token(*self.scope.split())
            return token

    async def _get_client_authentication(self) -> dict[str, Any]:
        """Return the SDK options with which the app authenticates itself to Entra."""
        if secret := _get_setting(_CLIENT_SECRET):
            return {"client_secret": secret}
        if not _has_managed_identity():
            raise SettingsError(f"OnBehalfOf needs a managed identity, or {_CLIENT_SECRET} outside Azure.")
        client_id = _get_setting(_FEDERATED_IDENTITY)
        if client_id not in self._federated_identities:
            self._federated_identities[client_id] = ManagedIdentity("api://AzureADTokenExchange", client_id)
        # The SDK's callback cannot await, so the assertion is fetched first.
        assertion = await self._federated_identities[client_id].token()
        return {"client_assertion_func": lambda: assertion}


class ApiKey:
    """A key from an app setting, sent as `header: [scheme] key`.

    Args:
        setting: The name of the setting, which is read for each request.
        header: The name of the request header.
        scheme: A prefix of the header's value, such as "Bearer".

    Raises:
        DefinitionError: `setting` is not a valid setting name.
    """

    def __init__(self, setting: str, header: str = "X-API-Key", *, scheme: str = "") -> None:
        if not re.fullmatch(r"[A-Za-z_][\w.:]*", setting):
            raise DefinitionError("ApiKey takes the name of a setting, such as CRM_KEY, not the key itself.")
        self.setting = setting
        self.header = header
        self.scheme = scheme.strip()

    async def headers(self) -> dict[str, str]:
        """Return the header with the key. Raises ToolError if the setting is missing or invalid."""
        # The process's variable comes first, so that a key which the app rotates there takes effect.
        key = os.environ.get(self.setting, "").strip() or _get_setting(self.setting)
        if not key:
            raise _build_configuration_error(f"The setting {self.setting} is missing or empty.")
        if key.startswith("@Microsoft.KeyVault("):
            raise _build_configuration_error(
                f"The setting {self.setting} is a Key Vault reference that did not resolve."
            )
        if not (key.isascii() and key.isprintable()):
            raise _build_configuration_error(
                f"The setting {self.setting} contains a character that is invalid in a header."
            )
        register_secret(key)  # A back end may echo it.
        return {self.header: f"{self.scheme} {key}".lstrip()}


def build_azure_credential(client_id: str | None = None) -> AsyncTokenCredential:
    """Return a new async credential for Azure's SDKs, which the caller must close. Raises SettingsError.

    `os.environ` selects the type, because the SDK reads its endpoint from there. There is no chain of
    fallbacks, so no metadata address is ever probed.
    """
    sdk = _import_sdk()
    if _has_managed_identity():
        credential = sdk.ManagedIdentityCredential(
            client_id=client_id or _get_setting("AZURE_CLIENT_ID") or None
        )
    elif _has_variables("AZURE_TENANT_ID", "AZURE_CLIENT_ID") and (
        _has_variables("AZURE_CLIENT_SECRET") or _has_variables("AZURE_CLIENT_CERTIFICATE_PATH")
    ):
        credential = sdk.EnvironmentCredential()
    elif shutil.which("az"):
        credential = sdk.AzureCliCredential()
    else:
        raise SettingsError(
            "There is no Azure identity here. Give the app a managed identity; or set AZURE_TENANT_ID, "
            "AZURE_CLIENT_ID and AZURE_CLIENT_SECRET; or install the Azure CLI and run `az login`."
        )
    return cast("AsyncTokenCredential", credential)


class _TokenCache:
    """Caches tokens until shortly before they expire. Concurrent calls for one `owner` share a request."""

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self._cache: FIFOCache[str, AccessToken] = FIFOCache(MAX_CACHED_TOKENS)
        self._renewals: SingleFlight[str, str] = SingleFlight()

    async def get(self, owner: str, fetch: Callable[[], Awaitable[AccessToken]]) -> str:
        cached = self._cache.get(owner)
        if cached and time.time() < cached.expires_on - RENEWAL_MARGIN_SECONDS:
            return cached.token
        return await self._renewals.run(owner, lambda: self._renew_token(owner, fetch))

    async def _renew_token(self, owner: str, fetch: Callable[[], Awaitable[AccessToken]]) -> str:
        try:
            await asyncio.to_thread(_import_sdk)  # Its first import is too slow for the event loop.
            async with asyncio.timeout(TIMEOUT_SECONDS):
                token = await fetch()
        except ToolError:
            raise
        except SettingsError as error:
            raise _build_configuration_error(str(error)) from None
        except Exception as error:
            logger.warning("Cannot get a token for %s: %r", self._scope, error)
            raise _to_tool_error(self._scope, error, for_user=bool(owner)) from None
        self._cache[owner] = token
        return token.token


def _to_tool_error(scope: str, error: Exception, *, for_user: bool) -> ToolError:
    """Convert an SDK exception. Only Entra's error code reaches the client; the text is only logged."""
    error_code = re.search(r"AADSTS\d+", str(error))
    if error_code is None or (getattr(error, "status_code", None) or 0) >= 429:
        return ToolError("UNAVAILABLE", f"The server could not get a token for {scope}.", no_effect=True)
    if for_user and _INTERACTION_REQUIRED.match(error_code[0]):
        message = f"The user or an administrator must first allow access to {scope} ({error_code[0]})."
        return ToolError("CONSENT_REQUIRED", message, details={"scope": scope}, no_effect=True)
    if for_user and _USER_TOKEN_EXPIRED.match(error_code[0]):
        return ToolError(
            "UNAUTHENTICATED", f"The user's sign-in has ended ({error_code[0]}).", no_effect=True
        )
    return _build_configuration_error(f"Entra refused the server a token for {scope} ({error_code[0]}).")


def _build_configuration_error(message: str) -> ToolError:
    return ToolError("UNAVAILABLE", message, hint=_CONFIGURATION_HINT, retryable=False, no_effect=True)


def _has_managed_identity() -> bool:
    """App Service, Functions and Container Apps; Azure Arc; Cloud Shell; a Kubernetes workload identity."""
    return (
        _has_variables("IDENTITY_ENDPOINT", "IDENTITY_HEADER")
        or _has_variables("IDENTITY_ENDPOINT", "IMDS_ENDPOINT")
        or _has_variables("MSI_ENDPOINT")
        or _has_variables("AZURE_FEDERATED_TOKEN_FILE", "AZURE_TENANT_ID", "AZURE_AUTHORITY_HOST")
    )


def _get_setting(name: str) -> str:
    """Return a variable of the app that runs the current call, or else of the process, or ""."""
    context = current_context.get()
    if context and (value := context.resources.get(Settings).environment.get(name, "").strip()):
        return value
    # An app may set variables after its settings were loaded.
    return os.environ.get(name, "").strip()


def _has_variables(*names: str) -> bool:
    return all(os.environ.get(name) for name in names)


def _import_sdk() -> Any:
    try:
        from azure.identity import aio
    except ImportError:
        raise SettingsError(f"Azure credentials need {format_install_hint('azure')}") from None
    return aio
