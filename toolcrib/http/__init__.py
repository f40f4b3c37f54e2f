"""The outbound HTTP client, with its circuit breaker and credentials."""
