"""An app's settings, from its environment and host.json. docs/settings.md describes each."""

import math
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, urlsplit

from toolcrib.config.files import AppFileError
from toolcrib.config.host import DEFAULT_FUNCTION_TIMEOUT_SECONDS, HostConfig, load_host_config
from toolcrib.config.urls import is_loopback_http_url

MCP_PATH = "/runtime/webhooks/mcp"
AZURE_STATE = "azure"
BASE_ROLE = "toolcrib.use"
"""The app role for callers who need no other role. Provisioning creates it."""

_DEFAULT_STATE_PATH = ".toolcrib/state.db"
_DEFAULT_EMBEDDING_MODEL = "Xenova/all-MiniLM-L6-v2"
_VECTORS_FILE_NAME = "tool-vectors.npz"
_CAPTURE_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_LEASE_SECONDS_WITHOUT_TIMEOUT = 24 * 3600


class SettingsError(ValueError):
    """A setting is invalid. The message names the setting and the fix."""


@dataclass(frozen=True, kw_only=True)
class Entra:
    """Which Entra tokens the app accepts."""

    tenant_id: str
    audiences: tuple[str, ...]
    allowed_clients: frozenset[str]
    issuer: str


@dataclass(frozen=True, kw_only=True)
class Hybrid:
    """The source of embeddings for hybrid tool search."""

    model: Path | str
    """A directory or a Hugging Face model name; with `endpoint`, a deployment name."""
    endpoint: str | None
    vectors: Path
    """The file of precomputed tool vectors."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """An app's validated settings. `load_settings` reads them."""

    entra: Entra | None = None
    """None if callers authenticate with a key."""
    key_roles: frozenset[str] = frozenset()
    open_to_tenant: bool = False
    """Under Entra, whether a token with no role may use the definitions that declare no `roles`."""
    state: str = _DEFAULT_STATE_PATH
    """"azure", or the path of a SQLite file."""
    release: str = ""
    """Distinguishes versions of one app that share a store."""
    dev: bool = False
    is_open: bool = False
    """Deployed with an anonymous webhook and no Entra, so that nothing authenticates a caller."""
    lease_seconds: float = DEFAULT_FUNCTION_TIMEOUT_SECONDS
    """How long a write may run: `functionTimeout`, or 24 hours if that is unlimited."""
    approvals_url: str = "http://localhost:7071/api/approvals"
    on_azure: bool = False
    server_name: str = "toolcrib"
    server_version: str | None = None
    captures_content: bool = False
    """Whether spans include arguments and results."""
    hybrid: Hybrid | None = None
    """None if tool search uses keywords only."""
    host: HostConfig = field(default_factory=HostConfig)
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    """For components that read their own variables, such as AzureWebJobsStorage."""

    def build_approval_url(self, approval_id: str) -> str:
        """Return the URL at which a person decides the approval request."""
        page_url = f"{self.approvals_url}/{approval_id}"
        if self.entra is None:
            return page_url
        # The platform sends an unauthenticated browser a bare 401, so the link goes through sign-in.
        parts = urlsplit(page_url)
        return f"{parts.scheme}://{parts.netloc}/.auth/login/aad?post_login_redirect_uri={quote(parts.path)}"


def load_settings(environment: Mapping[str, str] | None = None, directory: Path | None = None) -> Settings:
    """Read the settings from `environment` and from host.json in `directory`.

    Raises SettingsError for an invalid value or an unsafe combination.
    """
    environment = dict(os.environ if environment is None else environment)
    directory = directory or _find_app_directory(environment)
    try:
        host = load_host_config(directory, environment)
    except AppFileError as error:
        raise SettingsError(str(error)) from None
    on_azure = bool(environment.get("WEBSITE_INSTANCE_ID") or environment.get("WEBSITE_SITE_NAME"))
    entra = _parse_entra(environment)
    dev = _get_variable(environment, "TOOLCRIB_DEV").lower() not in ("", "0", "false")
    if dev and on_azure:
        raise SettingsError("TOOLCRIB_DEV gives every caller every role. Remove it from the app's settings.")
    lease_seconds = host.function_timeout_seconds
    if math.isinf(lease_seconds):
        lease_seconds = _LEASE_SECONDS_WITHOUT_TIMEOUT
    return Settings(
        entra=entra,
        key_roles=frozenset(_parse_list(environment, "TOOLCRIB_KEY_ROLES")),
        open_to_tenant=_parse_boolean(environment, "TOOLCRIB_OPEN_TO_TENANT"),
        state=_parse_state(environment, directory, on_azure),
        release=_parse_release(environment),
        dev=dev,
        is_open=on_azure and entra is None and host.mcp.is_anonymous,
        lease_seconds=lease_seconds,
        approvals_url=_build_approvals_url(environment, host.route_prefix),
        on_azure=on_azure,
        server_name=host.mcp.server_name or Settings.server_name,
        server_version=host.mcp.server_version,
        captures_content=_get_variable(environment, _CAPTURE_CONTENT_VARIABLE).lower() == "true",
        hybrid=_parse_hybrid(environment, directory),
        host=host,
        environment=environment,
    )


def _find_app_directory(environment: Mapping[str, str]) -> Path:
    if script_path := getattr(sys.modules.get("function_app"), "__file__", None):
        return Path(script_path).resolve().parent
    # Windows stores variable names in upper case.
    script_root = environment.get("AzureWebJobsScriptRoot") or environment.get("AZUREWEBJOBSSCRIPTROOT")
    return Path(script_root) if script_root else Path.cwd()


