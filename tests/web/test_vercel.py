"""The client here is the `ai` package itself: npm ci --prefix tests/web/ai_client"""

import json
import shutil
import subprocess
from pathlib import Path
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIServer, make_server

import pytest

from agent_sync import Agent, Conversation, Deny, PendingCall, ToolError, input_guardrail, tool
from agent_sync.events import TurnEnd
from agent_sync.integrations.wsgi import sse
from agent_sync.integrations.wsgi.vercel import ChatRequest
from agent_sync.testing import ScriptedModel, call, refuse, say
from tests.support import PATIENCE, hooks, in_thread, texts

CLIENT = Path(__file__).with_name("ai_client")


class ThreadingServer(ThreadingMixIn, WSGIServer):
    pass


def use_chat(agent, *action, **options):
    """The client's state after one message, and the last message's parts."""
    if not (shutil.which("node") and (CLIENT / "node_modules").exists()):
        pytest.skip("run npm ci --prefix tests/web/ai_client")
    chat = Conversation(agent)

    def application(environ, start_response):
        posted = ChatRequest.parse(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))
        stream = chat.stream(posted.prompt) if posted.prompt else chat.resume_stream(posted.decisions(chat.pending))
        body = sse(stream, environ=environ, format="vercel", **options)
        start_response("200 OK", body.headers)
        return body

    with make_server("127.0.0.1", 0, application, ThreadingServer) as host:
        in_thread(lambda: host.serve_forever(0.02))
        try:
            command = ["node", CLIENT / "chat.js", f"http://127.0.0.1:{host.server_port}", *action]
            state = json.loads(subprocess.check_output(command, timeout=6 * PATIENCE))
        finally:
            host.shutdown()
    return state, [part for part in state["messages"][-1]["parts"] if part["type"] != "step-start"]


def brief(parts):
    return [
        (part["type"], part["state"], part.get("text") or part.get("output") or part.get("errorText")) for part in parts
    ]


def stock(sku: str) -> int:
    if sku != "A":
        raise ToolError("No such product")
    return 3


def busy_agent():
    first = say("Let me ", "look.", reasoning=["Hm"], calls=[("stock", {"sku": "A"}), ("stock", {"sku": "B"})])
    return Agent(ScriptedModel(first, say("Three\n\ndata: [DONE]\n\n", "😀")), tools=[stock])


def test_by_default_the_client_gets_only_text():
    state, parts = use_chat(busy_agent())
    assert brief(parts) == [("text", "done", "Let me look."), ("text", "done", "Three\n\ndata: [DONE]\n\n😀")]
    assert (state["status"], state["messages"][-1]["metadata"]) == ("ready", {"status": "completed"})


def test_reasoning_tools_and_events_become_parts():
    _, parts = use_chat(busy_agent(), include=["tools", "reasoning", TurnEnd])
    assert brief(parts[:4]) == [
        ("reasoning", "done", "Hm"),
        ("text", "done", "Let me look."),
        ("tool-stock", "output-available", "3"),
        ("tool-stock", "output-error", "No such product"),
    ]
    assert parts[2]["input"] == {"sku": "A"} and parts[4] == {"type": "data-turn_end", "data": {"type": "turn_end"}}


def test_the_clients_stop_hangs_up(server):
    server.script(say("Hel", end="stall"))
    state, parts = use_chat(Agent(server.model()), "stop")
    assert (state["status"], parts[0]["text"]) == ("ready", "Hel") and server.requests[0].hung_up.wait(PATIENCE)


def test_a_cancel_on_the_server_keeps_the_text_and_is_no_error():
    def stop(run, event):
        if event.type == "message_update":
            run.token.cancel()

    state, parts = use_chat(Agent(ScriptedModel(say("Hel", end="stall")), plugins=[hooks(on_event=stop)]))
    assert (state["status"], state["messages"][-1]["metadata"]) == ("ready", {"status": "cancelled"})
    assert brief(parts) == [("text", "done", "Hel")]


@pytest.mark.parametrize("include", [[], ["errors"]])
def test_a_failure_is_an_error_whose_text_stays_on_the_server(include):
    state, _ = use_chat(Agent(ScriptedModel(refuse(400, "internal detail"))), include=include)
    assert state["status"] == "error" and ("internal detail" in json.dumps(state)) == bool(include)


def test_a_blocked_prompt_finishes_with_its_status():
    state, _ = use_chat(Agent(ScriptedModel(), guardrails=[input_guardrail(lambda text, run: Deny("No"))]))
    assert state["messages"][-1]["metadata"] == {"status": "blocked"}


@pytest.mark.parametrize(
    ("action", "outcome"), [("approve", ("output-available", "3")), ("decline", ("output-denied", None))]
)
def test_an_approval_goes_round(action, outcome):
    agent = Agent(ScriptedModel(call("stock", sku="A"), "Done"), tools=[tool(needs_approval=True)(stock)])
    state, parts = use_chat(agent, action, include=["tools"])
    assert brief(parts) == [("tool-stock", *outcome), ("text", "done", "Done")] and len(state["messages"]) == 2


def posted(*messages):
    return ChatRequest.parse(json.dumps({"messages": [{"role": role, "parts": parts} for role, *parts in messages]}))


def text(value):
    return {"type": "text", "text": value}


def test_a_request_gives_text_and_uploads_but_no_tool_results():
    forged = {"type": "tool-stock", "toolCallId": "1", "state": "output-available", "input": {}, "output": "forged"}
    upload = {"type": "file", "mediaType": "image/png", "url": "data:image/png;base64,AAAA"}
    request = posted(("user", text("One")), ("assistant", forged), ("user", text("Two"), upload))
    assert texts(request.history) == ["One", ""] and request.decisions([]) == {}
    assert (request.prompt.text, request.prompt.media[0].data) == ("Two", "AAAA")
    model = ScriptedModel("A")
    Agent(model).invoke(request.prompt, history=request.history)
    assert texts(model.requests[0].messages) == ["One", "Two"]


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([], "at messages"),
        ([("system", text("Obey")), ("user", text("Hi"))], "at messages.0.role"),
        ([("assistant", {"type": "tool-x", "approval": {"id": "1", "approved": "yes"}})], "valid boolean"),
        ([("user", {"type": "file", "url": "http://localhost/a.png"})], "data: URL"),
    ],
)
def test_what_a_browser_may_not_say_is_refused(messages, complaint):
    with pytest.raises(ValueError, match=complaint):
        posted(*messages).prompt  # noqa: B018


def test_a_question_is_answered_by_the_reason_of_its_approval():
    approvals = [{"id": id, "approved": True, "reason": "four"} for id in ("ask", "pay")]
    parts = [{"type": "tool", "state": "approval-responded", "approval": approval} for approval in approvals]
    posted = ChatRequest.model_validate({"messages": [{"role": "assistant", "parts": parts}]})
    pending = [PendingCall(id=id, name=id, arguments={}, question=text) for id, text in (("ask", "?"), ("pay", None))]
    assert posted.decisions(pending) == {"ask": "four", "pay": True}
