import pytest

from agent_sync import Agent, Conversation, MemoryStore


@pytest.fixture
def store():
    return MemoryStore()


@pytest.fixture
def open_chat(server, store):
    """Opens one stored conversation afresh, as each request of a web application does."""

    def open_chat(store=store, **options):
        return Conversation(Agent(server.model(), **options), store=store, id="c")

    return open_chat
