"""Tools from an OpenAPI document or another MCP server."""
