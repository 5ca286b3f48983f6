"""Conversations that hold large files."""

import base64
import json
import os
import tracemalloc

import pytest

from agent_sync import Agent, Conversation, Media
from agent_sync.jsontext import LongText, encode_body


@pytest.mark.parametrize("odd", ["plain", "half an emoji \ud83d"])
def test_a_long_text_is_written_whole_with_one_copy(odd):
    file = "é\n" + "x" * 4_000_000
    tracemalloc.start()
    try:
        body = encode_body({"files": [LongText(f"{number}:", file) for number in range(4)], "text": odd})
        assert tracemalloc.get_traced_memory()[1] < 1.5 * len(body)
    finally:
        tracemalloc.stop()
    assert json.loads(body)["files"] == [f"{number}:{file}" for number in range(4)]


@pytest.mark.parametrize("provider", ["openai", "openai-compatible", "anthropic", "gemini"])
def test_a_large_file_reaches_the_provider_in_each_turn(server, provider):
    server.script("One", "Two")
    content = b"%PDF-1.4 " + os.urandom(600_000)
    chat = Conversation(Agent(server.provider(provider).model("m")))
    chat.prompt(["Read this.", Media.from_bytes(content, "application/pdf")])
    chat.prompt("Go on.")
    assert all(base64.b64encode(content).decode() in str(request.body) for request in server.requests)
