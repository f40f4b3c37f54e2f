"""Keeps the process from hanging on a stalled reader of its output, or on a blocked thread at exit."""

import atexit
import io
import logging
import os
import stat
import sys
import threading
import time
from collections.abc import Buffer
from contextlib import suppress
from typing import TextIO, cast

logger = logging.getLogger("toolcrib.host")

JOIN_TIMEOUT_SECONDS = 1
MAX_BUFFER_BYTES = 4 * 1024 * 1024
EXIT_FLUSH_SECONDS = 2

_DROPPED_NOTICE = b"toolcrib: dropped %d lines of output because the reader was too slow.\n"
_OVERFLOW_WAIT_SECONDS = 0.25
_RETRY_SECONDS = 0.02


def install_nonblocking_streams() -> None:
    """Replace both streams for the rest of the process. Call it before creating any log handler."""
    writers: list[_BackgroundWriter] = []
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if not _can_block(stream):
            continue
        stream.flush()
        # After 2>&1 both share one writer. Two threads would interleave their output within a line.
        if not writers or not os.path.sameopenfile(writers[0].fileno(), stream.fileno()):
            writers.append(_BackgroundWriter(stream))
            atexit.register(writers[-1].wait_until_written, EXIT_FLUSH_SECONDS)
        replacement = io.TextIOWrapper(
            _BinaryStream(writers[-1]), stream.encoding, stream.errors, line_buffering=True
        )
        # Exit handlers run in reverse order, so an unterminated last line is queued before the wait.
        atexit.register(_flush_if_open, replacement)
        setattr(sys, name, replacement)
        setattr(sys, f"__{name}__", replacement)


def _can_block(stream: TextIO | None) -> bool:
    """A regular file has no reader to wait for, and direct writes to it survive a crash."""
    if not isinstance(stream, io.TextIOWrapper):
        return False
    try:
        return not stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    except OSError, ValueError:
        return False


def _flush_if_open(stream: TextIO) -> None:
    with suppress(ValueError):  # The app has closed or detached it.
        stream.flush()


class _BackgroundWriter:
    """A bounded buffer, and a daemon thread that writes it to `stream`."""

    _is_dropping: bool

    def __init__(self, stream: io.TextIOWrapper) -> None:
        self._stream = stream  # Collecting it would close the raw stream.
        # The raw stream has no lock, which a blocked thread would still hold when the interpreter exits.
        self._raw = cast(io.RawIOBase, getattr(stream.buffer, "raw", stream.buffer))
        self._start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start)

    def fileno(self) -> int:
        return self._raw.fileno()

    def isatty(self) -> bool:
        return self._raw.isatty()

    def enqueue(self, data: bytes) -> None:
        """Buffer all of `data`, or drop all of it and count its lines."""
        with self._changed:
            if not self._has_capacity() and not self._is_dropping:
                # One short wait for each full buffer, so that a burst loses nothing with a healthy reader.
                self._is_dropping = not self._changed.wait_for(self._has_capacity, _OVERFLOW_WAIT_SECONDS)
            if self._is_dropping:
                self._dropped_line_count += data.count(b"\n")
            else:
                self._pending += data
                self._changed.notify_all()

    def wait_until_written(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._pending and not self._is_writing, timeout)

    def _has_capacity(self) -> bool:
        return len(self._pending) < MAX_BUFFER_BYTES

    def _start(self) -> None:
        self._changed = threading.Condition()
        self._pending = bytearray()
        self._dropped_line_count = 0
        self._is_dropping = False
        self._is_writing = False
        threading.Thread(target=self._write_batches, name="toolcrib-output", daemon=True).start()

    def _write_batches(self) -> None:
        while True:
            self._write_fully(self._take_batch())

    def _take_batch(self) -> bytearray:
        with self._changed:
            self._is_writing = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._pending)
            self._is_writing = True
            batch, self._pending = self._pending, bytearray()
            dropped_line_count, self._dropped_line_count = self._dropped_line_count, 0
            self._is_dropping = False
            self._changed.notify_all()
        if dropped_line_count:
            if not batch.endswith(b"\n"):
                batch += b"\n"
            batch += _DROPPED_NOTICE % dropped_line_count
        return batch

    def _write_fully(self, batch: bytearray) -> None:
        remaining = memoryview(batch)
        while remaining:
            try:
                byte_count = self._raw.write(remaining)
            except OSError, ValueError:  # The reader has closed its end, so the output has no destination.
                return
            if byte_count:
                remaining = remaining[byte_count:]
            else:  # The parent process made the descriptor non-blocking, and it is full.
                time.sleep(_RETRY_SECONDS)


class _BinaryStream(io.RawIOBase):
    """The `buffer` of a replaced stream."""

    def __init__(self, writer: _BackgroundWriter) -> None:
        self._writer = writer

    @property
    def name(self) -> int:
        return self.fileno()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._writer.fileno()

    def isatty(self) -> bool:
        return self._writer.isatty()

    def write(self, data: Buffer) -> int:
        copied = bytes(data)
        self._writer.enqueue(copied)
        return len(copied)


def limit_thread_join(exit_status: int) -> None:
    """Bound the interpreter's join of non-daemon threads, which has no timeout.

    Call this just before the main thread ends. It covers every executor, the app's own included.
    """
    timer = threading.Timer(JOIN_TIMEOUT_SECONDS, _exit_if_threads_remain, [exit_status])
    timer.daemon = True
    timer.start()


def _exit_if_threads_remain(exit_status: int) -> None:
    main_thread = threading.main_thread()
    threads = [thread for thread in threading.enumerate() if not thread.daemon and thread is not main_thread]
    if not threads:
        return
    try:
        logger.warning("Exiting without waiting for %d threads, such as %s.", len(threads), threads[0].name)
        # The interpreter runs exit handlers only after the join, and os._exit runs none.
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(exit_status)
