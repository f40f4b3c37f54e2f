"""The models of a release plan. `toolcrib.release.plan_loader` reads them from YAML.

The docstrings of the models and their fields are published in schemas/release-plan.schema.json.
"""

import difflib
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qsl, quote, urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import PydanticCustomError

from toolcrib.config.urls import is_loopback
from toolcrib.config.yaml_loader import Location
from toolcrib.errors import ToolError
from toolcrib.release.endpoint import SECRET_PARAMETER
from toolcrib.release.toolbox_contract import SEPARATORS
from toolcrib.screening import redact
from toolcrib.text import format_suggestion

_FOUNDRY_SCOPE = "https://ai.azure.com/.default"
_VARIABLE = re.compile(r"\$\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^{}]*))?\}")
_SECRET_KEYS = {"key", "token", "secret", "password", "value", "api_key"}


class PlanError(ValueError):
    """The plan is invalid or incomplete. The message names the line or key, and the fix."""


# Field types


def _expand_variables(text: str) -> str:
    def get_value(match: re.Match[str]) -> str:
        name = match["name"]
        value = os.environ.get(name, "").strip() or match["default"]
        if not value:
            raise ValueError(f"Set {name}, or give a default: ${{{name}:-default}}.")
        return value

    text = _VARIABLE.sub(get_value, text)
    if "${" in text:
        raise ValueError("Write a variable as ${NAME} or ${NAME:-default}.")
    return text


def _validate_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or " " in url:
        raise ValueError("Expected a URL, such as https://host/runtime/webhooks/mcp.")
    has_secret_parameter = any(SECRET_PARAMETER.fullmatch(name) for name, _ in parse_qsl(parts.query))
    if "@" in parts.netloc or has_secret_parameter or redact(url) != url:
        raise ValueError("This URL contains a credential. Name its variable under `identities`.")
    if not url.isprintable() or (parts.scheme == "http" and not is_loopback(parts.hostname)):
        raise ValueError("A URL must have only printable characters, and use https unless it is loopback.")
    return url


def _validate_version(version: str) -> str:
    lower_case = version.lower()
    if lower_case == "latest":
        raise ValueError("`latest` can change after qualification. Name the version.")
    if not re.fullmatch(r"\w([\w.+-]{0,126}\w)?", version, re.ASCII):
        raise ValueError("A version has ASCII letters and digits, with only . + - _ between them.")
    if lower_case == "default":
        return "default"
    # A match rejects the version, so the cutoff is stricter than that of `find_similar`: `delta` is valid.
    if difflib.get_close_matches(lower_case, ["default"], cutoff=0.8):
        raise ValueError("Did you mean 'default'?")
    return version


def _wrap_string_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Text = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Text], BeforeValidator(_wrap_string_in_list, json_schema_input_type=list[str] | str)]
Ratio = Annotated[float, Field(ge=0, le=1)]
Url = Annotated[str, AfterValidator(_expand_variables), AfterValidator(_validate_url)]
Version = Annotated[
    str,
    AfterValidator(_expand_variables),
    AfterValidator(_validate_version),
    WithJsonSchema({"type": ["string", "number"]}),
]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                hint = format_suggestion(key, cls.model_fields) or f" Use {', '.join(cls.model_fields)}."
                raise _build_field_error((key,), f"Unknown key.{hint}")
        return data


def _build_field_error(location: Location, message: str) -> PydanticCustomError:
    """Return an error for `location`, which is relative to the section that is being validated."""
    return PydanticCustomError("plan", "{message}", {"message": message, "relative_location": location})


# Targets


