"""Escalations: queue messages that alert operators. schemas/escalation.schema.json describes them.

They use a transactional outbox: each is saved in the commit that causes it, and deleted once it is sent.
"""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any, Protocol
from urllib.parse import urlsplit

from toolcrib.caller import Caller
from toolcrib.config.settings import SettingsError
from toolcrib.errors import ToolError
from toolcrib.middleware.runtime import Runtime
from toolcrib.screening import redact
from toolcrib.storage import get_queue_name, keys
from toolcrib.storage.keys import PARTITION
from toolcrib.storage.queues import MESSAGE_TTL_SECONDS
from toolcrib.storage.store import ANY_VERSION, ConflictError, Delete, Put, StoreError, iter_rows
from toolcrib.text import format_timestamp
from toolcrib.writes.claims import Claim

log = logging.getLogger("toolcrib")

SCHEMA_VERSION = 1
MAX_TEXT_CHARACTERS = 500
MIN_RETRY_DELAY_SECONDS = 2
MAX_RETRY_DELAY_SECONDS = 900


class Subject(Protocol):
    """What an escalation concerns: a claim or an approval request."""

    @property
    def id(self) -> str: ...
    @property
    def tool(self) -> str: ...
    @property
    def caller(self) -> dict[str, Any]: ...


def build_unknown_outcome(runtime: Runtime, claim: Claim) -> Put:
    return build_escalation(
        runtime,
        "outcome_unknown",
        claim,
        summary=f"A call to {claim.tool} may or may not have taken effect. It is blocked until settled.",
        link=runtime.settings.build_approval_url(f"outcomes/{claim.id}"),
        **_collect_ids(claim),
    )


def build_write_failure(runtime: Runtime, claim: Claim, error: ToolError, *, executed: bool) -> Put:
    summary = "was accepted as a task, but had no effect"
    if executed:
        summary = "took effect, but its result failed"
    return build_escalation(
        runtime,
        "write_failed",
        claim,
        summary=f"A call to {claim.tool} {summary}.",
        link=runtime.settings.build_approval_url(""),
        executed=executed,
        error={"code": error.code[:MAX_TEXT_CHARACTERS], "message": _redact_and_truncate(error.message)},
        **_collect_ids(claim),
    )


def send_in_background(runtime: Runtime, saved: Iterable[Put]) -> None:
    for put in saved:
        runtime.background_tasks.spawn(_send_escalation(runtime, put.key, dict(put.data)))


async def flush_outbox(runtime: Runtime) -> None:
    async for row in iter_rows(runtime.store, PARTITION, keys.ESCALATION):
        if not await _send_escalation(runtime, row.key, row.data):
            return


async def _send_escalation(runtime: Runtime, key: str, message: dict[str, Any]) -> bool:
    try:
        await runtime.queues.send(get_queue_name(runtime.settings, "escalations"), json.dumps(message))
        with suppress(ConflictError):  # The timer has also sent and deleted it.
            await runtime.store.commit(PARTITION, [Delete(key, ANY_VERSION)])
    except StoreError as error:
        log.warning("Escalation %s may not have been sent, so the timer will retry: %s", message["id"], error)
        return False
    return True


def build_escalation(runtime: Runtime, kind: str, subject: Subject, **fields: Any) -> Put:
    now = runtime.clock()
    caller = Caller.from_json(subject.caller)
    message = {
        "version": SCHEMA_VERSION,
        "id": f"{kind}-{subject.id}",
        "kind": kind,
        "at": format_timestamp(now),
        "tool": subject.tool,
        "caller": {"kind": caller.kind, "id": caller.id, "name": _redact_and_truncate(caller.name)},
        **fields,
    }
    return Put(f"{keys.ESCALATION}{kind}-{subject.id}", message, ANY_VERSION, now + MESSAGE_TTL_SECONDS)


def _collect_ids(claim: Claim) -> dict[str, str]:
    ids = {"attempt_id": claim.id, "task_id": claim.task and claim.id, "approval_id": claim.approval_id}
    return {"correlation_id": claim.correlation_id} | {name: value for name, value in ids.items() if value}


def _redact_and_truncate(text: str) -> str:
    return redact(text)[:MAX_TEXT_CHARACTERS]


class Webhook:
    """Posts escalations to `url`, which may contain a signature. An invalid `url` raises SettingsError."""

    def __init__(self, runtime: Runtime, url: str) -> None:
        from toolcrib.http.client import HttpClient  # Writes import this module, and need no HTTP client.
        from toolcrib.http.urls import BaseUrl

        try:
            parts = urlsplit(url)
            base = BaseUrl(f"{parts.scheme}://{parts.netloc}")
        except ValueError:
            base = None
        if base is None or not base.is_secure:
            raise SettingsError(
                "TOOLCRIB_ESCALATION_WEBHOOK must be an https URL, unless it is on this machine, "
                "with no user name or password."
            )
        self._runtime = runtime
        self._url = url
        self._client = HttpClient(base.origin, name="the escalation webhook")

    async def post(self, body: str) -> None:
        """Post one escalation. On failure, requeue it with a backoff, which the host's redeliveries lack."""
        escalation = json.loads(body)
        age_seconds = int(self._runtime.clock() - datetime.fromisoformat(escalation["at"]).timestamp())
        try:
            await self._client.post(self._url, json=escalation)
        except ToolError as error:
            delay_seconds = int(
                min(
                    max(age_seconds, MIN_RETRY_DELAY_SECONDS, error.retry_after_seconds or 0),
                    MAX_RETRY_DELAY_SECONDS,
                )
            )
            if age_seconds + delay_seconds >= MESSAGE_TTL_SECONDS:
                log.error("Escalation %s is dropped. %s", escalation["id"], error.message)
                return
            log.warning(
                "Escalation %s will be posted again in %d s. %s",
                escalation["id"],
                delay_seconds,
                error.message,
            )
            await self._runtime.queues.send(
                get_queue_name(self._runtime.settings, "escalations"), body, delay=delay_seconds
            )
