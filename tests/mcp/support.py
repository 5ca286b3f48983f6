"""An MCP server that sends exactly what a test gives it, flaws included."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from agent_sync import Agent
from agent_sync.integrations.mcp import McpServer
from agent_sync.testing import ScriptedModel, call
from tests.support import results

LOOK = {"name": "look", "inputSchema": {"type": "object"}}
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}


def use(server, name, /, **arguments):
    return results(Agent(ScriptedModel(call(name, **arguments), "Done."), tools=server.tools()).invoke("Go"))[0]


def saying(text):
    return {"content": [{"type": "text", "text": text}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        peer = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        method = request.get("method")
        peer.session += method == "initialize"
        if self.headers["mcp-session-id"] not in (None, str(peer.session)):
            return self.reply(*peer.unknown_session)
        if "id" not in request:
            return self.reply(202)
        peer.methods.append(method)
        answer = peer.answers.get(method)
        answer = answer(request.get("params") or {}) if callable(answer) else answer
        if isinstance(answer, int):
            return self.reply(answer)
        outcome = {"error": {"code": -32601, "message": "Unknown."}} if answer is None else {"result": answer}
        self.reply(200, {"jsonrpc": "2.0", "id": request["id"], **outcome})

    def reply(self, status, data=None):
        body = b"" if data is None else json.dumps(data).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("mcp-session-id", str(self.server.session))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.reply(405)

    def do_DELETE(self):
        self.reply(200)

    def log_message(self, *arguments):
        pass


class Peer(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def scripted(answers):
    """Yields our client and its peer. An answer is a result, an HTTP status, or a function of the params."""
    with Peer(("127.0.0.1", 0), Handler) as peer:
        peer.answers = {"initialize": HELLO, "tools/list": {"tools": [LOOK]}} | answers
        peer.session, peer.methods, peer.unknown_session = 0, [], (404,)
        threading.Thread(target=peer.serve_forever, args=[0.01], daemon=True).start()
        try:
            with McpServer.http(f"http://127.0.0.1:{peer.server_port}") as server:
                yield server, peer
        finally:
            peer.shutdown()
