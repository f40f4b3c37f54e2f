"""The audit record and its sinks. docs/observability.md describes each field."""

import asyncio
import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from hashlib import sha256
from time import monotonic

import msgspec

from toolcrib.telemetry import tracing

log = logging.getLogger("toolcrib.audit")

_MIN_FLUSH_INTERVAL_SECONDS = 0.01

_encoder = msgspec.json.Encoder()
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class AuditRecord(msgspec.Struct, tag_field="audit", tag=1, gc=False):
    """The record of one call. No field contains caller input. The `audit` tag is the format version."""

    time: datetime
    server_version: str | None
    kind: str
    tool: str
    effect: str
    caller: str | None
    caller_kind: str | None
    client: str | None
    status: str
    error_code: str | None
    duration_ms: float
    executed: bool | None
    served_from: str
    retries: int
    approval_required: bool
    approval_id: str | None
    approval_decision: str | None
    attempt_id: str | None
    task_id: str | None
    trace_id: str | None
    correlation_id: str
    arguments_digest: str | None

    def format_json(self) -> str:
        """Return one line of JSON. It is ASCII, so it has no Unicode line break or terminal escape."""
        line = _encoder.encode(self).decode()
        return line if line.isascii() else json.dumps(json.loads(line), separators=(",", ":"))

    def format_text(self) -> str:
        """Return a one-line summary for a terminal."""
        parts = [f"{self.time.astimezone():%H:%M:%S} {self.kind} {self.tool}: {self.error_code or 'ok'}"]
        parts.append(f"{self.duration_ms:.1f} ms")
        if self.served_from != "function":
            parts.append(f"served from {self.served_from}")
        elif self.executed is False:
            parts.append("did not run")
        optional_fields = {
            "retries": self.retries,
            "caller": self.caller,
            "approval": self.approval_id,
            "decision": self.approval_decision,
            "task": self.task_id,
            "correlation_id": self.correlation_id,
        }
        parts += [f"{name}={value}" for name, value in optional_fields.items() if value]
        return ", ".join(parts).encode("unicode_escape").decode()


def digest_arguments(arguments: object) -> str | None:
    """Return the SHA-256 of compact JSON with sorted keys, or None if `arguments` is not JSON data."""
    try:
        return None if arguments is None else sha256(_encode_sorted(arguments)).hexdigest()
    except TypeError, ValueError, RecursionError:
        return None


class _StderrWriter:
    """Writes to stderr in batches, which is several times faster than `logging`.

    Under load, records of successful reads wait up to `_MIN_FLUSH_INTERVAL_SECONDS`, because one system call
    per event loop iteration costs a tenth of a read's time. Other records wait one iteration.
    """

    def __init__(self, *, readable: bool) -> None:
        self._readable = readable
        self._pending_records: list[AuditRecord] = []
        self._flushed_at = 0.0

    def add(self, record: AuditRecord) -> None:
        self._pending_records.append(record)
        if record.effect != "read" or record.error_code:
            asyncio.get_running_loop().call_soon(self.flush)
        elif len(self._pending_records) == 1:
            delay_seconds = self._flushed_at + _MIN_FLUSH_INTERVAL_SECONDS - monotonic()
            asyncio.get_running_loop().call_later(max(delay_seconds, 0), self.flush)

    def flush(self) -> None:
        if not self._pending_records:
            return
        self._flushed_at = monotonic()
        records, self._pending_records = self._pending_records, []
        if self._readable or not (text := _encoder.encode_lines(records).decode()).isascii():
            format_record = AuditRecord.format_text if self._readable else AuditRecord.format_json
            text = "".join(f"{format_record(record)}\n" for record in records)
        with suppress(BrokenPipeError):  # stderr is a closed pipe; drop the records.
            sys.stderr.write(text)
            sys.stderr.flush()


type AuditSink = Callable[[AuditRecord], object]


def log_record(record: AuditRecord) -> None:
    """The default sink: one line of JSON to the `toolcrib.audit` logger."""
    if log.isEnabledFor(logging.INFO):
        signals = tracing.get_signals()
        with signals.detach_trace() if signals else nullcontext():
            log.info(record.format_json())


@contextmanager
def redirect_to_stderr(sinks: list[AuditSink], *, readable: bool) -> Iterator[None]:
    """Print each record that `sinks` would log. Only the logger's own handlers still receive it."""
    writer = _StderrWriter(readable=readable)

    def print_record(record: AuditRecord) -> None:
        writer.add(record)
        if log.handlers:
            log_record(record)

    original_sinks, level, propagate = list(sinks), log.level, log.propagate
    sinks[:] = [print_record if sink is log_record else sink for sink in sinks]
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        sinks[:] = original_sinks
        log.setLevel(level)
        log.propagate = propagate
        writer.flush()
