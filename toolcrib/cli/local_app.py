"""An MCP client of the local app, through the extension emulator in this process."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from toolcrib.emulator.app import TRIGGERS, LoadedApp, load_app
from toolcrib.emulator.extension import Extension
from toolcrib.emulator.function import Function
from toolcrib.functions.app import get_function_builders
from toolcrib.functions.register import get_server
from toolcrib.protocol.client import McpClient
from toolcrib.protocol.transport import InProcessTransport, JsonObject

_MCP_TRIGGERS = ("mcpToolTrigger", "mcpResourceTrigger", "mcpPromptTrigger")


class LocalAppClient(McpClient):
    """Loads an app and calls it in this process.

    Args:
        directory: The directory of function_app.py.
        build_headers: Returns the credential headers. It is called after the app's settings are applied.

    Raises:
        StartupError: The app does not load.
    """

    def __init__(self, directory: Path, build_headers: Callable[[], dict[str, str]]) -> None:
        super().__init__(InProcessTransport(self._handle_request))
        loaded, declared_names = _restore_skipped_functions(load_app(directory))
        self._extension = Extension(loaded)
        self._credential_headers = build_headers()
        self.server = get_server(loaded.app)
        """None if the app registers no suite."""
        catalog = self._extension.catalog
        listed_names = {
            entry.function.name
            for entries in (catalog.tools, catalog.prompts, catalog.resources, catalog.templates)
            for entry in entries.values()
        }
        self.unlisted_functions = [name for name in declared_names if name not in listed_names]
        """The MCP functions that the app declares and the host cannot load."""

    async def close(self) -> None:
        """Close the app's server, which waits for pending writes."""
        if self.server:
            await self.server.close()

    async def _handle_request(self, method: str, params: JsonObject, headers: dict[str, str]) -> JsonObject:
        # Commands read no resource but the catalog. It comes from the server itself, so it needs no token.
        if self.server and method == "resources/read":
            from toolcrib.search.tools import encode_catalog

            contents = {"uri": params["uri"], "text": encode_catalog(self.server)}
            return {"result": {"contents": [contents]}}
        return await self._extension.request(method, params, headers | self._credential_headers)


def _restore_skipped_functions(loaded: LoadedApp) -> tuple[LoadedApp, list[str]]:
    """Add the MCP functions that the emulator skips for their other bindings, since Azure lists them.

    Returns:
        The app with those functions, and the names of all its MCP functions.
    """
    app = loaded.app
    assert app is not None
    loaded_names = {function.name for function in loaded.functions}
    functions = list(loaded.functions)
    declared_names = []
    for builder in get_function_builders(app):
        declared = builder.build(app.auth_level)
        name = str(declared.get_function_name())
        bindings = [json.loads(binding) for binding in declared.get_raw_bindings()]
        trigger = next((binding for binding in bindings if binding["type"] in _MCP_TRIGGERS), None)
        if trigger is None:
            continue
        declared_names.append(name)
        if name not in loaded_names and any(binding["type"] not in TRIGGERS for binding in bindings):
            functions.append(Function(name, _reject_invocation, trigger | {"name": "payload"}))
    return replace(loaded, functions=functions), declared_names


async def _reject_invocation(payload):  # type: ignore[no-untyped-def]  # Each trigger accepts other annotations.
    raise RuntimeError("The local host cannot run this function's bindings. Use `func start`.")
