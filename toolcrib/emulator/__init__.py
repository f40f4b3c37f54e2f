"""The local Functions host: runs a function app's MCP triggers as Microsoft's extension does."""
