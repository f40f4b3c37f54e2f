"""A circuit breaker: it rejects calls to a failing back end until a probe succeeds."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from toolcrib.concurrency import Duration, to_seconds
from toolcrib.errors import ToolError
from toolcrib.telemetry.tracing import record_breaker_state

log = logging.getLogger("toolcrib")

State = Literal["closed", "open", "probing"]


class BreakerOpenError(ToolError):
    retry_in_call = False


class Breaker:
    """A thread-safe circuit breaker.

    Each `HttpClient` has one. For any other client, write `with breaker.guard():` around the request.

    Args:
        name: The name of the back end in errors, logs and metrics.
        failures: The number of consecutive failures that opens it.
        reset_seconds: How long it stays open before it admits one probe. Seconds, or a `timedelta`.
        clock: Returns the current time in seconds.

    Attributes:
        state: "closed", "open" or "probing".
    """

    def __init__(
        self,
        name: str,
        *,
        failures: int = 5,
        reset_seconds: Duration = 30,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.name = name
        self.state: State = "closed"
        self._failure_threshold = failures
        self._reset_seconds = to_seconds(reset_seconds)
        self._clock = clock
        self._failure_count = 0
        self._next_probe_at = 0.0
        self._generation = 0
        """Counts state changes. The result of a call that began in an earlier generation is ignored."""
        self._lock = threading.Lock()

    @contextmanager
    def guard(self, *, is_local_failure: Callable[[BaseException], bool] | None = None) -> Iterator[None]:
        """Record the outcome of the block. Any exception is a failure, except a non-transient ToolError.

        Args:
            is_local_failure: Returns True for an exception that counts as neither failure nor success.

        Raises:
            ToolError: UNAVAILABLE, without running the block, while the breaker is open or probing.
        """
        generation = self._admit_call()
        try:
            yield
        except BaseException as error:  # A cancelled call is one that stalled until its deadline.
            if is_local_failure and is_local_failure(error):
                self._release_probe(generation)
            else:
                self._record_outcome(
                    generation, is_failure=not isinstance(error, ToolError) or error.is_transient
                )
            raise
        self._record_outcome(generation, is_failure=False)

    def _admit_call(self) -> int:
        with self._lock:
            if self.state != "closed":
                delay_seconds = self._next_probe_at - self._clock()
                if delay_seconds > 0 or self.state == "probing":
                    raise BreakerOpenError(
                        "UNAVAILABLE",
                        f"{self.name} keeps failing, so it is not being called for now.",
                        retry_after_seconds=max(math.ceil(delay_seconds), 1),
                        no_effect=True,
                    )
                self._set_state("probing")
            return self._generation

    def _release_probe(self, generation: int) -> None:
        """An inconclusive probe lets the next call probe at once."""
        with self._lock:
            if generation == self._generation and self.state == "probing":
                self._set_state("open")

    def _record_outcome(self, generation: int, *, is_failure: bool) -> None:
        with self._lock:
            if generation != self._generation:
                return
            self._failure_count = self._failure_count + 1 if is_failure else 0
            if self._failure_count >= self._failure_threshold:
                self._next_probe_at = self._clock() + self._reset_seconds
                self._set_state("open")
            elif self.state == "probing":
                self._set_state("closed")

    def _set_state(self, state: State) -> None:
        self.state = state
        self._generation += 1
        level = logging.WARNING if state == "open" else logging.INFO
        log.log(level, "The breaker of %s is %s.", self.name, state)
        record_breaker_state(self.name, state)
