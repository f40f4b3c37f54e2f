"""One upstream server: a session for each caller, and drift detection against its frozen contract."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from time import monotonic
from typing import Any

from cachetools import FIFOCache

from toolcrib.concurrency import SingleFlight
from toolcrib.context import CallContext
from toolcrib.errors import ToolError
from toolcrib.http.client import HttpClient
from toolcrib.http.messages import BackendError, build_backend_error
from toolcrib.importers.upstream.errors import translate_listing_errors
from toolcrib.protocol.client import McpClient, RequestFailedError, SessionEndedError
from toolcrib.protocol.contract import Contract, ContractError, Entry, get_controls, parse_catalog
from toolcrib.protocol.transport import HttpTransport, JsonObject, split_url

logger = logging.getLogger("toolcrib")

LISTING_TTL_SECONDS = 60
MAX_SESSIONS = 1024
WRITE_TIMEOUT_SECONDS = 300
"""How long to wait for the response to a write, unless its deadline is later or its lease ends sooner."""

# Contracts that were frozen through the official SDK contain no other annotations.
_STANDARD_ANNOTATIONS = ("title", "readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint")
_DESCRIPTIVE_KEYWORDS = ("title", "description", "$schema")


@dataclass(frozen=True)
class FrozenContract(Contract):
    """A contract's tools exactly as its file has them: canonicalization is too slow for start-up.

    The digest is therefore not verified. An edited entry is still caught, as it differs from the live tool.
    """

    stored_digest: str = ""
    """Empty for a plain list of tools."""

    @classmethod
    def from_listing(cls, listing: Mapping[Any, Any]) -> FrozenContract:
        entries = listing["tools"]
        tools = _index_by_name(entries) if isinstance(entries, list) else None
        if tools is None or len(tools) < len(entries):
            Contract.from_listing({"tools": entries})  # Raises a ContractError that names the cause.
        return cls({"tools": tools or {}}, listing.get("digest") or "")

    @cached_property
    def digest(self) -> str:
        return self.stored_digest

    def describe_drift(self, name: str, live_tool: Entry | None) -> str | None:
        """Return how `live_tool` differs from the frozen one, or None. It never quotes the server's text."""
        if live_tool is None:
            return "is no longer listed"
        if live_tool == self.tools[name]:
            return None
        try:
            frozen, live = _canonicalize_tool(self.tools[name]), _canonicalize_tool(live_tool)
        except ContractError:
            return "has a definition that cannot be read"
        if self.stored_digest:
            changed_fields = [field for field in frozen | live if frozen.get(field) != live.get(field)]
        else:
            changed_fields = [
                field for field in frozen if not _matches_partial(frozen[field], live.get(field), field)
            ]
        return f"has changed its {', '.join(changed_fields)}" if changed_fields else None


@dataclass
class _CallerSession:
    """A server may list different tools for each caller, and keep state in a session."""

    client: McpClient
    drift_by_tool: Mapping[str, str]
    dispatcher_by_tool: Mapping[str, str]
    """For each tool that the server's tool search hides, the listed tool that calls it."""
    listing_expires_at: float


