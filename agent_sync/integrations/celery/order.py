"""What a worker is asked to run. It waits in Redis, so that no prompt is in the broker or in Celery's logs."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from agent_sync._loop.driver import RunOptions
from agent_sync._loop.state import RunState
from agent_sync.agent import Agent
from agent_sync.conversation import Conversation
from agent_sync.decisions import Decision, dump_decision, load_decision
from agent_sync.errors import ConversationConflictError
from agent_sync.history.stored import check_envelope, message_to_dict, messages_from_dicts, parse, serialize
from agent_sync.messages import Message

if TYPE_CHECKING:
    from typing_extensions import Unpack

ORDER_VERSION = 2


@dataclass(frozen=True, kw_only=True, repr=False)
class Order:
    """Prompts on a history, or decisions on a checkpoint. With the id of a `conversation`, those were read from it."""

    prompts: Sequence[Message] = ()
    history: Sequence[Message] = ()
    checkpoint: str | None = None
    decisions: Mapping[str, Decision] = field(default_factory=dict)
    context: Any = None
    conversation: str | None = None

    def to_run(self, agent: Agent[Any], **options: Unpack[RunOptions]) -> RunState:
        """The run that it asks for, not yet begun."""
        options["context"] = self.context
        if self.checkpoint is None:
            return agent.new_run(list(self.prompts), history=self.history, **options)
        return agent.resumed_run(self.checkpoint, self.decisions, **options)

    def to_stored_run(self, conversation: Conversation[Any], timeout: float | None) -> RunState:
        """As `to_run`, saving as it goes. The conversation must be as it was when the order was made."""
        options: RunOptions = {"context": self.context, "timeout": timeout}
        if self.checkpoint is None and conversation.messages == self.history:
            return conversation.new_run(list(self.prompts), **options)
        if self.checkpoint is not None and conversation.checkpoint == self.checkpoint:
            return conversation.resumed_run(self.decisions, **options)
        raise ConversationConflictError(
            "The conversation changed while the run was queued, or the workers have another store; ask again."
        )

    def dump(self) -> str:
        """Its versioned JSON. Raises `TypeError` if the context would not arrive as it is."""
        _check_context(self.context)
        return serialize(
            "order",
            ORDER_VERSION,
            prompts=[message_to_dict(message) for message in self.prompts],
            history=[message_to_dict(message) for message in self.history],
            checkpoint=self.checkpoint,
            decisions={key: dump_decision(each) for key, each in self.decisions.items()},
            context=self.context,
            conversation=self.conversation,
        )

    @classmethod
    def load(cls, text: str | bytes) -> Order:
        """The reverse of `dump`."""
        data = check_envelope("order", ORDER_VERSION, parse("order", text))
        return cls(
            prompts=messages_from_dicts(data["prompts"]),
            history=messages_from_dicts(data["history"]),
            checkpoint=data["checkpoint"],
            decisions={key: load_decision(each) for key, each in data["decisions"].items()},
            context=data["context"],
            conversation=data["conversation"],
        )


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