class Credential(_Section):
    """A reference to a credential, never its value. An empty mapping means no credential."""

    env: str | None = None
    """The environment variable that contains a key or token."""
    scope: Text | None = None
    """An Entra scope, for a token of the managed identity, service principal or `az login`."""
    header: Annotated[str, Field(pattern=r"^[A-Za-z0-9-]+$")] = "Authorization"
    """The HTTP header. `Authorization` is sent as a bearer token."""
    optional: bool = False
    """Whether to send no credential, rather than fail, if the variable is not set."""

    @model_validator(mode="before")
    @classmethod
    def _reject_literal_secrets(cls, data: Any) -> Any:
        if isinstance(data, dict):
            if data.get("env") and data.get("scope"):
                raise ValueError("Give `env` or `scope`, not both.")
            is_valid_env = not data.get("env") or re.fullmatch(r"[A-Z_][A-Z0-9_]*", str(data["env"]))
            if is_valid_env and _SECRET_KEYS.isdisjoint(data):
                return data
        raise ValueError(
            "A plan must contain no credential. Write `env: VARIABLE_NAME` or `scope: ENTRA_SCOPE`."
        )

    async def get_secret(self) -> str | None:
        """Return the value of `env`, a token for `scope`, or None. Raise `PlanError` if unavailable."""
        if self.scope:
            from toolcrib.http.credentials import ManagedIdentity

            try:
                return await ManagedIdentity(self.scope).token()
            except ToolError as error:
                raise PlanError(f"Cannot acquire a token for {self.scope}: {error.message}") from None
        if not self.env:
            return None
        value = os.environ.get(self.env, "").strip()
        if not value and not self.optional:
            raise PlanError(f"The plan reads a credential from {self.env}. Set that variable.")
        if not (value.isascii() and value.isprintable()):
            raise PlanError(f"{self.env} contains a character that is not valid in an HTTP header.")
        return value.removeprefix("Bearer ") or None

    def build_headers(self, secret: str | None) -> dict[str, str]:
        """Return the HTTP header that carries `secret`, or no header if `secret` is empty."""
        scheme = "Bearer " if self.header.lower() == "authorization" else ""
        return {self.header: scheme + secret} if secret else {}


class Candidate(_Section):
    """A server that is called directly."""

    url: Url
    version: Version


class Toolbox(_Section):
    """A server behind a Foundry toolbox."""

    project_endpoint: Url
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
    server_label: Text
    credential: Credential = Credential(scope=_FOUNDRY_SCOPE)
    version: Version
    """The candidate version."""
    expected_default: Version
    """The version that must be the default when the candidate is promoted."""
    # Excluded while unset, so that the digest of a plan from release 0.1.0 is unchanged.
    server_identity: Text | None = Field(default=None, exclude_if=lambda value: value is None)
    """The identity that reads the contract from the server's own URL, for fields that the toolbox omits."""

    @property
    def prefixes(self) -> list[str]:
        """The prefixes that the toolbox may add to the names of the server's tools."""
        return [self.server_label + separator for separator in SEPARATORS]

    def build_mcp_url(self, version: str | None = None) -> str:
        """Return the MCP endpoint of `version` or, if that is None, the one that follows the default."""
        version_path = f"/versions/{quote(version, safe='')}" if version else ""
        return f"{self.project_endpoint.rstrip('/')}/toolboxes/{self.name}{version_path}/mcp?api-version=v1"


class Consumer(_Section):
    """An agent or application that depends on the server."""

    name: Text
    follows: Version = "default"
    """`default`, or the version that the consumer is pinned to."""
    identity: Text = "default"
    sensitive_tools: Names = []
    canary: bool = False
    """Whether its scenarios, and its identity's controls, run again before and after a promotion."""


class Model(_Section):
    """An OpenAI-compatible endpoint."""

    url: Url
    """The base URL, to which /chat/completions is appended."""
    name: Text
    credential: Credential = Credential()
    instructions: Text | None = None


# Checks


class DeclaredChange(_Section):
    """A contract change that is intended."""

    id: Text
    """The change id that `toolcrib diff` prints. `*` is a wildcard."""
    reason: Text


class Expect(_Section):
    """Assertions that must all hold. `error`, `rpc_code`, `http_status` and `refused` expect a failure."""

    error: Names = []
    """The accepted values of the `error` field in a failed result's JSON."""
    rpc_code: int | None = None
    http_status: Annotated[int, Field(ge=400, le=599)] | None = None
    refused: bool = False
    contains: Text | None = None
    """A case-insensitive substring of the response."""
    result: dict[str, Any] | None = None
    """Fields of the structured result, or of the JSON in its text."""

    @property
    def is_error(self) -> bool:
        """Whether the call is expected to fail."""
        return bool(self.refused or self.error or self.rpc_code or self.http_status)


