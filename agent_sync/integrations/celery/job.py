"""What a worker is asked to run. It waits in Redis or in a store, so no prompt is in the broker or in Celery's logs."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from agent_sync._loop.driver import RunOptions, new_run, resumed_run
from agent_sync._loop.pause import Checkpoint
from agent_sync._loop.state import RunState
from agent_sync.agent import Agent
from agent_sync.decisions import Decision, dump_decision, load_decision
from agent_sync.history.repair import repair, without_unfinished_answer
from agent_sync.history.stored import check_envelope, message_to_dict, messages_from_dicts, parse, serialize
from agent_sync.messages import Message

JOB_VERSION = 2
_FORMAT = "order"  # the name under which version 1 stored it


@dataclass(frozen=True, kw_only=True, repr=False)
class Job:
    """Prompts on a history, or decisions on a checkpoint. A conversation's job leaves both of those in its store."""

    prompts: Sequence[Message] = ()
    history: Sequence[Message] = ()
    checkpoint: str | None = None
    decisions: Mapping[str, Decision] = field(default_factory=dict)
    replacing: str | None = None
    context: Any = None
    tool_choice: str | None = None
    budget: Sequence[Any] | None = None
    """The id and the `max_cost` of the `map` that it is a row of."""
    task: str | None = None
    """The name of the task that queued it, which alone may read its run."""
    conversation: str | None = None
    """Only in version 1, whose conversations' jobs held a copy of the history."""

    @property
    def pause(self) -> str | None:
        """A name for its checkpoint, which is the same after a database or a browser has reformatted that."""
        if self.checkpoint is None:
            return None
        return hashlib.sha256(json.dumps(json.loads(self.checkpoint), sort_keys=True).encode()).hexdigest()

    def transcript(self) -> list[Message]:
        """The messages that its run begins with."""
        if self.checkpoint is not None:
            return repair(Checkpoint(self.checkpoint).messages)
        return repair(self.history if self.prompts else without_unfinished_answer(list(self.history)), abandon=True)

    def options(self, timeout: float | None) -> RunOptions:
        return {"context": self.context, "tool_choice": self.tool_choice, "timeout": timeout}

    def to_run(self, agent: Agent[Any], options: RunOptions) -> RunState:
        """The run that it asks for, not yet begun."""
        if self.checkpoint is None:
            return new_run(agent, list(self.prompts), self.history, options)
        return resumed_run(agent, self.checkpoint, self.decisions, options)

    def dump(self) -> str:
        """Its versioned JSON. Raises `TypeError` if the context would not arrive as it is."""
        _check_context(self.context)
        encoded = {
            "prompts": [message_to_dict(message) for message in self.prompts],
            "history": [message_to_dict(message) for message in self.history],
            "decisions": {key: dump_decision(each) for key, each in self.decisions.items()},
        }
        return serialize(_FORMAT, JOB_VERSION, **vars(self) | encoded)

    @classmethod
    def load(cls, text: str | bytes) -> Job:
        """The reverse of `dump`."""
        data = check_envelope(_FORMAT, JOB_VERSION, parse(_FORMAT, text))
        data["prompts"], data["history"] = messages_from_dicts(data["prompts"]), messages_from_dicts(data["history"])
        data["decisions"] = {key: load_decision(each) for key, each in data["decisions"].items()}
        return cls(**{name: value for name, value in data.items() if name in cls.__annotations__})


def _check_context(context: Any) -> None:
    try:
        if json.loads(json.dumps(context, allow_nan=False)) == context:
            return
        problem = "it holds a tuple, or a key that is not text"
    except (TypeError, ValueError, RecursionError) as error:
        problem = str(error)
    raise TypeError(
        f"context must be plain JSON to reach a worker ({problem}); pass ids, and load objects in the tool."
    )
