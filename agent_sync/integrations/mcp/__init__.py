"""The tools, resources and prompts of a Model Context Protocol server, over stdio or streamable HTTP."""

from agent_sync.errors import missing_extra

try:
    import mcp  # noqa: F401
except ImportError:
    raise missing_extra("mcp", "agent_sync.integrations.mcp") from None

from agent_sync.integrations.mcp.connection import McpError
from agent_sync.integrations.mcp.listings import Prompt, Resource
from agent_sync.integrations.mcp.server import McpServer

__all__ = ["McpError", "McpServer", "Prompt", "Resource"]
