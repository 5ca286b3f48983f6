"""Whatever a server sends, the outcome is a typed error, or a message that can be stored and sent back.

To search with atheris: python -m tests.providers.fuzz -max_total_time=60
"""

import json
import random
import sys
from contextlib import nullcontext

if __name__ == "__main__":
    import atheris

with atheris.instrument_imports(include=["agent_sync"]) if __name__ == "__main__" else nullcontext():
    from agent_sync import ModelRequest, ProviderError, UserMessage, create_provider, dump_messages, load_messages
    from agent_sync.history.repair import outgoing, repair
    from agent_sync.jsontext import encode_json
    from agent_sync.providers.accumulator import Accumulator
    from agent_sync.testing import say
    from agent_sync.testing.formats.bedrock import frame
    from agent_sync.testing.strict import FORMATS
    from agent_sync.transport.aws_events import read_frames

    NAMES = ["openai-compatible", "openai", "anthropic", "bedrock", "gemini"]
    MODELS = [create_provider(name, base_url="http://127.0.0.1", api_key="unused").model("m") for name in NAMES]

HI = UserMessage(text="Hi")
REPLY = say("Hel", "lo", reasoning=["H", "m"], calls=[("add", {"a": 1}), ("sub", "")])
VALUES = [
    None,
    True,
    0,
    -1,
    1.5,
    1e308,
    10**30,
    "",
    " ",
    "x",
    "\ud800",
    "1e999",
    [],
    [None],
    [{}],
    ["x"],
    {},
    {"text": 1},
]
VALUES += [
    {"text": "x"},
    [{"text": "x"}],
    [{"thinking": [{"text": "x"}]}],
    "error",
    "reasoning",
    "thinking",
    "tool_use",
]
KEYS = ["error", "usage", "type", "index", "id", "name", "text", "content", "refusal", "reasoning", "reasoning_details"]
KEYS += ["summary", "signature", "data", "extra_content", "x_groq", "status", "phase", "thought", "thoughtSignature"]
KEYS += [
    "promptFeedback",
    "finishMessage",
    "citationsContent",
    "redactedContent",
    "partial_json",
    "output_index",
    "code",
]


def check(model, body, streamed):
    """Returns whether the body was taken for an answer."""
    answer = Accumulator(model, ModelRequest([HI]))
    try:
        for chunk in model.wire.decode(iter([body[: len(body) // 2], body[len(body) // 2 :]]), streamed=streamed):
            answer.add(chunk)
    except ProviderError as error:
        str(error).encode()
        answer.cut("error", str(error))
        return False
    history = load_messages(dump_messages([HI, answer.whole(), HI]))
    encode_json(model.encode(ModelRequest(outgoing(repair(history)))))
    return True


def mutate(value, pick):
    """Change one place in a JSON value. `pick(n)` chooses a number below n."""
    if isinstance(value, dict) and value and pick(8):
        key = list(value)[pick(len(value))] if pick(4) else KEYS[pick(len(KEYS))]
        return {**value, key: mutate(value.get(key), pick)} if pick(8) else {k: v for k, v in value.items() if k != key}
    if isinstance(value, list) and value and pick(8):
        at = pick(len(value))
        return [*value[:at], mutate(value[at], pick), *value[at + pick(2) :]]
    return VALUES[pick(len(VALUES))]


def events_of(api):
    output, ending = FORMATS[api].frames(REPLY, 1)
    if api == "bedrock":
        return [(headers, json.loads(payload)) for headers, payload in read_frames(output + ending)]
    return [({}, json.loads(event.partition(b"data: ")[2])) for event in output + ending if b"[DONE]" not in event]


EVENTS = {model.api: [*events_of(model.api)] for model in MODELS}


def check_mutant(model, pick):
    """Damage a good answer inside its framing, where random bytes would seldom reach."""
    if not pick(3):
        payload = FORMATS[model.api].whole(REPLY, 1)
        for _ in range(1 + pick(3)):
            payload = mutate(payload, pick)
        return check(model, json.dumps(payload).encode(), streamed=False)
    events = list(EVENTS[model.api])
    for _ in range(1 + pick(3)):
        at = pick(len(events))
        headers, payload = events[at if pick(4) else pick(len(events))]
        events[at] = headers, mutate(payload, pick) if pick(8) else payload
    encoded = [(headers, json.dumps(payload).encode()) for headers, payload in events]
    return check(model, b"".join(frame(h, data) if h else b"data: %b\n\n" % data for h, data in encoded), streamed=True)


def fuzz_one(data):
    choices, rest = iter(data), random.Random(data)

    def pick(count):
        return next(choices, rest.randrange(256)) % count

    model, mode = MODELS[pick(len(MODELS))], pick(4)
    if mode < 2:
        check(model, data[2:], streamed=bool(mode))
    else:
        check_mutant(model, pick)


if __name__ == "__main__":
    atheris.Setup(sys.argv, fuzz_one)
    atheris.Fuzz()
