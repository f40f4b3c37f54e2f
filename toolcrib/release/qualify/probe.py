"""The connection to a candidate: a session for each identity, and a record of every call."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from toolcrib.protocol.contract import Contract, ContractError, Entry
from toolcrib.protocol.errors import McpClientError
from toolcrib.release.plan import Call, Credential, Plan
from toolcrib.release.redaction import CredentialMasker
from toolcrib.release.session import Response, Session


class RecordedCall(NamedTuple):
    """One tool call that a run made."""

    tool: str
    trace_id: str
    response: Response
    counts_for_latency: bool


class Probe:
    """Lists and calls a candidate's tools as the plan's identities. `open_probe` creates it.

    The methods that list raise `McpClientError` if a list is incomplete or malformed.
    """

    def __init__(self, plan: Plan, url: str, secrets: dict[Credential, str | None]) -> None:
        self.plan = plan
        self.masker = CredentialMasker(filter(None, secrets.values()))
        self.tools: dict[str, Entry] = {}
        """The listed tools, by name without the toolbox prefix."""
        self.calls: list[RecordedCall] = []
        self.sessions: list[Session] = []
        self._url = url
        self._secrets = secrets
        self._sessions_by_identity: dict[str, Session] = {}

    def build_headers(self, *credentials: Credential) -> dict[str, str]:
        """Return the HTTP headers that carry `credentials`."""
        headers: dict[str, str] = {}
        for credential in credentials:
            headers |= credential.build_headers(self._secrets.get(credential))
        return headers

    def get_session(self, identity: str = "default") -> Session:
        """Return the session of `identity`, creating it if needed."""
        return self._sessions_by_identity.get(identity) or self.renew_session(identity)

    def renew_session(self, identity: str = "default") -> Session:
        """Create a session for `identity`, which replaces any earlier one."""
        headers = {"Foundry-Features": "Toolboxes=V1Preview"} if self.plan.toolbox else {}
        session = self._sessions_by_identity[identity] = self._create_session(self._url, identity, headers)
        return session

    def is_server_tool(self, name: str) -> bool:
        """Return whether the toolbox lists `name` under the plan's `server_label`."""
        return name in self.tools and self.tools[name]["name"] != name

    def remove_prefix(self, name: Any) -> Any:
        """Return a listed tool name without the toolbox prefix. Any other value is returned unchanged."""
        if self.plan.toolbox and isinstance(name, str):
            for prefix in self.plan.toolbox.prefixes:
                if name.startswith(prefix):
                    return name.removeprefix(prefix)
        return name

    async def list_tools(self) -> list[Entry]:
        """List the tools, waiting up to `settle_seconds` while a new toolbox lists none."""
        deadline = time.monotonic() + self.plan.settle_seconds
        while not (tools := await self.get_session().list_all("tools")):
            if not self.plan.toolbox:
                raise McpClientError("The list of tools is empty.")
            if (seconds_left := deadline - time.monotonic()) <= 0:
                cause = "A toolbox returns that when its connection's credentials are wrong."
                raise McpClientError(f"The list of tools is empty. {cause}")
            await asyncio.sleep(min(seconds_left, 1))
        return tools

    async def read_contract(self, tools: list[Entry] | None = None) -> Contract:
        """Return the contract without the toolbox prefix. Pass `tools` to digest a list already checked."""
        tools = tools or await self.list_tools()
        try:
            if not self.plan.toolbox:
                return await Contract.read(self.get_session(), tools)
            # A toolbox serves no prompts, and only resources of its own.
            unprefixed = [tool | {"name": self.remove_prefix(tool.get("name"))} for tool in tools]
            return Contract.from_listing({"tools": unprefixed})
        except ContractError as error:
            raise McpClientError(str(error)) from None

    async def read_server_contract(self, url: str) -> Contract:
        """Return the contract at `url`, read as the toolbox's `server_identity`."""
        assert self.plan.toolbox
        session = self._create_session(url, self.plan.toolbox.server_identity or "anonymous", {})
        try:
            return await Contract.read(session)
        except ContractError as error:
            raise McpClientError(str(error)) from None

    async def call_tool(self, identity: str, call: Call, *, counts_for_latency: bool = True) -> Response:
        """Make and record one of the plan's calls. A run calls tools through no other method."""
        if call.tool not in self.tools:
            return Response(transport_error=f"The server does not list {call.tool}, so it was not called.")
        trace_id = os.urandom(16).hex()
        traceparent = f"00-{trace_id}-{os.urandom(8).hex()}-01"
        response = await self.get_session(identity).call_tool(
            self.tools[call.tool], call.arguments, traceparent
        )
        self.calls.append(RecordedCall(call.tool, trace_id, response, counts_for_latency))
        return response

    def _create_session(self, url: str, identity: str, extra_headers: dict[str, str]) -> Session:
        headers = self.build_headers(*self.plan.list_credentials(identity)) | extra_headers
        self.sessions.append(Session(url, headers, self.masker, self.plan.timeout_seconds))
        return self.sessions[-1]


@asynccontextmanager
async def open_probe(plan: Plan, url: str, credentials: Iterable[Credential] = ()) -> AsyncIterator[Probe]:
    """Yield a probe of `url` that holds `credentials` and those of the default identity.

    All are fetched first, so a missing one raises `PlanError` before any request.
    """
    secrets = {}
    for credential in dict.fromkeys([*plan.list_credentials("default"), *credentials]):
        secrets[credential] = await credential.get_secret()
    for credential in plan.identities.values():  # An unused credential must be masked too.
        if credential.env and credential not in secrets:
            secrets[credential] = os.environ.get(credential.env, "").strip()
    probe = Probe(plan, url, secrets)
    try:
        yield probe
    finally:
        await asyncio.gather(*(session.close() for session in probe.sessions))
