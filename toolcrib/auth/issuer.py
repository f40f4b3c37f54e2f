"""Fetches and caches the token issuer's OpenID configuration and signing keys (JWKS)."""

import asyncio
import json
import logging
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future
from threading import Lock, Thread
from typing import Any

import jwt

from toolcrib.config.urls import is_loopback_http_url
from toolcrib.errors import ToolError

ALGORITHM = "RS256"
REFRESH_SECONDS = 5 * 60
"""Keys of this age are refreshed in the background, and remain in use meanwhile."""
MAX_KEY_AGE_SECONDS = 60 * 60
"""Keys of this age are not used, even if the refresh fails."""
UNKNOWN_KEY_INTERVAL_SECONDS = 30
"""The minimum interval between fetches that are caused by tokens with an unknown key id."""
RETRY_SECONDS = 5
TIMEOUT_SECONDS = 5
MAX_DOCUMENT_BYTES = 1024 * 1024

_NEVER = float("-inf")

logger = logging.getLogger("toolcrib.identity")


class Issuer:
    """A cache of one issuer's keys. It fetches on its own thread, so it is tied to no event loop."""

    def __init__(self, url: str, clock: Callable[[], float] = time.time) -> None:
        self.url = url
        self._clock = clock
        self._configuration: dict[str, Any] = {}
        self._keys: dict[str, jwt.Key] = {}
        self._fetched_at = self._unknown_key_fetch_at = self._failed_at = _NEVER
        self._pending_fetch: Future[None] | None = None
        self._lock = Lock()

    def has_fresh_key(self, key_id: str, now: float) -> bool:
        """Return whether `key_id` is cached and not yet due for a refresh. This never fetches."""
        return now < self._fetched_at + REFRESH_SECONDS and key_id in self._keys

    async def get_key(self, key_id: str) -> jwt.Key | None:
        """Return the key, or None if the issuer does not publish it. Raises UNAVAILABLE."""
        has_just_fetched = await self._refresh_if_stale()
        if key_id not in self._keys and not has_just_fetched:
            if self._clock() >= self._unknown_key_fetch_at + UNKNOWN_KEY_INTERVAL_SECONDS:
                self._unknown_key_fetch_at = self._clock()
                self._start_fetch()
            await self._wait_for_fetch()
        if key_id not in self._keys and (self._pending_fetch or self._failed_at > _NEVER):
            raise _build_unavailable_error()
        return self._keys.get(key_id)

    async def get_configuration(self) -> dict[str, Any]:
        """Return the OpenID configuration. Raises UNAVAILABLE."""
        await self._refresh_if_stale()
        return self._configuration

    async def _refresh_if_stale(self) -> bool:
        """Return whether the cache had expired, so that this call waited for a fetch."""
        age = self._clock() - self._fetched_at
        if age >= REFRESH_SECONDS:
            self._start_fetch()
        if age < MAX_KEY_AGE_SECONDS:
            return False
        await self._wait_for_fetch()
        if self._clock() - self._fetched_at >= MAX_KEY_AGE_SECONDS:
            raise _build_unavailable_error()
        return True

    def _start_fetch(self) -> None:
        with self._lock:
            if self._pending_fetch is None and self._clock() >= self._failed_at + RETRY_SECONDS:
                future = self._pending_fetch = Future[None]()
                # A running future cannot be cancelled, so cancelling one waiter does not affect the others.
                future.set_running_or_notify_cancel()
                Thread(target=self._fetch_keys, args=[future], name="toolcrib-keys", daemon=True).start()

    async def _wait_for_fetch(self) -> None:
        if future := self._pending_fetch:
            await asyncio.wait([asyncio.wrap_future(future)], timeout=2 * TIMEOUT_SECONDS)

    def _fetch_keys(self, future: Future[None]) -> None:
        try:
            configuration = _fetch_json(f"{self.url.rstrip('/')}/.well-known/openid-configuration")
            published_keys = jwt.PyJWKSet.from_dict(_fetch_json(configuration["jwks_uri"])).keys
            self._keys = {
                key.key_id: jwt.Key.load(key.key, ALGORITHM)
                for key in published_keys
                if key.key_id and key.key_type == "RSA"
            }
            self._configuration = configuration
            self._fetched_at, self._failed_at = self._clock(), _NEVER
        except Exception as error:  # Any failure delays the next fetch by RETRY_SECONDS.
            self._failed_at = self._clock()
            logger.warning("Cannot read the signing keys of %s: %r", self.url, error)
        finally:
            with self._lock:
                self._pending_fetch = None
            future.set_result(None)


def _fetch_json(url: str) -> dict[str, Any]:
    is_local = is_loopback_http_url(url)
    if not is_local and not url.startswith("https://"):
        raise ValueError(f"{url} is not an https URL")
    # Built without the default handlers to exclude redirects, which could lead from https to http.
    opener = urllib.request.OpenerDirector()
    if is_local:
        opener.add_handler(urllib.request.HTTPHandler())
    else:
        opener.add_handler(urllib.request.ProxyHandler())
        opener.add_handler(urllib.request.HTTPSHandler())
    with opener.open(url, timeout=TIMEOUT_SECONDS) as response:
        if response.status != 200:
            raise ValueError(f"{url} returned HTTP status {response.status}")
        return dict(json.loads(response.read(MAX_DOCUMENT_BYTES)))


def _build_unavailable_error() -> ToolError:
    return ToolError(
        "UNAVAILABLE",
        "The token cannot be checked, because its issuer's signing keys cannot be read.",
        retry_after_seconds=RETRY_SECONDS,
        no_effect=True,
    )
