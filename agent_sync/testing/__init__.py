"""Test your agents with no key or network: a scripted model, and a scripted loopback server."""

from agent_sync.testing.model import ScriptedModel
from agent_sync.testing.script import Reply, call, refuse, say, silence
from agent_sync.testing.server import ReceivedRequest, ScriptedServer

__all__ = ["ReceivedRequest", "Reply", "ScriptedModel", "ScriptedServer", "call", "refuse", "say", "silence"]
