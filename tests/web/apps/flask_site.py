import os
import threading

from flask import Flask, g, request

from agent_sync.integrations.flask import disconnect_token, sse_response
from tests.web.apps.agent import make_agent


def whereabouts() -> dict:
    return {"path": request.path, "on_the_views_thread": g.thread == threading.get_ident()}


app, agent = Flask(__name__), make_agent(whereabouts)
if "CALL_AT_IMPORT" in os.environ:
    agent.invoke("Hi")


@app.route("/stream", methods=["GET", "POST"])
def stream():
    g.thread = threading.get_ident()
    return sse_response(agent.stream("Hi"), include=["tools"])


@app.get("/plain")
def plain():
    return agent.invoke("Hi", cancellation_token=disconnect_token()).content
