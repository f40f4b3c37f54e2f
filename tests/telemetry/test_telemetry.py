import pytest

from toolcrib.context import CallContext
from toolcrib.telemetry.tracing import parse_trace_context

TRACE, SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
PARENT = f"00-{TRACE}-{SPAN}-01"


def parse_headers(**headers):
    return parse_trace_context(CallContext(tool_name="probe", headers=headers))


def test_the_callers_context_is_found_in_any_letter_case():
    assert parse_headers(TraceParent=PARENT, TRACESTATE="a=1") == {"traceparent": PARENT, "tracestate": "a=1"}


def test_a_later_version_is_read_as_version_00():
    assert parse_headers(traceparent=f"01-{TRACE}-{SPAN}-01-more") == {"traceparent": PARENT}


@pytest.mark.parametrize(
    "traceparent",
    [
        "",
        "invalid",
        PARENT.upper(),
        PARENT + "\n",
        PARENT + "-more",
        f"{PARENT},{PARENT}",
        f"ff-{TRACE}-{SPAN}-01",
        f"00-{'0' * 32}-{SPAN}-01",
        f"00-{TRACE}-{'0' * 16}-01",
    ],
)
def test_a_malformed_traceparent_is_ignored_with_its_state(traceparent):
    assert parse_headers(traceparent=traceparent, tracestate="a=1") == {}


@pytest.mark.parametrize("state", ["a=1\r\nx: y", "a=" + "1" * 600, "a=é"])
def test_a_state_that_a_header_cannot_carry_is_dropped(state):
    assert parse_headers(traceparent=PARENT, tracestate=state) == {"traceparent": PARENT}
