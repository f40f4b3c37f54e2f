"""Arguments in store rows: their size limit, whether they need encryption, and those kept for `reconcile`.

A `reconcile` hook must get the values that the attempt ran with. Given a new generated id or a changed
default, it would look for another write, and report that this one did not happen.
"""

import dataclasses
import json
import logging
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel

from toolcrib.config.settings import Settings
from toolcrib.context import CallContext
from toolcrib.definitions.model import Tool
from toolcrib.definitions.parameters import Parameters
from toolcrib.schema.canonical import canonicalize, compute_digest
from toolcrib.screening import redact_data
from toolcrib.storage.encryption import EncryptionKeyError, load_cipher, protect_digest
from toolcrib.writes.claims import Claim

log = logging.getLogger("toolcrib")

MAX_STORED_CHARACTERS = 200_000
"""Of JSON."""
MAX_STORED_BYTES = 4 * MAX_STORED_CHARACTERS


def is_within_size_limit(arguments: object) -> bool:
    text = json.dumps(arguments, ensure_ascii=False)
    return (
        len(text) <= MAX_STORED_CHARACTERS and len(text.encode(errors="backslashreplace")) <= MAX_STORED_BYTES
    )


def contains_secret(parameters: Parameters, sent: dict[str, Any], validated: Mapping[str, Any]) -> bool:
    """Whether arguments hold a declared secret, or a value that redaction would replace."""
    return parameters.declares_secret or _holds_secret(validated) or redact_data(sent) != sent


def _holds_secret(value: object) -> bool:
    """Whether a validated value has a secret at any depth. `Secret[...]` leaves no mark in a schema."""
    if isinstance(value, str | bytes | bytearray | int | float | None):
        return False
    if hasattr(value, "get_secret_value"):
        return True
    if isinstance(value, BaseModel):
        return _holds_secret(vars(value)) or _holds_secret(value.model_extra)
    if dataclasses.is_dataclass(value):
        return any(_holds_secret(getattr(value, field.name, None)) for field in dataclasses.fields(value))
    if isinstance(value, Mapping):
        return any(map(_holds_secret, value.items()))
    return isinstance(value, Collection) and any(map(_holds_secret, value))


class StoredArguments(NamedTuple):
    """At most one of `data` and `ciphertext` is set."""

    data: dict[str, Any] | None = None
    ciphertext: str | None = None
    values_digest: str | None = None


def encode_reconcile_arguments(tool: Tool, context: CallContext, settings: Settings) -> StoredArguments:
    """Return the arguments that the hooks take, in the form that a claim stores."""
    if tool.reconcile_hook is None:
        return StoredArguments()
    names = _get_hook_argument_names(tool)
    parameters = tool.parameters.select_parameters(names)
    values = {name: value for name, value in context.arguments.items() if name in names}
    values_digest = _digest_values(values)
    # A task's worker applies the defaults again, so the ones resolved here may not be the ones that run.
    data = None if tool.background else parameters.to_resolved_arguments(values)
    if data is None or not _validates_to(parameters, data, values_digest):
        data = parameters.to_stored_arguments(context.raw_arguments)
    if not is_within_size_limit(data):
        return StoredArguments()
    if not contains_secret(parameters, data, values):
        return StoredArguments(data, None, values_digest)
    try:
        ciphertext = load_cipher(settings).encrypt(data)
    except EncryptionKeyError as error:
        log.warning("The arguments of %s hold a secret, so reconcile will not get them. %s", tool, error)
        return StoredArguments()
    if len(ciphertext) > MAX_STORED_BYTES:
        return StoredArguments()
    return StoredArguments(None, ciphertext, protect_digest(values_digest, settings)[0])


def decode_reconcile_arguments(tool: Tool, claim: Claim, settings: Settings) -> dict[str, Any] | None:
    """The attempt's validated arguments, or None if they cannot be reproduced."""
    data = claim.raw_arguments
    if claim.encrypted_arguments is not None:
        try:
            data = load_cipher(settings).decrypt(claim.encrypted_arguments)
        except EncryptionKeyError as error:
            log.warning("Attempt %s of %s cannot be reconciled. %s", claim.id, claim.tool, error)
    if data is None:
        return None
    parameters = tool.parameters.select_parameters(_get_hook_argument_names(tool))
    values = parameters.validate_arguments(data)
    # Release 0.1.0 stored no digest. A second validation still reveals a generated value.
    expected_digest = claim.reconcile_digest or _digest_values(parameters.validate_arguments(data))
    digests = [_digest_values(values)]
    if claim.encrypted_arguments is not None:
        digests = protect_digest(digests[0], settings)
    if expected_digest not in digests:
        log.warning(
            "Attempt %s of %s cannot be reconciled: its arguments now have other values.",
            claim.id,
            claim.tool,
        )
        return None
    return values


def _get_hook_argument_names(tool: Tool) -> set[str]:
    hooks = filter(None, [tool.reconcile_hook, *tool.result_check_hooks])
    return {name for hook in hooks for name in hook.declared}


def _digest_values(values: Mapping[str, Any]) -> str:
    return compute_digest(canonicalize(values, keep_generated=True))


def _validates_to(parameters: Parameters, data: dict[str, Any], values_digest: str) -> bool:
    try:
        return _digest_values(parameters.validate_arguments(data)) == values_digest
    except Exception:  # An author's validator may not accept its own output.
        return False
