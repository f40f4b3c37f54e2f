"""Background tasks, and the maintenance timer."""
