"""Whatever is in a stored history or checkpoint, the outcome is a `ValueError`, or messages that can be sent and saved.

To search with atheris: python -m tests.history.fuzz -max_total_time=60
"""

import json
import sys
from contextlib import suppress
from pathlib import Path

from agent_sync import dump_messages, load_messages
from agent_sync._loop.pause import Checkpoint
from agent_sync.history.repair import repair
from agent_sync.testing import check_transcript
from tests.providers.fuzz import mutate

SAMPLES = Path(__file__).parents[1] / "samples"
FOREIGN = [
    {"role": "system", "content": "Be brief."},
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "Look"},
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}},
            {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,AA=="}},
        ],
    },
    {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "c", "content": "42"},
    {"role": "assistant", "content": "Done.", "refusal": None, "reasoning_content": "Hm."},
]
DOCUMENTS = [json.dumps(FOREIGN), *((SAMPLES / f"{name}-v1.json").read_text() for name in ("messages", "checkpoint"))]


def check(text):
    with suppress(ValueError):
        assert Checkpoint(text).messages
    try:
        messages = load_messages(text)
    except ValueError:
        return
    assert dump_messages(load_messages(dump_messages(messages))) == dump_messages(messages)
    check_transcript(repair(messages))


def check_mutant(pick):
    check(json.dumps(mutate(json.loads(DOCUMENTS[pick(len(DOCUMENTS))]), pick)))


def fuzz_one(data):
    choices = iter(data)
    check(data)
    check_mutant(lambda count: next(choices, 0) % count)


if __name__ == "__main__":
    import atheris

    atheris.instrument_all()
    atheris.Setup(sys.argv, fuzz_one)
    atheris.Fuzz()
