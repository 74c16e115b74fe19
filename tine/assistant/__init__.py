"""The MCP server, through which a coding assistant works on runs."""
