"""Tool search: a few listed tools through which an agent finds and calls the rest."""
