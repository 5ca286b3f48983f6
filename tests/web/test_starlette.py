import contextlib
import socket
import threading

import pytest
import requests

from agent_sync import Agent
from agent_sync.testing import call, say
from tests.support import PATIENCE, in_thread

fastapi, uvicorn = pytest.importorskip("fastapi"), pytest.importorskip("uvicorn")
sse_response = pytest.importorskip("agent_sync.integrations.starlette").sse_response


@contextlib.contextmanager
def serving(view, middleware=False):
    app = fastapi.FastAPI()
    app.post("/")(view)
    if middleware:
        app.middleware("http")(lambda request, call_next: call_next(request))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", lifespan="off"))
        thread = in_thread(lambda: server.run([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


@pytest.mark.parametrize("way", ["start", "stream"])
def test_a_whole_answer_with_a_tool_and_a_background_task(server, way):
    server.script(call("stock"), say("In ", "stock."))
    agent, done = Agent(server.model(), tools=[stock]), threading.Event()

    async def view(request: fastapi.Request, tasks: fastapi.BackgroundTasks):
        tasks.add_task(done.set)
        return sse_response(getattr(agent, way)("Hi"), request, include=["tools"])

    with serving(view) as url:
        response = requests.post(url)
    assert response.headers["Content-Type"].startswith("text/event-stream") and done.wait(PATIENCE)
    assert all(word in response.text for word in ("42", "stock.", "completed"))


def stock() -> int:
    return 42


@pytest.mark.parametrize(("way", "middleware"), [("start", False), ("stream", False), ("start", True)])
def test_a_client_that_leaves_stops_a_silent_model(server, way, middleware):
    server.script(say("Hel", end="stall"))
    streams = []

    def view():
        streams.append(getattr(Agent(server.model()), way)("Hi"))
        return sse_response(streams[0])

    with serving(view, middleware) as url:
        with requests.post(url, stream=True) as response:
            assert any(b"Hel" in piece for piece in response.iter_content(None))
        assert server.requests[0].hung_up.wait(PATIENCE)
    result = streams[0].result(PATIENCE)
    assert (result.cancelled.reason, result.content) == ("disconnected", "Hel")


def test_no_live_run_is_204_and_swapped_arguments_are_named(server):
    with serving(lambda: sse_response(None)) as url:
        assert requests.post(url).status_code == 204
    with pytest.raises(TypeError, match="wrong way round"):
        sse_response(None, Agent(server.model()).stream("Hi"))
