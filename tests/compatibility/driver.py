"""Runs the app in ./app on a given store. As a program, it does so with whichever toolcrib is importable.

    python driver.py STEPS_JSON CLOCK_OFFSET_SECONDS

Release 0.1.0 runs this file too, so it also uses the names of that release.
"""

import json
import os
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from unittest import mock

from toolcrib import Caller
from toolcrib.testing import Client

try:
    from toolcrib.config.settings import Settings
    from toolcrib.storage import open_queues, open_store

    IS_FIRST_RELEASE = False
except ModuleNotFoundError:
    from toolcrib.core.settings import Settings
    from toolcrib.state import open_queues, open_store

    IS_FIRST_RELEASE = True

APP_DIRECTORY = Path(__file__).with_name("app")
ANN = Caller(tenant_id="tenant", object_id="ann", name="Ann")


def load_app():
    spec = spec_from_file_location("compatibility_app", APP_DIRECTORY / "function_app.py")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.app


async def collect(records):
    return [record async for record in records]


class Driver:
    """Each method is one step, and returns JSON data."""

    def __init__(self, environment, clock_offset=0):
        self.client = Client(load_app()).acting_as(ANN)
        self.client.advance(clock_offset)
        self.server = getattr(self.client, "server", None) or self.client.runtime
        self.server.settings = Settings(state=environment["TOOLCRIB_STATE"], environment=environment)
        self.server.store = open_store(self.server.settings)
        self.server.queues = open_queues(self.server.settings)

    def run_steps(self, steps):
        return [getattr(self, method)(*arguments) for method, *arguments in steps]

    def call(self, tool, arguments, key=None):
        """Return the error, or else the structured result."""
        client = self.client.with_headers({"Idempotency-Key": key}) if key else self.client
        result = client.call(tool, **arguments)
        return result.error or result.data

    def call_with_failure(self, tool, arguments):
        with mock.patch.dict(os.environ, BACKEND_FAILS="1"):
            return self.call(tool, arguments)

    def list_pending(self):
        return [request.arguments for request in self._list_pending_approvals()]

    def list_history(self):
        approvals = self.server.approvals
        list_history = approvals.history if IS_FIRST_RELEASE else approvals.list_history
        return [request.state for request in self.client.run(list_history())]

    def approve(self, invoice):
        requests = self._list_pending_approvals()
        [request] = [each for each in requests if each.arguments["invoice"] == invoice]
        self.client.run(self.server.approvals.decide(request.id, approve=True, by="Bob"))

    def settle(self, invoice, happened):
        claims = self._list_unknown_claims()
        [claim] = [each for each in claims if each.arguments["invoice"] == invoice]
        self.client.run(self.server.claims.settle(claim, happened=happened, by="Bob"))

    def disable(self, tool):
        self.client.run(self.server.switches.disable(tool, by="Bob", reason="Audit in progress."))

    def finish(self):
        self.client.finish()

    def close(self):
        self.client.run(self.server.queues.close())
        self.client.run(self.server.store.close())

    def _list_pending_approvals(self):
        if IS_FIRST_RELEASE:
            return self.client.run(self.server.approvals.pending())
        requests = self.client.run(collect(self.server.approvals.iter_pending()))
        return sorted(requests, key=lambda request: request.id)

    def _list_unknown_claims(self):
        claims = self.server.claims
        return self.client.run(claims.unknown() if IS_FIRST_RELEASE else collect(claims.iter_unknown()))


if __name__ == "__main__":
    driver = Driver(dict(os.environ), float(sys.argv[2]))
    results = driver.run_steps(json.loads(sys.argv[1]))
    driver.close()
    print(json.dumps(results))
