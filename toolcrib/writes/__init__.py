"""At-most-once execution: preconditions, claims, replay and reconciliation."""
