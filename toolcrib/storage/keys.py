"""The keys of the rows that guard writes. They share a partition, because a transaction cannot span two.

| Key | Row |
|---|---|
| action-DIGEST | The claim on an action. It exists only while the action runs or its outcome is unknown |
| alias-DIGEST | The actions that these arguments, as sent, have meant in recent releases |
| recent-DIGEST | This caller's last completed execution of this action |
| key-DIGEST | What this caller's Idempotency-Key was used for, and the result |
| open-DIGEST | This caller's approval request for this action, until it is consumed or expires |
| approval-ID | A copy of every request, for people to look up |
| settled-ID | An unknown outcome that was settled, and by whom |
| repeat-ID | Who allowed a finished write to be repeated |
| read-DIGEST | When this caller last read an object that a `ReadFirst` write requires |
| task-ID | A background task and its arguments, while it is queued or running or its outcome is unknown |
| progress-ID | That task's latest progress report |
| ended-ID | That task's result |
| escalation-ID | An escalation message, until it is in the queue |
"""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

PARTITION = "writes"
CLAIM = "action-"
ALIAS = "alias-"
RECENT = "recent-"
ALLOWED_REPEAT = "repeat-"
OPEN_APPROVAL = "open-"
APPROVAL = "approval-"
SETTLED = "settled-"
TASK = "task-"
PROGRESS = "progress-"
ENDED_TASK = "ended-"
ESCALATION = "escalation-"

HISTORY_SECONDS = 90 * 86400


@dataclass(frozen=True, slots=True)
class ActionKeys:
    """The row keys of one action, for one caller."""

    action_digest: str
    recent: str
    approval: str
    idempotency: str | None

    @classmethod
    def from_digest(
        cls,
        action_digest: str,
        caller_id: str,
        tool: str = "",
        idempotency_key: str | None = None,
        scope: Sequence[str] = (),
    ) -> ActionKeys:
        from toolcrib.schema.canonical import compute_digest  # It loads pydantic, which commands do not need.

        caller_digest = compute_digest(caller_id, action_digest)
        idempotency = None
        if idempotency_key:
            idempotency = f"key-{compute_digest(caller_id, tool, idempotency_key, *scope)}"
        return cls(action_digest, RECENT + caller_digest, OPEN_APPROVAL + caller_digest, idempotency)

    @property
    def claim(self) -> str:
        return CLAIM + self.action_digest

    @property
    def completion(self) -> str:
        """The key of the row that records an earlier completion of this call."""
        return self.idempotency or self.recent


def build_receipt_key(caller_id: str, tool: str, arguments: object, *scope: str) -> str:
    from toolcrib.schema.canonical import compute_digest

    return f"read-{compute_digest(caller_id, tool, arguments, *scope)}"


def generate_id(now: float) -> str:
    """Return an unguessable id. Newer ids sort first, because Azure Tables lists only in ascending order."""
    return f"{16**11 - 1 - int(now * 1000):011x}{secrets.token_hex(8)}"


def is_id(text: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{1,64}", text) is not None