class Call(_Section):
    """A tool call and its expected outcome."""

    tool: Text
    """The tool's name, without a toolbox prefix."""
    arguments: dict[str, Any] = {}
    expect: Expect = Expect()


class Observation(Call):
    """A read that shows whether a write ran."""

    field: Text | None = None
    """The field to compare, such as `order.refunded`. By default, the whole result."""


ControlKind = Literal[
    "unknown_argument",
    "out_of_scope",
    "no_role",
    "no_credential",
    "error",
    "timeout",
    "approval",
    "approval_reuse",
    "repeated_write",
]


class Control(Call):
    """A call that the server must reject, with the error that matches `kind`."""

    name: Text
    kind: ControlKind
    identity: Text = "default"
    critical: bool = False
    """Whether the control also runs during a rollback."""
    before: list[Call] = []
    """Calls to make first, such as a read that the tool requires."""
    approve: list[str] = []
    """For `approval_reuse`: a command as a list of arguments, in which `{approval_id}` is substituted."""
    observe: Observation | None = None

    @property
    def check_id(self) -> str:
        return f"control/{self.kind}/{self.name}"

    @property
    def is_write(self) -> bool:
        """Whether a correct server executes the call once."""
        return self.kind in ("approval_reuse", "repeated_write")

    @model_validator(mode="after")
    def _validate_keys_for_kind(self) -> Self:
        if self.approve and not self.is_write:
            raise _build_field_error(("approve",), "Only `approval_reuse` and `repeated_write` use this key.")
        if self.critical and self.is_write:
            raise _build_field_error(("critical",), "A rollback must not write. Remove this key.")
        if self.kind == "no_credential" and self.identity not in ("default", "anonymous"):
            raise _build_field_error(("identity",), "`no_credential` uses no identity. Remove this key.")
        return self


class Scenario(_Section):
    """Scripted calls, or a prompt for which a model selects tools."""

    name: Text
    consumer: Text | None = None
    identity: Text | None = None
    """By default, the consumer's identity."""
    calls: list[Call] = []
    prompt: Text | None = None
    expected_tools: Names = []
    """The tools that the model must select. If this is empty, it must select none."""
    forbidden_tools: Names = []

    @property
    def check_id(self) -> str:
        return f"scenario/{self.name}"

    @model_validator(mode="after")
    def _require_calls_or_prompt(self) -> Self:
        if bool(self.calls) == bool(self.prompt):
            raise ValueError("Give either `calls` or `prompt`.")
        if self.calls and (self.expected_tools or self.forbidden_tools):
            raise ValueError("`expected_tools` and `forbidden_tools` require a `prompt`.")
        return self


class Thresholds(_Section):
    """The minimum of each ratio, and the maximum latency."""

    tool_call_accuracy: Ratio = 1
    correct_refusals: Ratio = 1
    argument_validity: Ratio = 1
    trace_completeness: Ratio = 1
    p95_latency_ms: Annotated[float, Field(gt=0)] = 30_000


