"""The options that authors pass to a decorator, and the types of their hooks."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from math import inf
from typing import Any, Literal, TypedDict

from toolcrib.concurrency import Duration, to_seconds
from toolcrib.errors import DefinitionError, ToolError

DEFAULT_DUPLICATE_WINDOW = 24 * 3600
MAX_DUPLICATE_WINDOW = 3650 * 86400

Effect = Literal["read", "idempotent", "write"]
"""What a tool does: nothing but read, a change that is safe to repeat, or a change that is not."""

type Check = Callable[..., bool | str | Awaitable[bool | str | None] | None]
"""A hook that takes any of the tool's arguments by name, and raises `ToolError` to refuse."""

type Reconcile = Callable[..., Outcome | Awaitable[Outcome | None] | None]
"""A hook that finds out how an interrupted write ended. It returns None while it cannot tell."""

type Fallback = Callable[..., Any] | LastGood
"""Another source for a read: a hook that returns what the tool would, or `LastGood`."""

type Detector = Callable[[str], Awaitable[bool]]
"""An async function that returns True if a text is a prompt injection."""

type ErrorMap = Mapping[type[Exception], str | Callable[[Any], ToolError]]
"""For each exception type, an error code or a function from the exception to a `ToolError`."""


@dataclass(frozen=True, kw_only=True)
class Approval:
    """A person must approve each call.

    Args:
        role: Who may decide. The requester never may.
    """

    role: str


@dataclass(frozen=True)
class ReadFirst:
    """The caller must have read the same object recently.

    Args:
        tool: The read tool, or its name.
        same: The arguments that must be equal: a list, or a dict from this tool's names to the read's.
            By default they are the read's required arguments.
        within: How recent the read must be.
    """

    tool: Callable[..., Any] | str
    _: KW_ONLY
    same: Sequence[str] | Mapping[str, str] | None = None
    within: Duration = 300

    def __post_init__(self) -> None:
        validate_duration("ReadFirst.within", self.within)


@dataclass(frozen=True)
class Outcome:
    """What a `reconcile` hook found out."""

    happened: bool
    result: Any = None

    @classmethod
    def done(cls, result: Any = None) -> Outcome:
        """The write took effect. `result` is what the tool would have returned, if that is known."""
        return cls(True, result)

    @classmethod
    def not_done(cls) -> Outcome:
        """The write had no effect and never will, so it may be made again."""
        return cls(False)


@dataclass(frozen=True)
class Cache:
    """Serve a repeated read from the instance's memory.

    Args:
        seconds: How long a result is served.
        shared: Whether callers of one tenant who have the same roles get each other's results.
        invalidated_by: "app" if every write of the app invalidates it, or "suite" for its own suite's.
    """

    seconds: Duration
    _: KW_ONLY
    shared: bool = False
    invalidated_by: Literal["app", "suite"] = "app"

    def __post_init__(self) -> None:
        validate_duration("Cache.seconds", self.seconds)
        _validate_invalidated_by(self.invalidated_by)

    @property
    def max_age_seconds(self) -> float:
        return to_seconds(self.seconds)


@dataclass(frozen=True)
class LastGood:
    """The last of a tool's fallbacks: its most recent result on this instance.

    Args:
        max_age: How old that result may be.
        shared: As for `Cache`.
        invalidated_by: As for `Cache`.
    """

    max_age: Duration
    _: KW_ONLY
    shared: bool = False
    invalidated_by: Literal["app", "suite"] = "app"

    def __post_init__(self) -> None:
        validate_duration("LastGood.max_age", self.max_age)
        _validate_invalidated_by(self.invalidated_by)

    @property
    def max_age_seconds(self) -> float:
        return to_seconds(self.max_age)


@dataclass(frozen=True)
class RateLimit:
    """Limit each caller's calls of a tool, on each instance.

    Args:
        calls: How many calls are allowed at once, and in each period.
        per: The period.
    """

    calls: int
    _: KW_ONLY
    per: Duration = 60

    def __post_init__(self) -> None:
        if not (isinstance(self.calls, int | float) and 1 <= self.calls < inf):
            raise DefinitionError(
                f"RateLimit.calls must be a finite number of at least 1; got {self.calls!r}."
            )
        validate_duration("RateLimit.per", self.per)


