"""Verification of Entra tokens."""
