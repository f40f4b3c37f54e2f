"""Converting an HTTP response to a tool's result, or to the explanation of an error."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from toolcrib.content import Image
from toolcrib.http.messages import BackendError, HttpResponse
from toolcrib.importers.openapi.requests import is_json
from toolcrib.schema.exact_json import encode_json
from toolcrib.screening import prompt_injection, redact

MAX_EXPLANATION_LENGTH = 600
METADATA_KEY = "_http"

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_TEXT_TYPE = re.compile(r"text/.*|.*(json|jsonl|json-seq|xml|yaml|javascript|sql|urlencoded)|")
_CORRECTABLE_STATUSES = (400, 409, 412, 422)
_MAX_ERROR_BYTES = 100_000
# Other fields may contain stack traces, or echo the request.
_ERROR_MESSAGE_FIELDS = {
    *("error", "errors", "message", "messages", "msg", "detail", "details", "title", "reason", "code"),
    *("description", "error_description", "errormessage", "invalid-params"),
    *("param", "field", "name", "loc", "pointer", "target"),
}
_STACK_TRACE_OR_HTML = re.compile(r"Traceback \(|\n\s+at |\bat [\w.$<>]+\(|<!doctype|<html", re.IGNORECASE)
_URL = re.compile(r"\b[a-z][a-z0-9+]{1,20}://\S+", re.IGNORECASE)


def parse_response(response: HttpResponse) -> Any:
    """Return the content of a success. It is not validated, since the request has already taken effect."""
    if not response.body.strip() or (response.status == 303 and not is_json(_get_media_type(response))):
        return {"status": response.status}
    media_type = _get_media_type(response)
    if media_type in _IMAGE_TYPES:
        return Image(response.body, media_type)
    if is_json(media_type) or not media_type:
        with suppress(BackendError):
            data = response.json()
            return data if isinstance(data, dict) else {"result": data}
    if _TEXT_TYPE.fullmatch(media_type):
        try:
            text = response.text
        except BackendError:
            return describe_omitted_body(response, response.describe_decoding_failure())
        if "\0" not in text:
            return text
    return describe_omitted_body(response, f"is {len(response.body):,} bytes of binary content")


def is_success(response: HttpResponse) -> bool:
    return response.status < 300 or response.status == 303


def describe_omitted_body(response: HttpResponse, cause: str) -> dict[str, Any]:
    note = f"The request succeeded, but its response cannot be shown. It {cause}."
    return {"status": response.status, "content_type": _get_media_type(response)[:100], "note": note}


def attach_metadata(content: Any, metadata: dict[str, Any]) -> Any:
    """Add `metadata` under `METADATA_KEY`, first, so that a client that truncates the text keeps it."""
    if not metadata:
        return content
    envelope = {METADATA_KEY: metadata}
    if isinstance(content, Image):
        return [content, encode_json(envelope).decode()]
    if isinstance(content, dict) and METADATA_KEY not in content:
        return envelope | content
    return envelope | {"result": content}


def add_error_explanation(error: BackendError, masked_values: Iterable[str]) -> None:
    """Add the back end's message to an error that the model can correct, masking `masked_values`."""
    response = error.response
    if (
        response is None
        or response.status not in _CORRECTABLE_STATUSES
        or len(response.body) > _MAX_ERROR_BYTES
    ):
        return
    try:
        messages = list(_extract_error_messages(response.json(), ""))
    except BackendError:
        try:
            text = response.text
        except BackendError:
            error.details["explanation"] = f"The API's message {response.describe_decoding_failure()}."
            return
        messages = [text] if _get_media_type(response) == "text/plain" else []
    text = prompt_injection.remove_hidden_characters(
        "; ".join(_STACK_TRACE_OR_HTML.split(message)[0].strip() for message in messages)
    )
    for value in sorted(filter(None, masked_values), key=len, reverse=True):
        # A short value, such as 1, is masked only as a whole word.
        pattern = re.escape(value) if len(value) > 3 else rf"(?<!\w){re.escape(value)}(?!\w)"
        text = re.sub(pattern, "[hidden]", text, flags=re.IGNORECASE)
    # Truncate last, since redaction would not recognize a truncated credential.
    text = " ".join(_URL.sub("[URL]", redact(text)).split())[:MAX_EXPLANATION_LENGTH]
    if text and not prompt_injection.detect_prompt_injection(text):
        error.details["explanation"] = prompt_injection.delimit_untrusted(text)


def _extract_error_messages(data: Any, label: str) -> Iterator[str]:
    if isinstance(data, dict):
        for key, value in data.items():
            # Under "errors", many frameworks map each field's name to its messages.
            if key.lower() in _ERROR_MESSAGE_FIELDS or label == "errors":
                yield from _extract_error_messages(value, key)
    elif isinstance(data, list):
        for item in data:
            yield from _extract_error_messages(item, "error" if label == "errors" else label)
    elif data is not None:
        yield f"{label}: {data}" if label else str(data)


def _get_media_type(response: HttpResponse) -> str:
    media_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    return media_type.encode("ascii", "ignore").decode()
