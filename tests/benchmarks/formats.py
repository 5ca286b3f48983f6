"""What each wire format costs the client, beside Chat Completions and beside the vendor's own SDK.

Run as `python -m tests.benchmarks.formats`. Figures are the CPU time of all this process's threads, the median of
rounds in which every client takes its turn. The server is in another process, and writes each answer at once, so that
how reads happen to be batched does not decide the result. An SDK that is missing is left out.
"""

import multiprocessing
import os
import statistics
import sys
import time
from contextlib import suppress
from functools import cache

from agent_sync import AssistantMessage, UserMessage, create_provider
from agent_sync.testing import Reply, ScriptedServer, say
from agent_sync.testing.strict import FORMATS

WORD = "word "
DELTAS = {"short": 1, "usual": 100, "long": 2000}  # by the name of the model
HISTORY = 1001
CALLS = 20
ROUNDS = 9
WORK = ["a delta", "a call of 1 delta", "a call of 100 deltas", f"a call of 1 delta after {HISTORY:,} messages"]
PROVIDERS = ["openai-chat", "openai", "anthropic", "bedrock", "gemini"]


def serve(pipe):
    @cache
    def reply(api, deltas):
        output, ending = FORMATS[api].frames(say(*[WORD] * deltas), 1)
        return Reply(raw=[b"".join(output + ending)])

    def answer(request):
        place = request.path + request.body.get("model", "")
        return reply(request.api, next(count for model, count in DELTAS.items() if model in place))

    with ScriptedServer(answer, strict=False) as server:
        pipe.send(server.url)
        pipe.recv()


def turns(count):
    return [("assistant" if index % 2 else "user", f"Message {index}. " * 10) for index in range(count)]


# Each client takes the server's URL and the turns, and gives a function from a model's name to the streamed text.


def ours(name, url, history):
    provider = create_provider(name, base_url=url, api_key="unused")
    messages = [(UserMessage if role == "user" else AssistantMessage)(text=text) for role, text in history]
    return lambda model: "".join(chunk.text for chunk in provider.complete_stream(model=model, messages=messages))


def openai_chat(url, history):
    import openai

    create = openai.OpenAI(base_url=url, api_key="unused").chat.completions.create
    messages = [{"role": role, "content": text} for role, text in history]
    return lambda model: "".join(
        chunk.choices[0].delta.content or ""
        for chunk in create(model=model, messages=messages, stream=True)
        if chunk.choices
    )


def openai_responses(url, history):
    import openai

    create = openai.OpenAI(base_url=url, api_key="unused").responses.create
    items = [{"role": role, "content": text} for role, text in history]
    return lambda model: "".join(
        event.delta
        for event in create(model=model, input=items, stream=True)
        if event.type == "response.output_text.delta"
    )


def anthropic(url, history):
    import anthropic

    create = anthropic.Anthropic(base_url=url, api_key="unused").messages.create
    messages = [{"role": role, "content": text} for role, text in history]
    return lambda model: "".join(
        event.delta.text
        for event in create(model=model, max_tokens=8192, messages=messages, stream=True)
        if event.type == "content_block_delta"
    )


def botocore(url, history):
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.session import Session

    # Ours sends a bearer key, so this is spared the signature too.
    client = Session().create_client(
        "bedrock-runtime", "us-east-1", endpoint_url=url, config=Config(signature_version=UNSIGNED)
    )
    messages = [{"role": role, "content": [{"text": text}]} for role, text in history]
    return lambda model: "".join(
        event["contentBlockDelta"]["delta"]["text"]
        for event in client.converse_stream(modelId=model, messages=messages)["stream"]
        if "contentBlockDelta" in event
    )


def google_genai(url, history):
    from google import genai

    client = genai.Client(vertexai=False, api_key="unused", http_options={"base_url": url})
    contents = [{"role": "user" if role == "user" else "model", "parts": [{"text": text}]} for role, text in history]
    return lambda model: "".join(
        chunk.text or "" for chunk in client.models.generate_content_stream(model=model, contents=contents)
    )


SDKS = dict(zip(PROVIDERS, [openai_chat, openai_responses, anthropic, botocore, google_genai], strict=True))


def cpu_seconds(ask, model, calls=1):
    start = time.process_time()
    for _ in range(calls):
        assert ask(model) == WORD * DELTAS[model]
    return (time.process_time() - start) / calls


def sample(short, with_history):
    """Microseconds for each of `WORK`."""
    call = cpu_seconds(short, "short", CALLS)
    delta = (cpu_seconds(short, "long") - call) / (DELTAS["long"] - 1)
    seconds = delta, call, cpu_seconds(short, "usual", 5), cpu_seconds(with_history, "short", 2)
    return [each * 1e6 for each in seconds]


def measure(url):
    clients = {}
    for name in PROVIDERS:
        clients[name, "ours"] = [ours(name, url, turns(count)) for count in (1, HISTORY)]
        with suppress(ImportError):
            clients[name, "sdk"] = [SDKS[name](url, turns(count)) for count in (1, HISTORY)]
    rounds = [{key: sample(*pair) for key, pair in clients.items()} for _ in range(ROUNDS + 1)][1:]  # one to warm up
    return {
        key: [statistics.median(each[key][column] for each in rounds) for column in range(len(WORK))] for key in clients
    }


def main():
    os.environ.update(NO_PROXY="127.0.0.1", no_proxy="127.0.0.1", AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
    context = multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    server = context.Process(target=serve, args=(other_end,), daemon=True)
    server.start()
    costs = measure(pipe.recv())
    pipe.send("stop")
    server.join()

    print(f"Client CPU in microseconds, Python {sys.version.split()[0]}.\n")
    print("| Provider | Cost of | agent_sync | Times Chat Completions | Vendor's SDK | Share of the SDK's |")
    print("|---|---|--:|--:|--:|--:|")
    for column, work in enumerate(WORK):
        for name in PROVIDERS:
            own, sdk = costs[name, "ours"][column], costs.get((name, "sdk"))
            peer = f"{sdk[column]:,.1f} | {own / sdk[column]:.2f}" if sdk else "not installed | "
            print(f"| {name} | {work} | {own:,.1f} | {own / costs['openai-chat', 'ours'][column]:.2f} | {peer} |")


if __name__ == "__main__":
    main()
