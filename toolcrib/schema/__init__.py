"""JSON Schemas: made from type hints, put into words, made portable, and enforced."""
