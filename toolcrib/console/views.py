"""The console's routes."""

import asyncio
import json
import logging
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from toolcrib.approvals.requests import ApprovalRequest, DecisionError
from toolcrib.console.messages import PageError, RedirectError, Request, Response, build_redirect, render_page
from toolcrib.console.users import ConsoleUser, authenticate_user
from toolcrib.server import Server
from toolcrib.storage.store import StoreError
from toolcrib.writes.claims import SETTLE_ROLE, Claim, SettleError
from toolcrib.writes.completions import RepeatError

log = logging.getLogger("toolcrib")

PAGE_SIZE = 25
MAX_FORM_BYTES = 32_000
# A request with longer arguments can be decided only on its detail page.
_MAX_INLINE_ARGUMENTS_LENGTH = 2000
# History is ordered by time and filtered by role in memory, so the scan for one page is bounded.
_HISTORY_BATCH_SIZE = 100
_MAX_HISTORY_BATCHES = 10
_PATH_PATTERN = re.compile(r"((?:outcomes/|repeats/)?[0-9a-f]{1,80})?")


async def handle_request(request: Request, server: Server) -> Response:
    base_path = urlsplit(server.settings.approvals_url).path
    path = request.path.strip("/").lower()
    try:
        if not _PATH_PATTERN.fullmatch(path):
            raise _build_not_found_error()
        user = await authenticate_user(request, server, base_path, f"{base_path}/{path}".rstrip("/"))
        return await _RequestHandler(request, server, user, base_path).dispatch(path)
    except RedirectError as redirect:
        return build_redirect(redirect.location, redirect.cookie)
    except PageError as error:
        page_error = error
    except (DecisionError, RepeatError, SettleError) as error:
        page_error = PageError(409, "That was not recorded", str(error))
    except StoreError as error:
        log.error("The approvals page cannot reach the store: %s", error)
        message = "Try again in a moment."
        if request.method == "POST":
            message = "Your decision may or may not have been recorded. Reload the page in a moment."
        page_error = PageError(503, "The store is unavailable", message)
    return render_page("error.html", page_error.status_code, error=page_error, base_path=base_path, user=None)


