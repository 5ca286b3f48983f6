"""The stateful form of an agent."""

from agent_sync.conversation.conversation import Conversation

__all__ = ["Conversation"]
