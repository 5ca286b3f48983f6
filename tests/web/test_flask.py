import pytest

flask = pytest.importorskip("flask")

from agent_sync import Agent, tool  # noqa: E402
from agent_sync.integrations.flask import sse_response  # noqa: E402
from agent_sync.testing import ScriptedModel, call, say  # noqa: E402
from tests.support import hooks  # noqa: E402
from tests.web.servers import events  # noqa: E402


def client_of(agent, **options):
    app = flask.Flask(__name__)
    app.get("/chat")(lambda: sse_response(agent.stream("Hi"), **options))
    return app.test_client()


@pytest.mark.parametrize("parallel", [False, True])
def test_a_tool_sees_the_request(parallel):
    who = tool(name="who", parallel=parallel)(lambda: flask.request.args["user"])
    response = client_of(Agent(ScriptedModel(call("who"), "A"), tools=[who]), include=["tools"]).get("/chat?user=7")
    assert response.mimetype == "text/event-stream" and events([response.data])[1][1]["text"] == "7"


@pytest.mark.parametrize(("cancel", "status"), [(True, "cancelled"), (False, "completed")])
def test_a_run_whose_client_left_still_ends_inside_the_request(cancel, status):
    ended = []
    plugin = hooks(session_end=lambda run, result: ended.append((flask.request.path, result.status)))
    agent = Agent(ScriptedModel(say("A", "B")), plugins=[plugin])
    with client_of(agent, cancel_on_disconnect=cancel).get("/chat") as response:
        assert any(b"text" in piece for piece in response.response)
    assert ended == [("/chat", status)] and not flask.has_request_context()


def test_a_head_request_calls_no_model_and_ends_the_run():
    ended, model = [], ScriptedModel("A")
    client_of(Agent(model, plugins=[hooks(session_end=lambda run, result: ended.append(1))])).head("/chat").close()
    assert (model.requests, ended) == ([], [1])


def test_no_run_is_no_content():
    app = flask.Flask(__name__)
    app.get("/live")(lambda: sse_response(None))
    response = app.test_client().get("/live")
    assert (response.status_code, response.data) == (204, b"")


def test_environ_is_taken_as_by_sse():
    assert events([client_of(Agent(ScriptedModel("A")), environ={}).get("/chat").data])[0] == ("text", {"text": "A"})
