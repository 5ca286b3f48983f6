"""Our provider with no agent around it, which is the counterpart of a vendor's own SDK."""

from agent_sync import SystemMessage, UserMessage, create_provider
from tests.benchmarks.clients.with_agent_sync import typed
from tests.benchmarks.work import API_KEY, INSTRUCTIONS, MODEL


def make_provider(url, api):
    return create_provider("openai" if api == "openai-responses" else api, base_url=url, api_key=API_KEY)


def build(url, work):
    complete = make_provider(url, work.api).complete_stream
    messages = [SystemMessage(text=INSTRUCTIONS), *typed(work.history()), UserMessage(text=work.prompt())]
    return lambda: "".join(chunk.text for chunk in complete(model=MODEL, messages=messages))
