"""Tools, resources and prompts as a suite declares them.

Definitions are immutable: a server works on copies that hold its own defaults. Type hints are read at
registration, so they may name classes further down the module.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from toolcrib.concurrency import Duration, to_seconds
from toolcrib.definitions import docstrings, returns
from toolcrib.definitions.callee import Callee, unwrap_partial
from toolcrib.definitions.notices import FALLBACK_FIELD, UNTRUSTED_FIELD
from toolcrib.definitions.options import (
    DEFAULT_DUPLICATE_WINDOW,
    Approval,
    Cache,
    Check,
    Effect,
    ErrorMap,
    Fallback,
    LastGood,
    RateLimit,
    ReadFirst,
    Reconcile,
    Untrusted,
)
from toolcrib.definitions.parameters import Parameters
from toolcrib.definitions.scope import Dependency, digest_scope_types, find_scope
from toolcrib.definitions.uri_templates import UriTemplate
from toolcrib.schema.canonical import canonicalize, compute_digest

DEFAULT_TIMEOUT = 30
DEFAULT_MAX_RESULT_BYTES = 100_000
DEFAULT_MAX_BINARY_BYTES = 5_000_000
_NON_BINDING_CONTROLS = ("duplicate_window", "open_to_tenant")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Definition:
    """`Suite.tool` documents the fields that authors set."""

    kind: ClassVar[str]

    function: Callable[..., Any]
    name: str
    suite: str
    explicit_description: str | None = None
    title: str | None = None
    meta: Mapping[str, Any] | None = None
    roles: Sequence[str] = ()
    open_to_tenant: bool = False
    explicit_timeout: Duration | None = None
    default_timeout: float = DEFAULT_TIMEOUT
    errors: ErrorMap = field(default_factory=dict)
    max_result_bytes: int = DEFAULT_MAX_RESULT_BYTES
    max_binary_bytes: int = DEFAULT_MAX_BINARY_BYTES
    returns_secrets: bool = False
    untrusted: bool | Untrusted = False
    local_names: Mapping[str, Any] | None = None
    """The scope that the function was defined in, when that is not a module."""
    builtin_output_type: Any = None
    """For the library's own definitions, whose functions return a finished `Result`: the published type."""

    def __str__(self) -> str:
        module = getattr(self.function, "__module__", self.suite)
        return f"{self.kind} {self.name!r} ({module}.{getattr(self.function, '__qualname__', self.name)})"

    @cached_property
    def description(self) -> str:
        return (self.explicit_description or self._docstring[0]).strip()

    @cached_property
    def timeout(self) -> float:
        if self.explicit_timeout is None:
            return self.default_timeout
        return to_seconds(self.explicit_timeout)

    @property
    def response_timeout(self) -> float:
        """How long a client's call may take."""
        return self.timeout

    @property
    def is_builtin(self) -> bool:
        return self.builtin_output_type is not None

    @cached_property
    def callee(self) -> Callee:
        return Callee(self.function, self.local_names)

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters.from_signature(self.callee.declared.values(), self.callee.hints, self._docstring[1])

    @cached_property
    def returns(self) -> returns.Returns:
        raise NotImplementedError

    @cached_property
    def untrusted_options(self) -> Untrusted | None:
        if self.untrusted is True:
            return Untrusted()
        return self.untrusted or None

    @property
    def controls(self) -> dict[str, Any]:
        """The safeguards that are part of the contract. Clients see them under `_meta.toolcrib`."""
        controls = {
            "roles": sorted(self.roles),
            "open_to_tenant": self.open_to_tenant,
            "returns_secrets": self.returns_secrets,
            "untrusted": self.untrusted_options and self.untrusted_options.on_instructions,
        }
        return {name: value for name, value in controls.items() if value}

    @cached_property
    def _docstring(self) -> tuple[str, dict[str, str]]:
        return docstrings.parse_docstring(unwrap_partial(self.function).__doc__)

    @property
    def _return_hint(self) -> Any:
        return self.builtin_output_type or self.callee.hints.get("return", Any)


