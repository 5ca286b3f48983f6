"""What the tests of this folder share."""

import threading
from contextlib import contextmanager

from agent_sync import tool
from agent_sync.history.repair import repair


@tool(needs_approval=True)
def refund(order: str) -> str:
    """Pay an order back."""
    return f"Refunded {order}."


def results(result):
    return [message for message in result.messages if message.role == "tool"]


def of_type(events, kind):
    return [event for event in events if event.type == kind]


def text_of(request):
    return "\n".join(message.text for message in request.messages)


def is_sendable(messages):
    return repair(messages) == list(messages)


@contextmanager
def once(wait, then):
    """Call `then` on another thread as soon as `wait` returns."""
    thread = threading.Thread(target=lambda: (wait(), then()), daemon=True)
    thread.start()
    yield
    thread.join(10)
