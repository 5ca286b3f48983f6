import json
import re

from agent_sync import Agent, AssistantMessage, Limits, Media, UserMessage, create_provider
from tests.benchmarks.work import API_KEY, IMAGE_TYPE, INSTRUCTIONS, MODEL


def make_agent(url, tools=()):
    model = create_provider("openai-compatible", base_url=url, api_key=API_KEY).model(MODEL)
    return Agent(model, instructions=INSTRUCTIONS, tools=tools, limits=Limits(max_tool_result_chars=None))


def _text_in(body):
    """What a browser would read. It is counted in our cost, so it is parsed in one go."""
    data = re.findall(rb"^data: (.*)", b"".join(body), re.MULTILINE)
    return "".join(event.get("text", "") for event in json.loads(b"[%b]" % b",".join(data)))


def build(url, work):
    agent = make_agent(url, work.functions())
    run = agent.stream if work.way == "sse" else getattr(agent, work.way)
    text, images, history = work.prompt(), work.images(), work.history()
    if not work.dicts:
        history = [(UserMessage if m["role"] == "user" else AssistantMessage)(text=m["content"]) for m in history]

    if work.way == "sse":
        from agent_sync.integrations.wsgi import sse

    def ask():
        prompt = UserMessage(text=text, media=[Media.from_bytes(i, IMAGE_TYPE) for i in images]) if images else text
        if work.way == "invoke":
            return run(prompt, history=history).content
        if work.way == "sse":
            return _text_in(sse(run(prompt, history=history)))
        with run(prompt, history=history) as stream:
            return "".join(stream.iter_text())

    return ask