class RequiredRead(NamedTuple):
    """A `ReadFirst` whose tool has been resolved. `same` maps the write's arguments to the read's."""

    tool_name: str
    same: dict[str, str]
    within_seconds: float


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Tool(Definition):
    """A function that a model calls."""

    kind = "tool"
    is_searchable: ClassVar[bool] = True
    """False for tool search's own tools."""
    requires_same_action: ClassVar[bool] = True
    """False for an imported tool, whose action is by default the arguments that were sent."""

    effect: Effect
    approval: Approval | None = None
    checks: Sequence[Check] = ()
    result_checks: Sequence[Check] = ()
    read_first: ReadFirst | None = None
    same_action: Sequence[str] | None = None
    duplicate_window: Duration | None = None
    require_key: bool = False
    reconcile: Reconcile | None = None
    background: bool = False
    retries: int | None = None
    fallbacks: Sequence[Fallback] = ()
    cache: Cache | None = None
    rate_limit: RateLimit | None = None
    pinned: bool = False
    search_text: str = ""
    target: Mapping[str, Any] | None = None
    """For an imported tool: its URL and fixed arguments. An approval holds only for those."""
    required_read: RequiredRead | None = None
    """Set by the server, from `read_first`."""

    @property
    def response_timeout(self) -> float:
        return DEFAULT_TIMEOUT if self.background else self.timeout

    @cached_property
    def returns(self) -> returns.Returns:
        return returns.build_tool_returns(self._return_hint).declare_notices(self.notice_fields)

    @property
    def notice_fields(self) -> list[str]:
        """The notices that this tool's options can add to its structured content."""
        options = {FALLBACK_FIELD: self.fallbacks, UNTRUSTED_FIELD: self.untrusted}
        return [field for field, option in options.items() if option]

    @property
    def has_decimals(self) -> bool:
        """Whether its arguments must be parsed so that numbers keep their digits."""
        return self.parameters.has_decimals

    @property
    def uses_transactions(self) -> bool:
        """Whether its calls leave claims or approvals in the store, or need read receipts from it."""
        return bool(self.effect == "write" or self.approval or self.read_first)

    @cached_property
    def action_arguments(self) -> list[str]:
        """The published names of the arguments that make two calls the same action."""
        names = self.callee.declared if self.same_action is None else self.same_action
        return sorted(self.parameters.select_parameters(names).schema["properties"])

    @cached_property
    def duplicate_window_seconds(self) -> float:
        if self.duplicate_window is None:
            return DEFAULT_DUPLICATE_WINDOW
        return to_seconds(self.duplicate_window)

    @cached_property
    def scope(self) -> dict[str, Dependency]:
        """The scope values of the function and its hooks, by name."""
        hooks = [*self.fallback_hooks, *self.check_hooks, *self.result_check_hooks, self.reconcile_hook]
        return find_scope([self.callee, *filter(None, hooks)])

    @property
    def depends_on_scope(self) -> bool:
        """Whether one call leaves a claim, an approval or a result that a later call can match."""
        return bool(self.effect == "write" or self.approval or self.cache or self.last_good)

    @cached_property
    def check_hooks(self) -> list[Callee]:
        return [Callee(check, self.local_names) for check in self.checks]

    @cached_property
    def result_check_hooks(self) -> list[Callee]:
        return [Callee(check, self.local_names) for check in self.result_checks]

    @cached_property
    def fallback_hooks(self) -> list[Callee]:
        return [Callee(each, self.local_names) for each in self.fallbacks if not isinstance(each, LastGood)]

    @property
    def last_good(self) -> LastGood | None:
        return next((each for each in self.fallbacks if isinstance(each, LastGood)), None)

    @cached_property
    def reconcile_hook(self) -> Callee | None:
        return Callee(self.reconcile, self.local_names) if self.reconcile else None

    @property
    def controls(self) -> dict[str, Any]:
        scope = self.scope if self.depends_on_scope or self.background else {}
        window = self.duplicate_window_seconds
        optional = {
            "scope": sorted(scope) or None,
            "scope_types": digest_scope_types(scope[name] for name in sorted(scope)) if scope else None,
            "duplicate_window": None if window == DEFAULT_DUPLICATE_WINDOW else window,
            "approval": self.approval and self.approval.role,
            "same_action": self.action_arguments if self.effect == "write" else None,
            "background": self.background or None,
            "require_key": self.require_key or None,
            "read_first": self.required_read and self.required_read.tool_name,
        }
        present = {name: value for name, value in optional.items() if value is not None}
        return {"effect": self.effect} | super().controls | present

    @cached_property
    def output_digest(self) -> str:
        return compute_digest(self.returns.schema)

    @cached_property
    def binding_controls(self) -> list[dict[str, Any]]:
        """The controls that an approval or a task is stored with, then older forms that it may have.

        Release 0.1.0 had no `scope` and let `same_action` default to every argument. Declaring them is an
        upgrade step, which must not void stored work.
        """
        current = {name: value for name, value in self.controls.items() if name not in _NON_BINDING_CONTROLS}
        unscoped = {name: value for name, value in current.items() if name not in ("scope", "scope_types")}
        forms = [current, unscoped]
        if self.effect == "write":
            forms.append(unscoped | {"same_action": sorted(self.parameters.schema["properties"])})
        return forms

    @cached_property
    def contract_digests(self) -> list[str]:
        """Of all that an approver's decision relied on, for each of `binding_controls`."""
        parts = (self.name, self.description, self.parameters.published, self.output_digest)
        digests = [compute_digest(*parts, controls) for controls in self.binding_controls]
        if self.target is not None:  # Release 0.1.0 did not record it.
            digests.insert(0, compute_digest(*parts, self.binding_controls[0], canonicalize(self.target)))
        return digests

    @property
    def contract_digest(self) -> str:
        return self.contract_digests[0]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Resource(Definition):
    """A function that a client reads by URI."""

    kind = "resource"

    uri: str
    explicit_mime_type: str | None = None

    @cached_property
    def template(self) -> UriTemplate:
        return UriTemplate(self.uri)

    @cached_property
    def returns(self) -> returns.Returns:
        return returns.build_resource_returns(self._return_hint)

    @property
    def mime_type(self) -> str:
        """Never absent: the TypeScript client rejects the null that the extension would send."""
        if self.explicit_mime_type:
            return self.explicit_mime_type
        return_type = returns.get_plain_type(self._return_hint)
        if return_type is bytes:
            return "application/octet-stream"
        if return_type is str or self.untrusted:  # Delimited content is no longer JSON.
            return "text/plain"
        return "application/json"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Prompt(Definition):
    """A function that returns messages for a user to send."""

    kind = "prompt"

    @cached_property
    def returns(self) -> returns.Returns:
        return returns.build_prompt_returns()
