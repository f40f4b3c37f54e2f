"""Imports the tools of another MCP server, and forwards their calls through our middleware."""
