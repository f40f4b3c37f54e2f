"""The stages that any call can pass through, and the invocation of authors' functions."""
