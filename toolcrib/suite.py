"""The `Suite`, on which authors declare tools, resources and prompts. Importers load on first use."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload

from toolcrib.concurrency import Duration
from toolcrib.definitions.callee import get_function_name
from toolcrib.definitions.model import Definition, Prompt, Resource, Tool
from toolcrib.definitions.options import (
    EFFECTS_BY_OPTION,
    Approval,
    Cache,
    Check,
    CommonToolOptions,
    Effect,
    ErrorMap,
    Fallback,
    ImportDefaults,
    ImportOptions,
    RateLimit,
    ReadFirst,
    Reconcile,
    Untrusted,
    select_defaults,
    to_definition_fields,
)
from toolcrib.definitions.validation import BINDING_ADVICE
from toolcrib.errors import DefinitionError

if TYPE_CHECKING:
    from toolcrib.http.client import Credential

type Function = Callable[..., Any]

_TOOL_ONLY_DEFAULTS = ("rate_limit", "pinned", *EFFECTS_BY_OPTION)


class Suite:
    """A group of tools, resources and prompts. `register` puts it on a function app.

    Each decorator returns the function unchanged. The keyword arguments are defaults for the decorators'
    parameters of the same names, which `tool` describes. A definition's own value replaces the default,
    except that `errors` are merged. A default applies only to the definitions that can have it.

    Args:
        name: Names the suite's `Records`, and prefixes the names of imported tools.

    Attributes:
        skipped: For an imported suite, what cannot be served, each with the reason.
    """

    def __init__(
        self,
        name: str,
        *,
        roles: Sequence[str] | None = None,
        open_to_tenant: bool | None = None,
        timeout: Duration | None = None,
        errors: ErrorMap | None = None,
        max_result_bytes: int | None = None,
        max_binary_bytes: int | None = None,
        untrusted: bool | Untrusted | None = None,
        rate_limit: RateLimit | None = None,
        retries: int | None = None,
        duplicate_window: Duration | None = None,
        require_key: bool | None = None,
        pinned: bool = False,
    ) -> None:
        self._defaults = _select_given(locals(), excluded="name")
        self.name = name
        self.definitions: list[Definition] = []
        self.skipped: Mapping[str, str] = {}

    # The overloads let a type checker refuse an option that the effect excludes.
    @overload
    def tool[F: Function](
        self,
        *,
        effect: Literal["read"],
        retries: int | None = None,
        fallbacks: Sequence[Fallback] = (),
        cache: Cache | None = None,
        **options: Unpack[CommonToolOptions],
    ) -> Callable[[F], F]: ...

    @overload
    def tool[F: Function](
        self,
        *,
        effect: Literal["idempotent"],
        retries: int | None = None,
        **options: Unpack[CommonToolOptions],
    ) -> Callable[[F], F]: ...

    @overload
    def tool[F: Function](
        self,
        *,
        effect: Literal["write"],
        duplicate_window: Duration | None = None,
        require_key: bool | None = None,
        reconcile: Reconcile | None = None,
        **options: Unpack[CommonToolOptions],
    ) -> Callable[[F], F]: ...

    def tool[F: Function](
        self,
        *,
        effect: Effect | None = None,
        name: str | None = None,
        title: str | None = None,
        description: str | None = None,
        meta: Mapping[str, Any] | None = None,
        roles: Sequence[str] | None = None,
        open_to_tenant: bool | None = None,
        timeout: Duration | None = None,
        errors: ErrorMap | None = None,
        max_result_bytes: int | None = None,
        max_binary_bytes: int | None = None,
        returns_secrets: bool = False,
        untrusted: bool | Untrusted | None = None,
        approval: Approval | None = None,
        checks: Sequence[Check] = (),
        result_checks: Sequence[Check] = (),
        read_first: ReadFirst | None = None,
        same_action: Sequence[str] | None = None,
        background: bool = False,
        rate_limit: RateLimit | None = None,
        pinned: bool | None = None,
        search_text: str = "",
        duplicate_window: Duration | None = None,
        require_key: bool | None = None,
        reconcile: Reconcile | None = None,
        retries: int | None = None,
        fallbacks: Sequence[Fallback] = (),
        cache: Cache | None = None,
    ) -> Callable[[F], F]:
        """Serve a function as a tool. An option that is None takes the suite's default, if there is one.

        Args:
            effect: Required: "read", "idempotent" (a change that is safe to repeat) or "write".
            name: By default the function's.
            title: A name for people. Microsoft's extension does not list a tool's title.
            description: By default the docstring.
            meta: Listed to clients as `_meta`.
            roles: The caller needs all of them. By default none.
            open_to_tenant: Under Entra, admit a token that has no role. It excludes `roles`.
            timeout: 30 seconds by default. For a background tool it limits the work, not the submission.
            errors: Maps exception types to error codes, or to functions that build a `ToolError`. The
                exception then counts as that error, as if the function had raised it.
            max_result_bytes: Of text, as UTF-8; 100,000 by default.
            max_binary_bytes: Of images, or of a binary resource; 5,000,000 by default.
            returns_secrets: Its job is to return a credential, so its result is not redacted or stored.
            untrusted: It returns what outsiders wrote, which is delimited and checked for instructions.
            approval: A person must approve each call.
            checks: Business rules. Each takes any of the arguments by name, and raises `ToolError` to refuse.
            result_checks: Each takes `result` and any of the arguments by name, and raises `ToolError` to
                withhold the result.
            read_first: A read that the caller must have made recently.
            same_action: The arguments that make two calls the same action. Required on a write that has two
                or more. A tool that is not a write takes it only with `approval`.
            background: Respond with a task id at once, and do the work from a queue.
            rate_limit: Limits each caller's calls.
            pinned: Under tool search, list it nevertheless.
            search_text: More words that tool search finds it by. Clients never see them.
            duplicate_window: For a write: how long a caller's duplicates are refused; 24 hours by default.
            require_key: For a write: refuse a call with neither an Idempotency-Key header nor an approval.
            reconcile: For a write: finds out how an interrupted attempt ended.
            retries: For a read or an idempotent tool: retries after a transient failure; 2 by default.
            fallbacks: For a read: other sources, in order. Each takes arguments as a check does.
            cache: For a read: serve repeated calls from memory.

        Raises:
            DefinitionError: If `effect` is missing. Other mistakes are reported by `register`.
        """
        options = _select_given(locals())
        if effect is None:
            raise DefinitionError('Say what the tool does: effect="read", "idempotent" or "write".')
        return self._build_decorator(Tool, select_defaults(self._defaults, effect), options)

    def resource[F: Function](
        self,
        uri: str,
        *,
        mime_type: str | None = None,
        name: str | None = None,
        title: str | None = None,
        description: str | None = None,
        meta: Mapping[str, Any] | None = None,
        roles: Sequence[str] | None = None,
        open_to_tenant: bool | None = None,
        timeout: Duration | None = None,
        errors: ErrorMap | None = None,
        max_result_bytes: int | None = None,
        max_binary_bytes: int | None = None,
        returns_secrets: bool = False,
        untrusted: bool | Untrusted | None = None,
    ) -> Callable[[F], F]:
        """Serve a function as a resource. The options that are not listed here are those of `tool`.

        Args:
            uri: Each `{name}` in it fills the parameter of that name.
            mime_type: By default it follows from the return type.
        """
        options = _select_given(locals())
        if not isinstance(uri, str):
            raise DefinitionError('A resource needs its URI: @suite.resource("shop://orders/{id}").')
        return self._build_decorator(Resource, self._get_common_defaults(), options)

    def prompt[F: Function](
        self,
        *,
        name: str | None = None,
        title: str | None = None,
        description: str | None = None,
        meta: Mapping[str, Any] | None = None,
        roles: Sequence[str] | None = None,
        open_to_tenant: bool | None = None,
        timeout: Duration | None = None,
        errors: ErrorMap | None = None,
        max_result_bytes: int | None = None,
        max_binary_bytes: int | None = None,
        returns_secrets: bool = False,
        untrusted: bool | Untrusted | None = None,
    ) -> Callable[[F], F]:
        """Serve a function that returns text, a `Message` or a list of them. `tool` has the options."""
        return self._build_decorator(Prompt, self._get_common_defaults(), _select_given(locals()))

    @classmethod
    def from_openapi(
        cls,
        name: str,
        path: str | os.PathLike[str],
        *,
        base_url: str,
        operations: str | Sequence[str] | None = None,
        overrides: Mapping[str, ImportOptions] | None = None,
        credential: Credential | None = None,
        headers: Mapping[str, str] | None = None,
        **defaults: Unpack[ImportDefaults],
    ) -> Self:
        """Serve the operations of an OpenAPI 3.0 or 3.1 file as tools named `{name}_{operation}`.

        Args:
            name: The suite's name.
            path: The document, relative to the calling module or to the app.
            base_url: Where requests go.
            operations: Selects by id, tag or method; "*" takes all. By default those that use GET.
            overrides: For an operation, any options of `tool`, and `fixed`: the arguments that the server
                sets, each to a value or an `Injected`.
            credential: How requests authenticate.
            headers: Sent with every request.
            **defaults: The options of `overrides`, for every operation.

        Raises:
            DefinitionError: If the document cannot be read, or has nothing to serve.
        """
        from toolcrib.importers.openapi import import_openapi

        module_directory, app_directory = _get_caller_directories()
        suite = cls(name)
        suite.definitions, suite.skipped = import_openapi(
            name,
            app=app_directory,
            path=_find_file(path, module_directory, app_directory),
            base_url=base_url,
            operations=operations,
            overrides=overrides,
            credential=credential,
            headers=headers,
            defaults=defaults,
        )
        return suite

    @classmethod
    def from_mcp(
        cls,
        name: str,
        *,
        url: str,
        contract: str | os.PathLike[str],
        tools: Sequence[str] | None = None,
        overrides: Mapping[str, ImportOptions] | None = None,
        credential: Credential | None = None,
        headers: Mapping[str, str] | None = None,
        **defaults: Unpack[ImportDefaults],
    ) -> Self:
        """Serve the tools of another MCP server, named `{name}_{tool}`.

        Args:
            name: The suite's name.
            url: The server's endpoint.
            contract: The file that `toolcrib freeze URL` wrote. Only what it lists is served.
            tools: An allow list. By default all.
            overrides: As in `from_openapi`, by tool name.
            credential: How requests authenticate.
            headers: Sent with every request.
            **defaults: The options of `overrides`, for every tool.

        Raises:
            DefinitionError: If the contract cannot be read, or lacks a tool that is named.
        """
        from toolcrib.importers.upstream.tools import import_mcp_server

        suite = cls(name)
        suite.definitions, suite.skipped = import_mcp_server(
            name,
            url=url,
            contract=_find_file(contract, *_get_caller_directories()),
            tools=tools,
            overrides=overrides,
            credential=credential,
            headers=headers,
            defaults=defaults,
        )
        return suite

    def _get_common_defaults(self) -> dict[str, Any]:
        return {name: value for name, value in self._defaults.items() if name not in _TOOL_ONLY_DEFAULTS}

    def _build_decorator[F: Function](
        self, definition_type: type[Definition], defaults: dict[str, Any], options: dict[str, Any]
    ) -> Callable[[F], F]:
        fields = to_definition_fields(defaults, options)

        def decorate(function: F) -> F:
            if type(function).__module__.startswith("azure.functions"):
                raise DefinitionError(BINDING_ADVICE)
            local_names = None
            if "<locals>" in getattr(function, "__qualname__", ""):
                # Under `from __future__ import annotations`, a hint can name a local class.
                local_names = dict(sys._getframe(1).f_locals)
            named_fields: dict[str, Any] = {"name": get_function_name(function)} | fields
            self.definitions.append(
                definition_type(function=function, suite=self.name, local_names=local_names, **named_fields)
            )
            return function

        return decorate


def _select_given(parameters: Mapping[str, Any], excluded: str = "") -> dict[str, Any]:
    """Return a method's `locals()` without `self` and the parameters that are None."""
    return {
        name: value
        for name, value in parameters.items()
        if value is not None and name not in ("self", excluded)
    }


def _get_caller_directories() -> tuple[Path, Path]:
    """Return the directories of the module that called a class method and of its app, or else the current."""
    module_path = sys._getframe(2).f_globals.get("__file__")
    directory = Path(module_path).absolute().parent if module_path else Path.cwd()
    for candidate in (directory, *directory.parents):
        if (candidate / "function_app.py").is_file():
            return directory, candidate
    return directory, Path.cwd()


def _find_file(path: str | os.PathLike[str], *directories: Path) -> Path:
    if "://" in str(path):
        raise DefinitionError("Nothing is fetched at start-up. Save the document in the app; pass its path.")
    candidates = list(dict.fromkeys(directory / path for directory in directories))
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise DefinitionError(f"There is no file {' or '.join(map(str, candidates))}.")
