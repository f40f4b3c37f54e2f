"""toolcrib with key authentication, and with Entra tokens from the tests' loopback issuer."""

import secrets
from dataclasses import replace
from importlib import import_module
from typing import Any

from benchmarks.servers import TOOLCRIB, Server


def create_issuer() -> Any:
    """Return a context manager. It is imported by name because the tests have no type annotations."""
    return import_module("tests.support.issuer").Issuer()


def configure_token_auth(issuer: Any) -> Server:
    credentials = {"Authorization": f"Bearer {issuer.issue_access_token()}"}
    return replace(TOOLCRIB, name="Entra token", settings=issuer.get_environment(), credentials=credentials)


def configure_key_auth() -> Server:
    key = secrets.token_urlsafe(32)
    return replace(
        TOOLCRIB, name="key mode", settings={"TOOLCRIB_KEY": key}, credentials={"x-functions-key": key}
    )
