"""Health checks. An unavailable service is a result; a failed request to Azure is an error."""

import os
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urljoin

from toolcrib import BackendError, HttpClient, HttpResponse
from tools.operations.models import Health

PROBE_TIMEOUT_SECONDS = 10

# Many health endpoints return 200 and report a failure in the body.
_HEALTH_BY_REPORTED_STATUS: dict[str, Health] = {
    "degraded": "degraded",
    "warn": "degraded",
    "unhealthy": "unavailable",
    "down": "unavailable",
    "fail": "unavailable",
    "error": "unavailable",
    "unavailable": "unavailable",
    "out_of_service": "unavailable",
}
_HEALTH_BY_AZURE_STATE: dict[str, Health] = {
    "Available": "available",
    "Degraded": "degraded",
    "Unavailable": "unavailable",
}


@dataclass
class _Availability:
    availabilityState: str  # noqa: N815
    summary: str | None = None


@dataclass
class _Report:
    properties: _Availability


async def probe_url(url: str) -> tuple[Health, str]:
    client = HttpClient(
        urljoin(url, "/"), name="the health URL", timeout=PROBE_TIMEOUT_SECONDS, breaker=False
    )
    try:
        response = await client.get(url)
    except BackendError as error:
        if error.status is None:
            return "unreachable", error.message
        # A 4xx status says nothing about the service's health.
        return "unavailable" if error.status >= 500 else "unknown", error.message
    summary = f"The health URL answered HTTP {response.status}"
    if (reported_status := _read_reported_status(response)) in _HEALTH_BY_REPORTED_STATUS:
        return _HEALTH_BY_REPORTED_STATUS[reported_status], f'{summary}, and says "{reported_status}".'
    return "available", f"{summary}."


async def probe_this_app(path: str) -> tuple[Health, str]:
    host = os.environ.get("WEBSITE_HOSTNAME")
    if not host:
        return "unknown", "This app is not being served, so it has no address to ask. Run `toolcrib serve`."
    # On Azure the host has no port. Local hosts include theirs, and use plain HTTP.
    return await probe_url(f"{'http' if ':' in host else 'https'}://{host}{path}")


async def get_resource_health(azure: HttpClient, resource_id: str) -> tuple[Health, str]:
    response = await azure.get(
        f"{resource_id}/providers/Microsoft.ResourceHealth/availabilityStatuses/current",
        params={"api-version": "2025-05-01"},
    )
    availability = response.parse(_Report).properties
    detail = f"Azure Resource Health: {availability.summary or availability.availabilityState}"
    return _HEALTH_BY_AZURE_STATE.get(availability.availabilityState, "unknown"), detail


def _read_reported_status(response: HttpResponse) -> str:
    status = response.text
    with suppress(BackendError):
        body = response.json()
        status = str(body.get("status") if isinstance(body, dict) else body)
    return status.strip().lower()
