"""Test your agents with no key or network: a scripted model, and a scripted loopback server."""

from agent_sync.testing.forbidding import forbid_real_models
from agent_sync.testing.formats.common import InvalidRequestError
from agent_sync.testing.invariants import check_run
from agent_sync.testing.model import ScriptedModel
from agent_sync.testing.overriding import override
from agent_sync.testing.script import Reply, call, refuse, say, silence
from agent_sync.testing.server import ReceivedRequest, ScriptedServer
from agent_sync.testing.strict import check_request, check_transcript
from agent_sync.testing.sweeping import Trial, sweep

__all__ = [
    "InvalidRequestError",
    "ReceivedRequest",
    "Reply",
    "ScriptedModel",
    "ScriptedServer",
    "Trial",
    "call",
    "check_request",
    "check_run",
    "check_transcript",
    "forbid_real_models",
    "override",
    "refuse",
    "say",
    "silence",
    "sweep",
]
