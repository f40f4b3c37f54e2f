"""Approval requests, and the precondition that consumes them."""
