"""What each Claude model takes, whoever serves it. A name with no version in it is taken for the newest model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from agent_sync.messages import Message
from agent_sync.providers.model import ModelRequest
from agent_sync.providers.wire import Json, ModelSettings

_UNKNOWN = (99, 0)
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576, "max": 28672}
_LEAST_BUDGET = 1024


class Claude(NamedTuple):
    """A model's family, such as "opus", and its version."""

    family: str
    version: tuple[int, int]

    @property
    def binds_thinking(self) -> bool:
        """Whether a thinking block is refused once anything before it has changed."""
        return self.version >= (5, 1)

    @property
    def has_schema_mode(self) -> bool:
        """Whether its answer can be constrained by a schema."""
        return self.version >= (4, 5)

    @property
    def thinks_on_a_budget(self) -> bool:
        """Whether it takes a number of tokens rather than an effort."""
        return self.version < (4, 6)

    @property
    def can_be_forced(self) -> bool:
        """Whether it can be made to call a tool."""
        return self.version < ((5, 1) if self.family in ("fable", "mythos") else (5, 5)) or self.version == _UNKNOWN

    def max_tokens(self, settings: ModelSettings) -> int:
        """The limit to send: the user's, or one that is within the ceiling of every such model."""
        if settings.max_tokens:
            return settings.max_tokens
        return 4096 if self.version < (3, 5) else 32000 if (3, 7) <= self.version < _UNKNOWN else 8192

    def check(self, settings: ModelSettings) -> None:
        """Raise `ValueError` for a setting that this model refuses."""
        if settings.samples and (4, 7) <= self.version < _UNKNOWN:
            raise ValueError("Claude 4.7 and later take no temperature or top_p; leave them out.")
        if settings.reasoning == "none":
            if (self.family == "opus" and self.version >= (5, 5)) or (
                self.family == "sonnet" and self.version > (5, 5)
            ):
                raise ValueError("This Claude model always thinks; use reasoning='low' in place of 'none'.")
        elif settings.reasoning and self.version < (3, 7):
            raise ValueError("Claude models before 3.7 cannot think; leave out reasoning=.")
        elif settings.reasoning and self.thinks_on_a_budget and self.max_tokens(settings) <= _LEAST_BUDGET:
            raise ValueError(f"Claude thinks for {_LEAST_BUDGET} tokens or more; set max_tokens above that.")

    def thinking(self, settings: ModelSettings, request: ModelRequest) -> Json:
        """The `thinking` and `output_config` fields for `settings.reasoning`."""
        effort = settings.reasoning
        if effort is None:
            return {}
        if effort == "none":
            return {"thinking": {"type": "between_tools" if self == ("sonnet", (5, 5)) else "disabled"}}
        if not self.thinks_on_a_budget:
            config = {"effort": "low" if effort == "minimal" else effort}
            return {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": config}
        if request.forced_tool or _is_in_unsigned_tool_loop(request.messages):
            return {}
        budget = min(_BUDGETS[effort], self.max_tokens(settings) * 9 // 10)
        return {"thinking": {"type": "enabled", "budget_tokens": max(budget, _LEAST_BUDGET)}}


@lru_cache(maxsize=256)
def claude(model: str) -> Claude:
    """Read a name such as claude-opus-4-6, claude-3-5-haiku-latest or us.anthropic.claude-sonnet-4-20250514-v1:0."""
    found = re.search(r"claude-(?:([a-z]+)-)?(\d{1,2})(?:[-.](\d{1,2}))?(?!\d)(?:-([a-z]+))?", model.lower())
    if not found:
        return Claude("", _UNKNOWN)
    return Claude(found[1] or found[4] or "", (int(found[2]), int(found[3] or 0)))


def _is_in_unsigned_tool_loop(messages: Sequence[Message]) -> bool:
    """Thinking on a budget is refused within a tool loop that began without it, as on another provider."""
    first = None
    following = ""
    for message in reversed(messages):
        if message.role == "assistant":
            if not message.tool_calls:
                break
            first = message
        elif message.role == "user" and following == "assistant":
            break
        following = message.role
    return first is not None and not first.replay
