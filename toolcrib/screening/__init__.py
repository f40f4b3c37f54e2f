"""Redaction of credentials, and screening of untrusted content for prompt injection."""

from toolcrib.screening.redaction import redact, redact_data

__all__ = ["redact", "redact_data"]