@dataclass(frozen=True)
class _RequestHandler:
    request: Request
    server: Server
    user: ConsoleUser
    base_path: str

    async def dispatch(self, path: str) -> Response:
        is_post = self.request.method == "POST"
        if not path:
            if is_post:
                raise _build_not_found_error()
            return await self._render_overview()
        if path.startswith("outcomes/"):
            claim = await self._get_unknown_claim(path.removeprefix("outcomes/"))
            if is_post:
                return await self._settle_outcome(claim)
            return self._render_page("outcome.html", claim=claim)
        if path.startswith("repeats/"):
            return await self._handle_repeat(path.removeprefix("repeats/"), is_post)
        approval = await self.server.approvals.get(path)
        if approval is None or not self.user.can_view(approval):
            raise _build_not_found_error()
        if is_post:
            return await self._decide_approval(approval)
        return self._render_page("request.html", approval=approval)

    async def _render_overview(self) -> Response:
        query = self.request.query
        if before := query.get("before"):
            history, next_cursor = await self._load_history(before)
            return self._render_page("history.html", history=history, next_cursor=next_cursor)
        approvals, claims = self.server.approvals, self.server.claims
        pending_ids, unknown_keys, (history, next_cursor) = await asyncio.gather(
            approvals.list_pending_ids(self.user.can_view),
            claims.list_unknown_keys(lambda claim: self.user.has_role(claim.settle_role)),
            self._load_history(""),
        )
        return self._render_page(
            "overview.html",
            pending=await _load_page(pending_ids, query.get("pending", ""), approvals.get),
            unknown=await _load_page(unknown_keys, query.get("unknown", ""), lambda key: claims.get(*key)),
            history=history,
            next_cursor=next_cursor,
            has_settled="settled" in query,
        )

    async def _load_history(self, after: str) -> tuple[list[ApprovalRequest], str | None]:
        """Return one page of requests that are no longer pending, and the cursor of the next page."""
        now = self.server.clock()
        matches: list[ApprovalRequest] = []
        for _ in range(_MAX_HISTORY_BATCHES):
            batch = await self.server.approvals.list_history(after=after, limit=_HISTORY_BATCH_SIZE)
            for approval in filter(self.user.can_view, batch):
                if approval.get_state(now) != "pending":
                    matches.append(approval)
            if len(matches) > PAGE_SIZE:
                return matches[:PAGE_SIZE], matches[PAGE_SIZE - 1].id
            if len(batch) < _HISTORY_BATCH_SIZE:
                return matches, None
            after = batch[-1].id
        return matches, after

    async def _get_unknown_claim(self, attempt_id: str) -> Claim:
        claim = await self.server.claims.find_unknown(attempt_id)
        if claim and self.user.has_role(claim.settle_role):
            return claim
        raise PageError(404, "Nothing to settle", "It has been settled, or your roles do not cover it.")

    async def _decide_approval(self, approval: ApprovalRequest) -> Response:
        if reason := self.user.get_rejection_reason(approval):
            raise PageError(403, "You cannot decide this", reason)
        form = self._read_form(approval.id, "approve", "deny")
        await self.server.approvals.decide(
            approval.id,
            approve=form["answer"] == "approve",
            by=str(self.user.caller) if self.user.is_developer else self.user.caller,
            note=form.get("note", "").replace("\r\n", "\n").strip(),
        )
        return build_redirect(f"{self.base_path}/{approval.id}")

    async def _settle_outcome(self, claim: Claim) -> Response:
        happened = self._read_form(claim.id, "happened", "did-not-happen")["answer"] == "happened"
        await self.server.claims.settle(claim, happened=happened, by=str(self.user.caller))
        return build_redirect(f"{self.base_path}?settled")

    async def _handle_repeat(self, repeat_id: str, is_post: bool) -> Response:
        completion = await self.server.completions.get(repeat_id)
        summary = (completion and completion.summary) or {}
        if completion is None or not self.user.has_role(summary.get("role", SETTLE_ROLE)):
            message = "A repeat is allowed already, or your roles do not cover it."
            raise PageError(404, "Nothing to allow", message)
        if not is_post:
            return self._render_page("repeat.html", completion=completion, summary=summary)
        self._read_form(repeat_id, "allow")
        await self.server.completions.allow_repeat(completion, by=str(self.user.caller))
        return self._render_page("repeat_allowed.html")

    def _read_form(self, subject: str, *allowed_answers: str) -> dict[str, str]:
        body = self.request.body
        if len(body) > MAX_FORM_BYTES:
            raise PageError(413, "The form is too large", "Shorten the note. Nothing has changed.")
        form = dict(parse_qsl(body.decode(errors="replace")))
        self.user.check_csrf_token(subject, form.get("csrf", ""))
        if form.get("answer") not in allowed_answers:
            raise PageError(400, "No answer was chosen", "Use one of the buttons. Nothing has changed.")
        return form

    def _render_page(self, template: str, **values: Any) -> Response:
        values |= {"now": self.server.clock(), "is_short": _is_short}
        return render_page(template, base_path=self.base_path, user=self.user, **values)


async def _load_page[K](
    keys: list[K], start_text: str, load: Callable[[K], Awaitable[object]]
) -> dict[str, Any]:
    start = 0
    if re.fullmatch(r"[0-9]{1,9}", start_text) and int(start_text) < len(keys):
        start = int(start_text)
    end = start + PAGE_SIZE
    records = list(filter(None, await asyncio.gather(*map(load, keys[start:end]))))
    return {"records": records, "count": len(keys), "next": end if end < len(keys) else None}


def _is_short(arguments: object) -> bool:
    return len(json.dumps(arguments)) <= _MAX_INLINE_ARGUMENTS_LENGTH


def _build_not_found_error() -> PageError:
    return PageError(404, "No such request", "It does not exist, or your roles do not let you decide it.")
