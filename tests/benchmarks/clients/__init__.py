"""One module for each client, with `build(url, work)`.

It does what a program does once, and returns a function or coroutine function that gives the text of one run.
"""

OURS = "agent_sync"
BY_HAND = "requests"
BARE = "openai"
AGENT_SDKS = ("agno", "openai-agents", "pydantic-ai", "langchain")
CLIENTS = (OURS, BY_HAND, BARE, *AGENT_SDKS)


def load(name):
    from importlib import import_module

    return import_module(f"{__name__}.with_{name.replace('-', '_')}")
