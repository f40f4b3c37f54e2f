"""JSON-RPC, the MCP client, and contracts."""