def _parse_entra(environment: Mapping[str, str]) -> Entra | None:
    mode = _get_variable(environment, "TOOLCRIB_AUTH").lower() or "key"
    if mode == "key":
        return None
    if mode != "entra":
        raise SettingsError(f"TOOLCRIB_AUTH is {mode!r}. Set it to key or entra.")
    required_names = ("TOOLCRIB_TENANT_ID", "TOOLCRIB_AUDIENCE", "TOOLCRIB_ALLOWED_CLIENTS")
    if missing_names := [name for name in required_names if not _parse_list(environment, name)]:
        raise SettingsError(f"TOOLCRIB_AUTH=entra needs {' and '.join(missing_names)}.")
    tenant_ids, audiences, client_ids = (_parse_list(environment, name) for name in required_names)
    tenant_id = tenant_ids[0].lower()
    is_multi_tenant = len(tenant_ids) > 1 or tenant_id in ("common", "organizations")
    if is_multi_tenant or not re.fullmatch(r"[\w-]+", tenant_id):
        raise SettingsError("TOOLCRIB_TENANT_ID must be one tenant's id, as Entra shows it under Overview.")
    issuer = _get_variable(environment, "TOOLCRIB_ISSUER")
    if issuer and not issuer.startswith("https://") and not is_loopback_http_url(issuer):
        raise SettingsError("TOOLCRIB_ISSUER must be an https URL, unless its host is a loopback address.")
    return Entra(
        tenant_id=tenant_id,
        audiences=tuple(audiences),
        allowed_clients=frozenset(client_id.lower() for client_id in client_ids),
        issuer=issuer or f"https://login.microsoftonline.com/{tenant_id}/v2.0",
    )


def _parse_state(environment: Mapping[str, str], directory: Path, on_azure: bool) -> str:
    value = _get_variable(environment, "TOOLCRIB_STATE")
    if value.lower() == AZURE_STATE or (on_azure and not value):
        return AZURE_STATE
    if on_azure:
        raise SettingsError("Azure instances share no disk, so SQLite cannot work. Remove TOOLCRIB_STATE.")
    if "://" in value or "accountkey=" in value.lower() or value == ":memory:":
        raise SettingsError("TOOLCRIB_STATE must be a file path, or `azure` to use AzureWebJobsStorage.")
    return str(directory / Path(value or _DEFAULT_STATE_PATH).expanduser())


def _parse_hybrid(environment: Mapping[str, str], directory: Path) -> Hybrid | None:
    mode = _get_variable(environment, "TOOLCRIB_SEARCH").lower() or "keyword"
    if mode == "keyword":
        return None
    if mode != "hybrid":
        raise SettingsError(f"TOOLCRIB_SEARCH is {mode!r}. Set it to keyword or hybrid.")
    model = _get_variable(environment, "TOOLCRIB_EMBEDDING_MODEL")
    endpoint = _get_variable(environment, "TOOLCRIB_EMBEDDING_ENDPOINT")
    vectors_path = directory / _VECTORS_FILE_NAME
    if endpoint:
        _validate_embedding_endpoint(endpoint)
        if not model:
            raise SettingsError("Set TOOLCRIB_EMBEDDING_MODEL to the name of the endpoint's deployment.")
        return Hybrid(model=model, endpoint=endpoint, vectors=vectors_path)
    if model and (model_directory := directory / Path(model).expanduser()).is_dir():
        return Hybrid(model=model_directory, endpoint=None, vectors=vectors_path)
    if model and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        raise SettingsError(
            f"TOOLCRIB_EMBEDDING_MODEL must be a directory or a Hugging Face owner/name; got {model!r}."
        )
    return Hybrid(model=model or _DEFAULT_EMBEDDING_MODEL, endpoint=None, vectors=vectors_path)


def _validate_embedding_endpoint(endpoint: str) -> None:
    is_secure = endpoint.startswith("https://") or is_loopback_http_url(endpoint)
    if not is_secure or not re.fullmatch(r"https?://([\w.-]+|\[[\w:]+\])(:\d+)?(/[\w./-]*)?", endpoint):
        raise SettingsError("Write TOOLCRIB_EMBEDDING_ENDPOINT like https://NAME.openai.azure.com.")


def _parse_release(environment: Mapping[str, str]) -> str:
    name = _get_variable(environment, "TOOLCRIB_RELEASE")
    if not re.fullmatch(r"[A-Za-z0-9]{0,12}", name):
        raise SettingsError("TOOLCRIB_RELEASE takes up to 12 letters and digits, since it names a queue.")
    return name.lower()


def _build_approvals_url(environment: Mapping[str, str], route_prefix: str) -> str:
    """Use settings only, because a request's Host header could send an approver to another site."""
    base_url = _get_variable(environment, "TOOLCRIB_PUBLIC_URL")
    if not base_url:
        authority = environment.get("WEBSITE_HOSTNAME") or "localhost:7071"
        base_url = f"http://{authority}"
        if not is_loopback_http_url(base_url):
            base_url = f"https://{authority}"
    elif not re.fullmatch(r"https?://[^/?#\s]+/?", base_url):
        raise SettingsError(
            "TOOLCRIB_PUBLIC_URL must be the app's URL with no path, such as https://tools.example.com."
        )
    return "/".join(filter(None, [base_url.rstrip("/"), route_prefix, "approvals"]))


def _parse_boolean(environment: Mapping[str, str], name: str) -> bool:
    value = _get_variable(environment, name).lower()
    if value not in ("", "true", "false"):
        raise SettingsError(f"{name} is {value!r}. Set it to true or false.")
    return value == "true"


def _parse_list(environment: Mapping[str, str], name: str) -> list[str]:
    """Accept items separated by commas, semicolons or spaces, or a JSON array."""
    return re.findall(r"[^\s,;\[\]\"']+", environment.get(name, ""))


def _get_variable(environment: Mapping[str, str], name: str) -> str:
    return environment.get(name, "").strip()
