"""HttpClient neither changes a request or a response silently, nor counts pool waits as back end failures."""

import asyncio
import json
import random
from decimal import Decimal
from typing import Any

import pytest
from pydantic import BaseModel

from tests.support.backend import respond, stall
from toolcrib import BackendError, Breaker, HttpClient, Suite, ToolError
from toolcrib.http import transport
from toolcrib.testing import Client

LONG_NUMBER = "12345678901234567.89"


class Invoice(BaseModel):
    total: Decimal
    rate: float


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("GET", {"params": {"ids": []}}),
        ("DELETE", {"params": [("ids", ())]}),
        ("DELETE", {"params": {"ids": [None]}}),
        ("DELETE", {"params": {"ids": set()}}),
        ("DELETE", {"params": {"ids": ""}}),
        ("POST", {"data": {"ids": []}}),
    ],
)
def test_an_empty_filter_is_rejected(backend, http, method, options):
    with pytest.raises(ToolError, match="INVALID_ARGUMENT: ids may not be empty"):
        asyncio.run(http.request(method, "/items", **options))
    assert backend.requests == []


def test_a_tool_keeps_every_digit_of_a_response(backend, http):
    backend.on("*", respond(f'{{"total": {LONG_NUMBER}, "rate": 0.10000000000000001}}'))
    suite = Suite("billing")

    @suite.tool(effect="read")
    async def get_typed() -> Invoice:
        """Return the invoice."""
        return await http.fetch(Invoice)

    @suite.tool(effect="read")
    async def get_untyped() -> dict[str, Any]:
        """Return the invoice."""
        return (await http.get()).json()

    client = Client(suite)
    assert client.call("get_typed").data == {"total": LONG_NUMBER, "rate": 0.1}
    assert client.call("get_untyped").data["total"] == LONG_NUMBER


def test_numbers_survive_a_read_and_a_write_back(backend, http):
    generator = random.Random(1)

    def generate_digits():
        return generator.getrandbits(generator.randrange(1, 70))

    exponents = generator.choices(["", "", "e-7", "E+400"], k=500)
    numbers = [f"{generate_digits()}.{generate_digits()}{exponent}" for exponent in exponents]
    backend.on("GET /v1/", respond(f"[{','.join(numbers)}]"))

    async def copy_numbers():
        data = (await http.get("/")).json()
        await http.put("/", json={"numbers": data, "fee": Decimal("1.10")})

    asyncio.run(copy_numbers())
    sent = json.loads(backend.requests[1].body, parse_float=Decimal)
    assert sent == {"numbers": list(map(Decimal, numbers)), "fee": "1.10"}


@pytest.mark.parametrize("read", [lambda r: r.text, lambda r: r.json(), lambda r: r.parse(str)])
def test_a_body_that_does_not_decode_names_the_cause(backend, http, read):
    backend.on("*", respond('"café"'.encode("cp1252")))
    response = asyncio.run(http.get())
    with pytest.raises(BackendError, match="not valid UTF-8"):
        read(response)


def test_links_are_parsed_by_relation(backend, http):
    header = '</a?x=1,2>; title="; rel=last, <b>"; REL="Next prefetch", </z>;rel=last'
    backend.on("*", respond(headers={"Link": header}))
    assert asyncio.run(http.get()).links == {"next": "/a?x=1,2", "prefetch": "/a?x=1,2", "last": "/z"}


def test_see_other_is_the_success_of_a_write_and_is_followed_by_a_read(backend, http):
    backend.on("POST /v1/search", respond(status=303, headers={"Location": "/results/1"}))
    response = asyncio.run(http.post("/search", json={}))
    assert (response.status, response.headers["Location"], len(backend.requests)) == (303, "/results/1", 1)
    assert asyncio.run(http.post("/search", json={}, writes=False)).status == 200
    followed = backend.requests[-1]
    assert (followed.method, followed.path, followed.body) == ("GET", "/results/1", b"")


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_waiting_for_a_connection_does_not_open_the_breaker(backend, http, monkeypatch, is_cancelled):
    http.enable_connection_reuse()
    monkeypatch.setattr(transport, "CONNECTIONS_PER_HOST", 1)
    backend.on("/v1/slow", stall(respond({})))

    async def overload():
        first = asyncio.create_task(http.get("/slow"))
        await asyncio.to_thread(backend.wait_for, 1)
        queued = [
            asyncio.wait_for(http.get(), 0.1) if is_cancelled else http.get(timeout=0.1) for _ in range(10)
        ]
        errors = await asyncio.gather(*queued, return_exceptions=True)
        backend.release()
        await first
        return errors

    errors = asyncio.run(overload())
    assert all(isinstance(error, TimeoutError) or "stayed in use" in error.message for error in errors)
    assert (http.breaker.state, len(backend.requests)) == ("closed", 1)


def test_a_stalled_back_end_opens_the_breaker_despite_a_queue(backend, http, monkeypatch):
    http.enable_connection_reuse()
    monkeypatch.setattr(transport, "CONNECTIONS_PER_HOST", 5)
    backend.on("*", stall())

    async def overload():
        await asyncio.gather(*[http.get(timeout=0.2) for _ in range(20)], return_exceptions=True)

    asyncio.run(overload())
    assert http.breaker.state == "open"


def test_a_probe_that_was_not_sent_lets_the_next_call_probe(backend):
    http = HttpClient(backend.url, breaker=Breaker("shop", failures=1, reset_seconds=0))
    backend.on("*", respond(status=503), respond({}))
    for timeout in (30, 0):
        with pytest.raises(BackendError):
            asyncio.run(http.get(timeout=timeout))
    assert (asyncio.run(http.get()).status, http.breaker.state) == (200, "closed")
