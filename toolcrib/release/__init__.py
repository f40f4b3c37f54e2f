"""The release gate for any MCP server: contract diffs, qualification, promotion and rollback."""
