"""What a local conversation does for a browser, a worker does too."""

import json
import os

import pytest

pytest.importorskip("celery")

from agent_sync.integrations.wsgi.vercel import ChatRequest
from agent_sync.testing import refuse
from tests.support import texts


def test_an_edit_from_usechat_replaces_its_message(cluster, server, desk):
    server.script("A1", "A2")
    chat = cluster.clerk.conversation(os.urandom(8).hex())
    for text, more in [("Q", {}), ("Edited", {"messageId": "m"})]:
        message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": text}]}
        chat.prompt(ChatRequest.parse(json.dumps({"messages": [message], **more})).prompt, context=desk)
    assert texts(chat.messages) == ["Edited", "A2"]


def test_a_refused_item_is_left_out(cluster, server, desk):
    server.script(refuse(400), refuse(400), "Hello.")
    chat = cluster.clerk.conversation(os.urandom(8).hex())
    assert [chat.start(text, context=desk).result(30).status for text in ("poison", "Hi")] == ["error", "completed"]
    assert "poison" not in json.dumps(server.requests[-1].body)
