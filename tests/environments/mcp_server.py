"""Over its standard input, or at the port that it is given."""

import os
import sys

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server, notes = MCPServer("notes", log_level="ERROR"), []


@server.tool()
def note(text: str) -> str:
    """Keeps a note."""
    notes.append(text)
    return f"{len(notes)} kept"


@server.tool()
def refuse() -> str:
    raise ToolError("Not today.")


@server.tool()
def crash() -> str:
    os._exit(1)


server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
