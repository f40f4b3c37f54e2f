"""Preconditions, and the coordinator that checks them against one read of the store.

A precondition names the rows that it needs, and returns changes. Those commit in the same transaction as
the claim or the task, so an approval is consumed if and only if the work is accepted.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import cached_property

from toolcrib.content import Result
from toolcrib.context import CallContext, CallNext, Middleware
from toolcrib.definitions.model import Tool
from toolcrib.errors import ToolError
from toolcrib.middleware.deadline import await_with_deadline
from toolcrib.middleware.function import get_rejection_reason
from toolcrib.middleware.invocation import run_hook
from toolcrib.middleware.runtime import Runtime
from toolcrib.storage.keys import PARTITION
from toolcrib.storage.store import Change, ConflictError, Row
from toolcrib.writes.action import Action

_MAX_ATTEMPTS = 5


class ConcurrentUpdateError(Exception):
    """Another call changed a row since it was read. Nothing has run, so the transaction starts again."""


class Transaction:
    """The rows that one call has read, and the changes that its preconditions need."""

    def __init__(self, tool: Tool, runtime: Runtime, context: CallContext) -> None:
        self.tool = tool
        self.runtime = runtime
        self.context = context
        self.reset()

    @cached_property
    def action(self) -> Action:
        return Action.from_call(self.tool, self.context, self.runtime.settings)

    def reset(self) -> None:
        self.rows: dict[str, Row] = {}
        self.changes: list[Change] = []
        self._requested_keys: set[str] = set()

    async def read_rows(self, keys: Iterable[str]) -> None:
        """Add the rows of `keys` that exist to `rows`, in one round trip. No key is read twice."""
        new_keys = [key for key in dict.fromkeys(keys) if key not in self._requested_keys]
        if new_keys:
            self._requested_keys.update(new_keys)
            self.rows.update(await self.runtime.store.read(PARTITION, new_keys))


class Precondition:
    """One condition of a call. `list_preconditions` in chain.py sets their order."""

    async def list_keys(self, transaction: Transaction) -> Iterable[str]:
        """Return the keys of the rows that `check` needs."""
        return ()

    async def check(self, transaction: Transaction) -> Result | Sequence[Change]:
        """Return conditional changes to commit, or a `Result` to respond without running.

        Raises:
            ToolError: To reject the call.
            ConcurrentUpdateError: To have the rows read again.
        """
        raise NotImplementedError


class ChecksPrecondition(Precondition):
    """The tool's business rules. They precede approval, so nobody is asked about a call that must fail."""

    async def check(self, transaction: Transaction) -> Sequence[Change]:
        tool, context = transaction.tool, transaction.context
        for hook in tool.check_hooks:
            verdict = await await_with_deadline(
                run_hook(hook, tool, transaction.runtime, context), tool, context
            )
            # A check that returns a verdict instead of raising must not admit the call by accident.
            if verdict is not None and verdict is not True:
                reason = get_rejection_reason(hook, verdict) or "A business rule refuses this call."
                raise ToolError("PRECONDITION_FAILED", reason)
        return ()


async def run_transaction(
    tool: Tool,
    runtime: Runtime,
    context: CallContext,
    preconditions: Sequence[Precondition],
    commit: Callable[[Transaction], Awaitable[Result]],
) -> Result:
    """Check `preconditions` in order, then await `commit`. On a conflict, start again with fresh rows."""
    transaction = Transaction(tool, runtime, context)
    keys: list[str] = []
    for precondition in preconditions:
        keys += await precondition.list_keys(transaction)
    for _ in range(_MAX_ATTEMPTS):
        await await_with_deadline(transaction.read_rows(keys), tool, context)
        try:
            for precondition in preconditions:
                verdict = await precondition.check(transaction)
                if isinstance(verdict, Result):
                    return verdict
                transaction.changes += verdict
            return await commit(transaction)
        except ConcurrentUpdateError:
            transaction.reset()
    raise build_in_progress_error()


def build_precondition_check(
    tool: Tool, runtime: Runtime, preconditions: Sequence[Precondition]
) -> Middleware:
    """Build the stage of a tool that has neither a claim nor a task to commit the changes with."""

    async def check_preconditions(context: CallContext, call_next: CallNext) -> Result:
        async def commit(transaction: Transaction) -> Result:
            if transaction.changes:
                try:
                    await runtime.store.commit(PARTITION, transaction.changes)
                except ConflictError:
                    raise ConcurrentUpdateError from None
            return await call_next(context)

        return await run_transaction(tool, runtime, context, preconditions, commit)

    return check_preconditions


def build_in_progress_error() -> ToolError:
    return ToolError("IN_PROGRESS", "The same action is running now. Nothing new ran.", retry_after_seconds=2)