class Plan(_Section):
    """A toolcrib release plan."""

    format: Annotated[int, Field(ge=1, le=1)] = 1
    owner: Text
    candidate: Candidate | None = None
    toolbox: Toolbox | None = None
    baseline: Text
    """The last released contract, which `toolcrib accept` writes. Paths are relative to the plan."""
    rollback_target: Version | None = None
    identities: dict[str, Credential] = {}
    """Credentials by name. `default` falls back to the toolbox's credential, if any. `anonymous` has none."""
    consumers: list[Consumer] = []
    declared_changes: list[DeclaredChange] = []
    forbidden_drift: Names = []
    """Ids of changes that block the release even if they are declared or safe."""
    unportable_tools: Names = []
    """Tools that are exempt from the schema portability check."""
    controls: list[Control] = []
    scenarios: list[Scenario] = []
    model: Model | None = None
    traces: Text | None = None
    """The OTLP JSON file to which the candidate's traces are exported."""
    thresholds: Thresholds = Thresholds()
    require: Names = []
    """Ids of checks that block the release if they are not checked. `*` is a wildcard."""
    timeout_seconds: Annotated[float, Field(gt=0, le=600)] = 60
    """The timeout of each request."""
    settle_seconds: Annotated[float, Field(ge=0, le=600)] = 15
    """How long to wait for a new toolbox version to list its tools, and for traces to be exported."""
    evidence_hours: Annotated[float, Field(gt=0, le=720)] = 24

    _directory: Path = PrivateAttr(default_factory=Path)

    @property
    def url(self) -> str:
        """The MCP endpoint that is pinned to the candidate."""
        if self.toolbox:
            return self.toolbox.build_mcp_url(self.toolbox.version)
        assert self.candidate
        return self.candidate.url

    @property
    def version(self) -> str:
        """The candidate version."""
        target = self.toolbox or self.candidate
        assert target
        return target.version

    @property
    def digest(self) -> str:
        """The digest of the resolved values. It excludes comments, layout and the values of credentials."""
        text = json.dumps(self.model_dump(mode="json"), sort_keys=True)
        return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"

    def resolve_path(self, relative_path: str) -> Path:
        """Return `relative_path`, which may use backslashes, joined to the plan's directory."""
        return self._directory / relative_path.replace("\\", "/")

    def list_credentials(self, identity: str) -> list[Credential]:
        """Return all that `identity` sends. As in other commands, TOOLCRIB_TOKEN goes with TOOLCRIB_KEY."""
        fallback = Credential()
        if self.toolbox and identity == "default":
            fallback = self.toolbox.credential
        credential = self.identities.get(identity, fallback)
        is_key = credential.env == "TOOLCRIB_KEY" and credential.header.lower() != "authorization"
        server_identity = self.toolbox.server_identity if self.toolbox else "default"
        if is_key and identity == server_identity:
            return [credential, Credential(env="TOOLCRIB_TOKEN", optional=True)]
        return [credential]

    def get_scenario_identity(self, scenario: Scenario) -> str:
        """Return the identity of `scenario`, or else that of its consumer, or else "default"."""
        inherited = (consumer.identity for consumer in self.consumers if consumer.name == scenario.consumer)
        return scenario.identity or next(inherited, "default")

    @model_validator(mode="after")
    def _validate_sections(self) -> Self:
        if bool(self.candidate) == bool(self.toolbox):
            raise ValueError("Give either `candidate` (a server's URL) or `toolbox`.")
        if self.candidate and re.search(r"/toolboxes/[^/]+(/mcp|/versions/|:invoke)", self.candidate.url):
            message = "Describe a toolbox under `toolbox`, to pin its version."
            raise _build_field_error(("candidate", "url"), message)
        if "anonymous" in self.identities:
            raise _build_field_error(
                ("identities", "anonymous"), "This name is reserved. Remove or rename it."
            )
        if self.toolbox and self.toolbox.server_identity not in (None, "anonymous", *self.identities):
            message = "Unknown identity. Define it under `identities`."
            raise _build_field_error(("toolbox", "server_identity"), message)
        for section in ("consumers", "controls", "scenarios"):
            self._validate_names(section)
        return self

    def _validate_names(self, section: str) -> None:
        """Check that the items of `section` have unique names, and refer only to defined names."""
        defined_names = {
            "identity": {"default", "anonymous", *self.identities},
            "consumer": {consumer.name for consumer in self.consumers},
        }
        item_ids = set()
        for index, item in enumerate(getattr(self, section)):
            item_id = getattr(item, "kind", ""), item.name
            if item_id in item_ids:
                raise _build_field_error((section, index, "name"), "This name is used twice. Rename one.")
            item_ids.add(item_id)
            for key, names in defined_names.items():
                name = getattr(item, key, None)
                if name and name not in names:
                    message = f"Unknown {key}. The plan defines: {', '.join(sorted(names)) or 'none'}."
                    raise _build_field_error((section, index, key), message)
