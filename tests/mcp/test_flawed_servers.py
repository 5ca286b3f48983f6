"""Servers as they really are."""

import base64
import json

import pytest

from agent_sync import Agent
from agent_sync.integrations.mcp import McpError
from agent_sync.testing import ScriptedModel, say
from tests.mcp.support import LOOK, saying, scripted, use
from tests.support import results

JPEG = base64.b64encode(b"\xff\xd8\xff\xe0" + bytes(3000)).decode()


def shown(result):
    with scripted({"tools/call": result}) as (server, _):
        return use(server, "look")


def test_a_flawed_tool_is_used_if_it_can_be_and_never_loses_the_others(caplog):
    usable = [
        {"inputSchema": {}},
        {},
        {"inputSchema": None, "description": 5, "annotations": "safe", "icons": [1]},
        {"inputSchema": {"type": ["object", "null"], "properties": [], "required": True}},
        {"inputSchema": {"type": "object", "properties": None}, "outputSchema": {"type": "array"}},
    ]
    listed = [{"name": f"t{n}", **each} for n, each in enumerate(usable)]
    unusable = ["look", {"description": "No name."}, {"name": "word", "inputSchema": {"type": "string"}}]
    with scripted({"tools/list": {"tools": [*unusable, *listed]}}) as (server, _):
        assert [each.parameters for each in server.tools()] == [{"type": "object", "properties": {}}] * len(usable)
    assert caplog.text.count("is left out") == 3 and "'word'" in caplog.text


@pytest.mark.parametrize(
    ("second_page", "names"),
    [
        ({"tools": [LOOK | {"name": "more"}]}, ["look", "more"]),
        ({"tools": [LOOK], "nextCursor": ""}, ["look"]),
        (None, ["look"]),
    ],
    ids=["a-cursor", "begins-again", "refused"],
)
def test_an_empty_cursor(second_page, names):
    pages = {None: {"tools": [LOOK], "nextCursor": ""}, "": second_page}
    with scripted({"tools/list": lambda params: pages[params.get("cursor")]}) as (server, _):
        assert [each.name for each in server.tools()] == names


def test_a_server_need_not_offer_everything():
    with scripted({"tools/list": None}) as (server, _):
        assert (server.tools(), server.resources(), server.prompts(), server.instructions) == ([], [], [], "")
        with pytest.raises(McpError, match="refused the request: Unknown"):
            server.read_resource("notes://1")


@pytest.mark.parametrize(
    "refusal",
    [(404,), (400, {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "No valid session ID"}})],
    ids=["404", "400"],
)
def test_an_expired_session_is_renewed_once_and_each_call_runs_once(refusal):
    with scripted({"tools/call": saying("Seen.")}) as (server, peer):
        agent = Agent(ScriptedModel(say(calls=[("look", {})] * 8), "Done."), tools=server.tools(parallel=True))
        peer.session, peer.unknown_session = 10, refusal
        assert [each.text for each in results(agent.invoke("Go"))] == ["Seen."] * 8
        assert (peer.methods.count("initialize"), peer.methods.count("tools/call")) == (2, 8)


@pytest.mark.parametrize(("status", "may_have_run"), [(403, False), (429, False), (500, True), (504, True)])
def test_only_a_refusal_is_known_not_to_have_run(status, may_have_run):
    with scripted({"tools/call": status}) as (server, peer):
        result = use(server, "look")
    assert result.is_error and f"HTTP {status}" in result.text and peer.methods.count("tools/call") == 1
    assert ("may or may not have taken effect" in result.text) == (result.status == "unknown") == may_have_run


def test_an_image_is_sent_once_with_its_real_type_and_the_data_beside_it_is_kept():
    image = {"type": "image", "mimeType": "image/png", "data": JPEG}
    copied = shown({"content": [image], "structuredContent": {"content": [image]}})
    assert (copied.text, [each.media_type for each in copied.media]) == ("", ["image/jpeg"])
    described = shown({"content": [image], "structuredContent": {"picture": JPEG, "width": 640}})
    assert json.loads(described.text) == {"picture": "(see above)", "width": 640}


@pytest.mark.parametrize(
    ("text", "data", "is_added"),
    [
        ("5", {"result": 5}, False),
        ('say "hi"\n\tthere', {"content": 'say "hi"\n\tthere'}, False),
        (json.dumps({"city": "Tromsø", "open": True}, indent=2), {"city": "Tromsø", "open": True}, False),
        ("The search went well, and what it found is in the structured content.", {"ids": [7]}, True),
    ],
)
def test_structured_content_is_added_unless_the_text_says_it_all(text, data, is_added):
    added = "\n" + json.dumps(data, separators=(",", ":"))
    assert shown(saying(text) | {"structuredContent": data}).text == text + added * is_added


def test_a_flawed_block_does_not_lose_the_result():
    blocks = [
        {"type": "text", "text": "Paid.", "annotations": {"priority": "high"}},
        {"type": "json", "json": 1},
        {"type": "image", "data": f"data:image/jpeg;base64,{JPEG}"},
        {"type": "image", "mimeType": "image/png", "data": "not base64!"},
    ]
    result = shown({"content": blocks})
    assert result.text.splitlines()[:2] == ["Paid.", '{"type":"json","json":1}'] and "[Left out" in result.text
    assert [each.data for each in result.media] == [JPEG] and not result.is_error
    assert shown({"structuredContent": {"result": 0}}).text == '{"result":0}'
