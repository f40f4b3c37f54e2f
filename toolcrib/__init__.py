"""MCP tools, resources and prompts on Azure Functions, with every call made safe."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from toolcrib.caller import Caller
    from toolcrib.config.settings import SettingsError
    from toolcrib.content import Image, Message, ResourceLink, Result
    from toolcrib.context import Attempt, CallContext, CallNext, CallRecord, Middleware
    from toolcrib.definitions.options import (
        Approval,
        Cache,
        Detector,
        Effect,
        LastGood,
        Outcome,
        RateLimit,
        ReadFirst,
        ToolOptions,
        Untrusted,
    )
    from toolcrib.errors import DefinitionError, ErrorCode, ToolError
    from toolcrib.functions.register import register
    from toolcrib.http.breaker import Breaker
    from toolcrib.http.client import Credential, HttpClient, RequestOptions
    from toolcrib.http.credentials import ApiKey, ManagedIdentity, OnBehalfOf
    from toolcrib.http.messages import BackendError, HttpResponse
    from toolcrib.http.prompt_shields import PromptShields
    from toolcrib.injection import Injected
    from toolcrib.search.index import SearchIndex
    from toolcrib.server import Lifespan, Server
    from toolcrib.storage.records import Records
    from toolcrib.suite import Suite
    from toolcrib.tasks.progress import Progress
    from toolcrib.telemetry.audit import AuditRecord

__version__ = "0.1.0"

__all__ = [
    "ApiKey",
    "Approval",
    "Attempt",
    "AuditRecord",
    "BackendError",
    "Breaker",
    "Cache",
    "CallContext",
    "CallNext",
    "CallRecord",
    "Caller",
    "Credential",
    "DefinitionError",
    "Detector",
    "Effect",
    "ErrorCode",
    "HttpClient",
    "HttpResponse",
    "Image",
    "Injected",
    "LastGood",
    "Lifespan",
    "ManagedIdentity",
    "Message",
    "Middleware",
    "OnBehalfOf",
    "Outcome",
    "Progress",
    "PromptShields",
    "RateLimit",
    "ReadFirst",
    "Records",
    "RequestOptions",
    "ResourceLink",
    "Result",
    "SearchIndex",
    "Server",
    "SettingsError",
    "Suite",
    "ToolError",
    "ToolOptions",
    "Untrusted",
    "register",
]

# Names load on first use, so that a command or an app imports only what it needs.
_NAMES_BY_MODULE = {
    "caller": ["Caller"],
    "config.settings": ["SettingsError"],
    "content": ["Image", "Message", "ResourceLink", "Result"],
    "context": ["Attempt", "CallContext", "CallNext", "CallRecord", "Middleware"],
    "definitions.options": [
        "Approval",
        "Cache",
        "Detector",
        "Effect",
        "LastGood",
        "Outcome",
        "RateLimit",
        "ReadFirst",
        "ToolOptions",
        "Untrusted",
    ],
    "errors": ["DefinitionError", "ErrorCode", "ToolError"],
    "functions.register": ["register"],
    "http.breaker": ["Breaker"],
    "http.client": ["Credential", "HttpClient", "RequestOptions"],
    "http.credentials": ["ApiKey", "ManagedIdentity", "OnBehalfOf"],
    "http.messages": ["BackendError", "HttpResponse"],
    "http.prompt_shields": ["PromptShields"],
    "injection": ["Injected"],
    "search.index": ["SearchIndex"],
    "server": ["Lifespan", "Server"],
    "telemetry.audit": ["AuditRecord"],
    "storage.records": ["Records"],
    "suite": ["Suite"],
    "tasks.progress": ["Progress"],
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f"toolcrib.{module}"), name)
                return value
        raise AttributeError(f"module 'toolcrib' has no attribute {name!r}")
