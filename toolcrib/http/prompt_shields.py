"""Azure AI Content Safety's Prompt Shields, as a detector for `Untrusted`."""

import asyncio

from toolcrib.concurrency import Duration
from toolcrib.http.client import Credential, HttpClient

API_VERSION = "2024-09-01"
MAX_CHARACTERS = 10_000
"""The service's limit for all the documents of one request."""
OVERLAP_CHARACTERS = 500
"""Each chunk repeats the end of the previous one, so that no sentence is checked only in part."""
MAX_CONCURRENT_REQUESTS = 4


class PromptShields:
    """A detector of prompt injection in documents, backed by Azure AI Content Safety.

    Args:
        endpoint: The URL of the Content Safety resource.
        credential: `ManagedIdentity("https://cognitiveservices.azure.com")`, or
            `ApiKey("CONTENT_SAFETY_KEY", "Ocp-Apim-Subscription-Key")`.
        timeout: The limit for each request, in seconds or as a `timedelta`.
    """

    def __init__(self, endpoint: str, *, credential: Credential, timeout: Duration = 5) -> None:
        self._client = HttpClient(endpoint, credential=credential, name="Prompt Shields", timeout=timeout)

    async def __call__(self, text: str) -> bool:
        """Return whether `text` contains an attack.

        Raises:
            BackendError: A chunk could not be checked, and no chunk that was checked contains an attack.
            ValueError: The same, for a response without a verdict.
        """
        chunks = _split_into_chunks(text) if text.strip() else []
        for start in range(0, len(chunks), MAX_CONCURRENT_REQUESTS):
            requests = map(self._is_attack, chunks[start : start + MAX_CONCURRENT_REQUESTS])
            results = await asyncio.gather(*requests, return_exceptions=True)
            if True in results:
                return True
            for result in results:
                if isinstance(result, BaseException):
                    raise result
        return False

    async def _is_attack(self, document: str) -> bool:
        response = await self._client.post(
            "/contentsafety/text:shieldPrompt",
            params={"api-version": API_VERSION},
            json={"documents": [document]},
            writes=False,
        )
        match response.json():
            case {"documentsAnalysis": [{"attackDetected": bool(detected)}]}:
                return detected
        raise ValueError("Prompt Shields sent no verdict on the document.")


def _split_into_chunks(text: str) -> list[str]:
    """Split by UTF-16 code units, so that a chunk is within the limit however the service counts emoji."""
    units = text.encode("utf-16-le")
    size, overlap = 2 * MAX_CHARACTERS, 2 * OVERLAP_CHARACTERS
    starts = range(0, max(len(units) - overlap, 1), size - overlap)
    return [units[start : start + size].decode("utf-16-le", errors="ignore") for start in starts]
