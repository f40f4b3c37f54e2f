"""Tools, resources and prompts as authors declare them."""