@dataclass(frozen=True, kw_only=True)
class Untrusted:
    """How to treat untrusted content that reads like instructions to the model.

    Args:
        on_instructions: "flag" sends the content with a warning, and "block" withholds it.
        detector: Checks whatever the built-in heuristics let pass. If it fails, `on_instructions` applies.
    """

    on_instructions: Literal["flag", "block"] = "flag"
    detector: Detector | None = None

    def __post_init__(self) -> None:
        if self.on_instructions not in ("flag", "block"):
            raise DefinitionError(f'on_instructions= is "flag" or "block"; got {self.on_instructions!r}.')
        if not (self.detector is None or callable(self.detector)):
            raise DefinitionError("detector= takes an async function of the text, such as a PromptShields.")


class _UnnamedOptions(TypedDict, total=False):
    title: str | None
    description: str | None
    meta: Mapping[str, Any] | None
    roles: Sequence[str] | None
    open_to_tenant: bool | None
    timeout: Duration | None
    errors: ErrorMap | None
    max_result_bytes: int | None
    max_binary_bytes: int | None
    returns_secrets: bool
    untrusted: bool | Untrusted | None
    approval: Approval | None
    checks: Sequence[Check]
    result_checks: Sequence[Check]
    read_first: ReadFirst | None
    same_action: Sequence[str] | None
    background: bool
    rate_limit: RateLimit | None
    pinned: bool | None
    search_text: str


class _EffectOptions(TypedDict, total=False):
    effect: Effect
    duplicate_window: Duration | None
    require_key: bool | None
    reconcile: Reconcile | None
    retries: int | None
    fallbacks: Sequence[Fallback]
    cache: Cache | None


class CommonToolOptions(_UnnamedOptions, total=False):
    """The options of `Suite.tool` that are valid with every effect."""

    name: str | None


class ToolOptions(CommonToolOptions, _EffectOptions):
    """The parameters of `Suite.tool`, as a dict."""


class ImportDefaults(_UnnamedOptions, _EffectOptions, total=False):
    """The options for every tool of an imported suite."""

    fixed: Mapping[str, Any]


class ImportOptions(ImportDefaults, total=False):
    """The options for one imported tool: those of `Suite.tool`, and `fixed`."""

    name: str


_FIELDS_BY_OPTION = {
    "description": "explicit_description",
    "timeout": "explicit_timeout",
    "mime_type": "explicit_mime_type",
}
# A default for a whole suite applies only to the tools that can have it.
EFFECTS_BY_OPTION = {
    "cache": ("read",),
    "fallbacks": ("read",),
    "retries": ("read", "idempotent"),
    "require_key": ("write",),
    "reconcile": ("write",),
    "duplicate_window": ("write",),
}


def select_defaults(defaults: Mapping[str, Any], effect: str) -> dict[str, Any]:
    """Return the options in `defaults` that are valid with `effect`."""
    return {
        name: value for name, value in defaults.items() if effect in EFFECTS_BY_OPTION.get(name, (effect,))
    }


def to_definition_fields(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of a definition, from its suite's `defaults` and its own `options`."""
    merged = {**defaults, **options}
    # These two exclude each other, so a definition's own choice replaces both defaults.
    for chosen, replaced in (("roles", "open_to_tenant"), ("open_to_tenant", "roles")):
        if options.get(chosen) and replaced not in options:
            merged.pop(replaced, None)
    if all(isinstance(each.get("errors"), Mapping) for each in (defaults, options)):
        merged["errors"] = {**defaults["errors"], **options["errors"]}
    return {_FIELDS_BY_OPTION.get(name, name): value for name, value in merged.items() if value is not None}


def validate_duration(option: str, duration: object) -> None:
    is_duration = isinstance(duration, int | float | timedelta) and not isinstance(duration, bool)
    if not (is_duration and 0 < to_seconds(duration) < inf):  # type: ignore[arg-type]
        raise DefinitionError(f"{option} takes seconds or a timedelta, finite and above 0; got {duration!r}.")


def _validate_invalidated_by(value: str) -> None:
    if value not in ("app", "suite"):
        raise DefinitionError(f'invalidated_by must be "app" or "suite", not {value!r}.')