class UpstreamServer:
    """Calls the tools of one upstream server, and checks those in `served_names` for drift.

    The constructor does no I/O. It raises `ValueError` if `HttpClient` rejects `url` or `http_options`.
    """

    def __init__(
        self, url: str, contract: FrozenContract, served_names: Collection[str], **http_options: Any
    ) -> None:
        base_url, self._target = split_url(url)
        self._http = HttpClient(base_url, **http_options)
        self._contract = contract
        self._served_names = served_names
        self._sessions: FIFOCache[str, _CallerSession] = FIFOCache(MAX_SESSIONS)
        self._refreshes: SingleFlight[str, _CallerSession] = SingleFlight()
        self._drift_cache: dict[str, tuple[Entry | None, str | None]] = {}

    async def call_tool(
        self, name: str, arguments: JsonObject, context: CallContext, *, writes: bool
    ) -> JsonObject:
        """Return a tool's result. The call is sent again only if the server had ended the session.

        Raises:
            ToolError: The tool has drifted, or no session could be opened.
            ListingError: The server rejected the handshake or the listing, so the call was not sent.
            RequestFailedError: The call itself failed.
        """
        caller_key = f"{context.caller.kind} {context.caller.id} {context.caller.client_id}"
        for _ in range(2):
            session = self._sessions.get(caller_key)
            if session is None or monotonic() >= session.listing_expires_at:
                session = await self._wait_for_session(caller_key, context)
            try:
                return await self._send_call(session, name, arguments, context, writes)
            except RequestFailedError as error:
                if _is_session_unusable(error):  # The server may be a new version, so it is listed again.
                    self._discard_session(caller_key, session)
                if not isinstance(error, SessionEndedError):
                    raise
        raise self._build_session_error()

    async def _send_call(
        self, session: _CallerSession, name: str, arguments: JsonObject, context: CallContext, writes: bool
    ) -> JsonObject:
        if drift := session.drift_by_tool.get(name):
            raise ToolError(
                "TOOL_DISABLED",
                f"This tool {drift} on {self._http.name} since it was reviewed, so it was not called.",
                hint="Do not retry. The server's owner must review the change and freeze its contract again.",
                details={"reason": "drift"},
                no_effect=True,
            )
        schema = self._contract.tools[name].get("inputSchema")
        if dispatcher := session.dispatcher_by_tool.get(name):
            name, arguments, schema = dispatcher, {"name": name, "arguments": arguments}, None
        timeout = max(context.seconds_left, WRITE_TIMEOUT_SECONDS)
        return await session.client.call_tool(name, arguments, schema, writes=writes, timeout=timeout)

    async def _wait_for_session(self, caller_key: str, context: CallContext) -> _CallerSession:
        try:
            # End before the deadline, at which an unsent write would be reported as OUTCOME_UNKNOWN.
            async with asyncio.timeout(context.seconds_left * 0.9):
                return await self._refreshes.run(caller_key, lambda: self._refresh_session(caller_key))
        except TimeoutError:
            cause = "did not list its tools in time"
            raise build_backend_error(self._http.name, "TIMEOUT", "timeout", cause, no_effect=True) from None

    async def _refresh_session(self, caller_key: str) -> _CallerSession:
        with translate_listing_errors(self._http.name):
            if session := self._sessions.get(caller_key):
                try:
                    return await self._update_listing(caller_key, session.client)
                except RequestFailedError as error:
                    if not _is_session_unusable(error):
                        raise
                    self._discard_session(caller_key, session)
            try:
                client = McpClient(HttpTransport(self._http, self._target))
                await client.open()
                return await self._update_listing(caller_key, client)
            except SessionEndedError:
                raise self._build_session_error() from None

    async def _update_listing(self, caller_key: str, client: McpClient) -> _CallerSession:
        listed_tools = _index_by_name(await client.list_unchecked("tools"))
        if not listed_tools:  # Foundry lists none for a new toolbox, and for invalid credentials.
            raise build_backend_error(
                self._http.name, "UNAVAILABLE", "transient", "listed no tools", no_effect=True
            )
        hidden_tools = await self._read_hidden_tools(client, listed_tools)
        live_tools = hidden_tools | listed_tools
        drift_by_tool = {
            name: drift
            for name in self._served_names
            if (drift := self._find_drift(name, live_tools.get(name)))
        }
        dispatcher_by_tool = {}
        for name in hidden_tools.keys() - listed_tools.keys():
            is_read = get_controls(hidden_tools[name]).get("effect") == "read"
            dispatcher_by_tool[name] = "call_tool" if is_read else "call_write_tool"
        session = _CallerSession(client, drift_by_tool, dispatcher_by_tool, monotonic() + LISTING_TTL_SECONDS)
        self._sessions[caller_key] = session
        return session

    async def _read_hidden_tools(
        self, client: McpClient, listed_tools: Mapping[str, Entry]
    ) -> dict[str, Entry]:
        """Return the tools that a toolcrib server's tool search omits from `tools/list`."""
        catalog_uris = (get_controls(tool).get("catalog") for tool in listed_tools.values())
        catalog_uri = next(filter(None, catalog_uris), None)
        if catalog_uri is None or all(name in listed_tools for name in self._served_names):
            return {}
        try:
            return _index_by_name(parse_catalog(await client.read_resource(str(catalog_uri))))
        except ContractError:
            return {}

    def _find_drift(self, name: str, live_tool: Entry | None) -> str | None:
        """Canonicalize only when the entry differs from the previous listing, which is rare."""
        if name not in self._drift_cache or self._drift_cache[name][0] != live_tool:
            drift = self._contract.describe_drift(name, live_tool)
            self._drift_cache[name] = live_tool, drift
            if drift:
                logger.warning("%r %s on %s. Freeze its contract again.", name, drift, self._http.name)
        return self._drift_cache[name][1]

    def _discard_session(self, caller_key: str, session: _CallerSession) -> None:
        if self._sessions.get(caller_key) is session:
            del self._sessions[caller_key]

    def _build_session_error(self) -> BackendError:
        return build_backend_error(
            self._http.name, "UNAVAILABLE", "outage", "keeps ending its sessions", no_effect=True
        )


def _is_session_unusable(error: RequestFailedError) -> bool:
    """The Functions extension returns HTTP 500 for a session id that it cannot decrypt."""
    return isinstance(error, SessionEndedError) or error.exchange.status == 500


def _index_by_name(entries: list[Any]) -> dict[str, Entry]:
    return {
        entry["name"]: entry
        for entry in entries
        if isinstance(entry, dict) and isinstance(entry.get("name"), str)
    }


def _canonicalize_tool(tool: Entry) -> Entry:
    (entry,) = Contract.from_listing({"tools": [tool]}).tools.values()
    annotations = entry.pop("annotations", None)
    if isinstance(annotations, dict):
        names = [name for name in _STANDARD_ANNOTATIONS if annotations.get(name) is not None]
        if names:
            entry["annotations"] = {name: annotations[name] for name in names}
    return entry


def _matches_partial(frozen: Any, live: Any, field: str) -> bool:
    """A plain list of tools may omit annotations and descriptive keywords, but no argument or constraint."""
    if isinstance(frozen, list) and isinstance(live, list):
        if len(frozen) != len(live):
            return False
        pairs = zip(frozen, live, strict=True)
        return all(_matches_partial(frozen_item, live_item, field) for frozen_item, live_item in pairs)
    if not (isinstance(frozen, dict) and isinstance(live, dict)):
        return bool(frozen == live)
    added_keys = live.keys() - frozen.keys()
    if field.endswith("Schema") and any(_is_constraint(key, live[key]) for key in added_keys):
        return False
    return all(key in live and _matches_partial(value, live[key], field) for key, value in frozen.items())


def _is_constraint(keyword: str, value: Any) -> bool:
    if keyword in _DESCRIPTIVE_KEYWORDS:
        return not isinstance(value, str)
    return keyword not in ("properties", "required") or bool(value)
