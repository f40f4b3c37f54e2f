"""get_price against loopback providers that throttle, stall, reset connections and return incorrect data."""

import json
import random
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.notices import strip_notices
from toolcrib import Breaker, HttpClient
from toolcrib.testing import Client
from tools import pricing
from tools.pricing import providers

FAULTS = ["throttle", "stall", "reset", "invalid_body", "wrong_sku", "server_error"]
FAULT_STATUS_CODES = {"throttle": 429, "server_error": 500, "not_found": 404, "forbidden": 403}


def get_expected_price(sku):
    return f"{int(sku.removeprefix('SKU-')) + 1}.50"


class ProviderServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ProviderHandler)
        self.next_fault = lambda: None
        self.request_faults = []
        self.closing = threading.Event()

    def build_http_client(self, name, **options):
        return HttpClient(f"http://127.0.0.1:{self.server_port}", name=name, **options)

    def handle_error(self, *_): ...


class ProviderHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        sku, fault = self.path.rpartition("/")[2], self.server.next_fault()
        self.server.request_faults.append(fault)
        if fault == "stall":
            self.server.closing.wait(30)
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        else:
            sku = "SKU-999999" if fault == "wrong_sku" else sku
            body = json.dumps({"sku": sku, "amount": get_expected_price(sku), "currency": "EUR"})
            self.send_response(FAULT_STATUS_CODES.get(fault, 200))
            if fault == "throttle":
                self.send_header("Retry-After", "120")
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(b"<html>Oops" if fault == "invalid_body" else body.encode())

    def log_message(self, *_): ...


@pytest.fixture
def provider_servers():
    """The primary and the secondary provider."""
    servers = [ProviderServer(), ProviderServer()]
    for server in servers:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield servers
    for server in servers:
        server.closing.set()
        server.shutdown()
        server.server_close()


def build_client(provider_servers, **options):
    primary = provider_servers[0].build_http_client("the primary", **{"timeout": 0.3} | options)
    secondary = provider_servers[1].build_http_client("the secondary")
    return Client(
        pricing.suite,
        overrides={providers.get_primary_client: primary, providers.get_secondary_client: secondary},
    )


def get_price(client, number):
    return client.call("get_price", sku=f"SKU-{number}")


def test_reads_are_correct_when_the_primary_fails_30_percent_of_requests(provider_servers):
    generator = random.Random(1)
    provider_servers[0].next_fault = lambda: generator.choice(FAULTS) if generator.random() < 0.3 else None
    client = build_client(provider_servers, breaker=Breaker("the primary", reset_seconds=0.05))
    with ThreadPoolExecutor(24) as pool:
        results = list(pool.map(lambda number: get_price(client, number), range(2000)))
    successful_results = {
        f"SKU-{number}": result for number, result in enumerate(results) if not result.error
    }
    assert len(successful_results) >= 0.999 * len(results)
    for sku, result in successful_results.items():
        assert result.data["sku"] == sku
        assert result.data["amount"] == get_expected_price(sku)
        assert ("Fallback:" in result.text) == (result.data["source"] == "the secondary")
    assert set(provider_servers[0].request_faults) == {None, *FAULTS}


@pytest.mark.parametrize("fault", ["server_error", "invalid_body", "throttle"])
def test_with_its_breaker_open_the_primary_gets_only_probes(provider_servers, fault):
    now = [0]
    provider_servers[0].next_fault = lambda: fault
    client = build_client(provider_servers, timeout=10, breaker=Breaker("the primary", clock=lambda: now[0]))
    assert {get_price(client, number).data["source"] for number in range(20)} == {"the secondary"}
    assert len(provider_servers[0].request_faults) == 5

    now[0] = 30
    with ThreadPoolExecutor(10) as pool:
        assert not any(pool.map(lambda number: get_price(client, number).error, range(20, 40)))
    assert len(provider_servers[0].request_faults) == 6

    now[0] = 60
    provider_servers[0].next_fault = lambda: None
    assert {get_price(client, number).data["source"] for number in range(40, 45)} == {"the primary"}


def test_with_both_providers_down_the_last_good_price_is_returned_with_its_timestamp(provider_servers):
    client = build_client(provider_servers, timeout=10)
    first = get_price(client, 1)
    client.advance(3600)
    provider_servers[0].next_fault = provider_servers[1].next_fault = lambda: "throttle"
    stale = get_price(client, 1)
    assert strip_notices(stale.data, "_fallback") == first.data
    assert "last good answer, from 20" in stale.text
    error = get_price(client, 2).error
    assert error["error"] == "RATE_LIMITED"
    assert error["retry_after_seconds"] == 120


@pytest.mark.parametrize(("fault", "expected_code"), [("not_found", "NOT_FOUND"), ("forbidden", "FORBIDDEN")])
def test_a_not_found_or_forbidden_error_does_not_trigger_a_fallback(provider_servers, fault, expected_code):
    provider_servers[0].next_fault = lambda: fault
    assert get_price(build_client(provider_servers, timeout=10), 1).error_code == expected_code
    assert provider_servers[1].request_faults == []


def test_without_a_provider_the_price_list_is_used_and_named_as_the_source():
    client = Client(
        pricing.suite, overrides={providers.get_primary_client: None, providers.get_secondary_client: None}
    )
    price = client.call("get_price", sku="DRL-18V").data
    assert price["amount"] == "129.90"
    assert "shipped price list" in price["source"]
    assert client.call("get_price", sku="NOPE").error_code == "NOT_FOUND"
