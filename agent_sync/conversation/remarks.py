"""What the user says while a run is going."""

from __future__ import annotations

from collections import deque

from agent_sync._loop.state import RunState
from agent_sync.history.reading import Prompt, read_prompt
from agent_sync.messages import Message
from agent_sync.plugin import Plugin, Run

Queue = deque[list[Message]]


class Remarks(Plugin):
    """Any thread adds to the queues; only the run that holds the conversation takes from them."""

    def __init__(self) -> None:
        self.steering: Queue = deque()
        self.follow_ups: Queue = deque()

    def before_model(self, run: Run) -> None:
        for _ in range(len(self.steering)):
            _deliver(run, self.steering)

    def before_end(self, run: Run) -> bool:
        queue = self.steering or self.follow_ups
        if not queue:
            return False
        _deliver(run, queue)
        return True

    def clear(self) -> None:
        """Forget all that has not been delivered."""
        self.steering.clear()
        self.follow_ups.clear()


def read_remark(prompt: Prompt) -> list[Message]:
    """The messages of one steer or follow-up."""
    messages = read_prompt(prompt)
    if not messages or any(message.role in ("assistant", "tool") for message in messages):
        raise ValueError("Steering and follow-ups are what the user says; pass text or a user message.")
    return messages


def _deliver(run: Run, queue: Queue) -> None:
    run.token.raise_if_cancelled()
    messages = queue.popleft()
    assert isinstance(run, RunState)
    run.guard("check_prompt", messages)
    for message in messages:
        run.commit(message)
