"""Reads: a plain one on each transport, and results that screening must scan."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection

from benchmarks.waits import Step, Wait
from benchmarks.waits.client import HEADERS, MCP_PATH, build_request, get_shared_client, parse_result
from toolcrib.screening import redact

NEAR_MISSES = ["password=", 'pwd="', "pwd=a ", "://a:b@", "Bearer ", "eyJ.eyJ", "sig=", "\\u0041"]


@contextmanager
def prepare_plain_read(length: int) -> Iterator[Step]:
    def step() -> None:
        assert server.call("echo", text="a" * length) == {"result": "a" * length}

    server = get_shared_client()
    yield step


@contextmanager
def prepare_sse_read(length: int) -> Iterator[Step]:
    def step() -> None:
        server.send(f"{MCP_PATH}/{endpoint}", build_request("echo", text="a" * length), HEADERS)
        assert parse_result(next(events))["structuredContent"] == {"result": "a" * length}

    server = get_shared_client()
    with closing(HTTPConnection(server.address, timeout=60)) as stream:
        stream.request("GET", f"{MCP_PATH}/sse")
        events = (line[6:].strip() for line in stream.getresponse() if line.startswith(b"data: "))
        endpoint = next(events).decode()
        yield step


@contextmanager
def prepare_rows(tool: str, note: str, expected_note: str, count: int) -> Iterator[Step]:
    def step() -> None:
        assert server.call(tool, count=count, last_note=note)["parcels"][count - 1]["note"] == expected_note

    server = get_shared_client()
    yield step


@contextmanager
def prepare_near_misses(length: int) -> Iterator[Step]:
    """Texts on which a backtracking pattern would take quadratic time."""
    texts = [unit * (length // len(unit)) for unit in NEAR_MISSES]
    yield lambda: [redact(text) for text in texts]


def build_screening_wait(case: str, note: str, expected_note: str = "", tool: str = "list_parcels") -> Wait:
    return Wait(
        f"Screening: {case}",
        265,
        "rows (50 kB)",
        partial(prepare_rows, tool, note, expected_note or note),
        21,
    )


WAITS = [
    Wait("A plain read", 100, "characters", prepare_plain_read, 201),
    Wait("A plain read over SSE", 100, "characters", prepare_sse_read, 201),
    build_screening_wait("clean rows", "Left at the door"),
    build_screening_wait("clean rows, not ASCII", "Déposé 🙂"),
    build_screening_wait("rows that mention a password", "Forgot my password"),
    build_screening_wait("rows with a credential", "password=" + "a1" * 8, "password=(REDACTED:password)"),
    build_screening_wait("untrusted rows", "Left at the door", tool="list_untrusted_parcels"),
    Wait("Screening: eight texts of near misses", 10_000, "characters each", prepare_near_misses, 3),
]
