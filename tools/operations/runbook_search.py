"""Runbooks from an Azure AI Search index."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from toolcrib import BackendError, HttpClient
from tools.operations.config import AzureSearch
from tools.operations.models import Runbook

_API_VERSION = {"api-version": "2024-07-01"}


@dataclass
class _Results:
    value: list[dict[str, Any]]


class RunbookSearch:
    unreadable: Sequence[str] = ()

    def __init__(self, service: HttpClient, source: AzureSearch) -> None:
        self._service = service
        self._source = source
        self._fields = ",".join([source.key_field, source.title_field, source.content_field])

    async def search(self, query: str, limit: int) -> list[Runbook]:
        # Escaped, so that "-" or "*" in an error message is not parsed as an operator.
        escaped_query = re.sub(r'([+|"()*\\]|(?<!\w)-)', r"\\\1", query)
        response = await self._service.post(
            "/indexes/{index}/docs/search",
            path={"index": self._source.index},
            params=_API_VERSION,
            json={"search": escaped_query, "top": limit, "select": self._fields},
            writes=False,
        )
        return [self._build_runbook(document) for document in response.parse(_Results).value]

    async def get(self, key: str) -> Runbook | None:
        try:
            response = await self._service.get(
                "/indexes/{index}/docs/{key}",
                path={"index": self._source.index, "key": key},
                params={**_API_VERSION, "$select": self._fields},
            )
        except BackendError as error:
            if error.status == 404:
                return None
            raise
        return self._build_runbook(response.parse(dict[str, Any]))

    def _build_runbook(self, document: dict[str, Any]) -> Runbook:
        key = str(document[self._source.key_field])
        title, text = document.get(self._source.title_field), document.get(self._source.content_field)
        return Runbook(f"runbooks://index/{quote(key, safe='')}", str(title or key), str(text or ""))
