"""What the tests of providers share."""

import json

import pytest

from agent_sync import Media, Retry
from agent_sync.providers.vendors.compatible import SERVERS
from agent_sync.testing import Reply

FORMATS = ["openai-chat", "openai", "anthropic", "bedrock", "gemini"]
PROVIDERS = [*FORMATS, "azure", "vertex", "ollama", *SERVERS]
NO_RETRY = Retry(max_retries=0)
QUICK_RETRY = Retry(max_retries=1, base_delay=0)
HI = [{"role": "user", "content": "Hi"}]
IMAGE = Media.from_bytes(b"not really a picture", "image/png")
PDF = Media.from_bytes(b"%PDF-1.4 not really", "application/pdf", "Q3 report.v2.pdf")
DOCX = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"

each_format = pytest.mark.parametrize("name", FORMATS)
each_provider = pytest.mark.parametrize("name", PROVIDERS)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def sse(*payloads):
    return [f"data: {p if isinstance(p, str) else json.dumps(p)}\n\n".encode() for p in payloads]


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def as_json(payload, status=200, **headers):
    return Reply(
        raw=[json.dumps(payload).encode()], status=status, headers={"Content-Type": "application/json", **headers}
    )


def answer_to(server, name, reply, model="m", **options):
    """The message that a provider makes of a reply, or of the pieces of a stream."""
    server.script(reply if isinstance(reply, Reply) else Reply(raw=reply))
    return server.provider(name, **{"retry": NO_RETRY, **options}).complete(model=model, messages=HI)


def body_for(server, name, messages=HI, model="m", **settings):
    """What a provider sends, which the strict server has accepted."""
    server.script("Fine.")
    server.provider(name).complete(model=model, messages=messages, **settings)
    return server.requests[-1].body


def last_sent(server):
    return json.dumps(server.requests[-1].body)


def calls_in(message):
    return [(call.name, call.arguments) for call in message.tool_calls]
