"""Tools from an OpenAPI document. With a warm cache, start-up imports neither `derive` nor `calls`."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolcrib.definitions.model import Definition
from toolcrib.definitions.returns import Returns
from toolcrib.errors import DefinitionError, ToolError
from toolcrib.http.client import Credential, HttpClient
from toolcrib.importers.openapi.cache import DerivationOptions, DerivedData, load_derived
from toolcrib.importers.overrides import Overrides, ToolConfig, list_fixed_names
from toolcrib.importers.tool import ImportedTool, render_exact_json

if TYPE_CHECKING:
    from toolcrib.importers.openapi.calls import Api

log = logging.getLogger("toolcrib")

_READ_METHODS = ("GET", "HEAD", "OPTIONS")
_IDEMPOTENT_METHODS = ("PUT", "DELETE")


def import_openapi(
    suite_name: str,
    *,
    app: Path,
    path: Path,
    base_url: str,
    operations: str | Sequence[str] | None,
    overrides: Mapping[str, Mapping[str, Any]] | None,
    credential: Credential | None,
    headers: Mapping[str, str] | None,
    defaults: Mapping[str, Any],
) -> tuple[list[Definition], dict[str, str]]:
    """Return the tools, and the reason for each skipped operation."""
    headers = dict(headers or {})
    try:
        client = HttpClient(base_url, credential=credential, headers=headers, name=f"the {suite_name} API")
    except (ValueError, ToolError) as error:
        raise DefinitionError(f"Suite {suite_name!r}: {error}") from None
    if isinstance(operations, str):
        operations = [operations]
    elif operations is not None:
        operations = sorted(map(str, operations))
    server_headers = sorted([*headers, getattr(credential, "header", "Authorization")])
    options = DerivationOptions(operations, server_headers, *list_fixed_names(overrides, defaults))
    derived = load_derived(app, suite_name, path, options)

    tool_options = Overrides(suite_name, overrides, defaults, derived.listing["operation_keys"], "operation")
    tools: dict[str, tuple[ImportedTool, ToolConfig]] = {}

    @functools.cache
    def load_api() -> Api:
        from toolcrib.importers.openapi.calls import Api

        return Api(derived, tools, client, base_url, headers)

    for key, entry in derived.listing["tools"].items():
        effect = _get_default_effect(key, entry["method"], tool_options)
        config = tool_options.resolve_config(
            key, entry["arguments"], effect=effect, description=entry["description"]
        )
        if entry["method"] in _IDEMPOTENT_METHODS and config.fields["effect"] == "idempotent":
            # After a lost response, a retry could report 404 or 412 for a request that succeeded.
            config.fields.setdefault("retries", 0)
        tool = _build_tool(derived, key, config, load_api, base_url)
        tools[key] = tool, config

    skipped: dict[str, str] = derived.listing["skipped"]
    reasons = "; ".join(f"{key}: {reason}" for key, reason in skipped.items())
    if not tools:
        cause = reasons or 'By default only GET is served; pass operations="*" for all'
        raise DefinitionError(f"Suite {suite_name!r} has no operation to serve from {path.name}. {cause}.")
    tool_options.check_unused_defaults(derived.listing["nested_fixed_names"])
    if skipped:
        log.warning("Suite %r skips %d operations of %s. %s.", suite_name, len(skipped), path.name, reasons)
    return [tool for tool, _ in tools.values()], skipped


def _get_default_effect(key: str, method: str, tool_options: Overrides) -> str:
    if method == "GET":
        return "read"
    # The author relies on a claim, so the method's own semantics must not remove it.
    if tool_options.has_write_options(key, include_defaults=method not in _READ_METHODS):
        return "write"
    if method in _READ_METHODS:
        return "read"
    return "idempotent" if method in _IDEMPOTENT_METHODS else "write"


def _build_tool(
    derived: DerivedData, key: str, config: ToolConfig, load_api: Callable[[], Api], base_url: str
) -> ImportedTool:
    async def call(**arguments: Any) -> Any:
        return await load_api().call_operation(key, arguments)

    return ImportedTool(
        function=call,
        published_input=derived.listing["tools"][key]["schema"],
        load_input=lambda: (
            derived.details["calls"][key]["schema"] | {"$defs": derived.details["definitions"]}
        ),
        load_strict_null_names=lambda: load_api().get_strict_null_names(key),
        injected=config.injected,
        target={"url": base_url, "operation": key, "fixed": config.constants},
        explicit_returns=Returns(render_exact_json),
        **config.fields,
    )
