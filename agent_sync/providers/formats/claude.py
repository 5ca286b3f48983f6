"""How Claude is asked to think, whoever serves it."""

from __future__ import annotations

from collections.abc import Sequence

from agent_sync.messages import Message
from agent_sync.providers.profiles import Profile
from agent_sync.providers.replay import is_reasoning, pieces
from agent_sync.providers.wire import FittedRequest, Json, ModelSettings

STYLES = ("adaptive", "between_tools", "budget")

_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576, "max": 28672}
_LEAST_BUDGET = 1024


def check_budget(settings: ModelSettings, profile: Profile) -> None:
    """Raise `ValueError` if the token limit leaves no room to think."""
    has_budget = profile.effort_style == "budget" and settings.reasoning in _BUDGETS
    if has_budget and settings.max_tokens and settings.max_tokens <= _LEAST_BUDGET:
        raise ValueError(f"Claude thinks for {_LEAST_BUDGET} tokens or more; set max_tokens above that.")


def thinking(request: FittedRequest) -> Json:
    """The `thinking` and `output_config` fields."""
    effort, style = request.settings.reasoning, request.profile.effort_style
    if effort is None:
        return {}
    if effort == "none":
        return {"thinking": {"type": "between_tools" if style == "between_tools" else "disabled"}}
    if style != "budget":
        return {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": effort}}
    if request.tool_choice not in (None, "none") or _is_in_unsigned_tool_loop(request.messages):
        return {}
    budget = min(_BUDGETS[effort], (request.max_tokens or 0) * 9 // 10)
    return {"thinking": {"type": "enabled", "budget_tokens": max(budget, _LEAST_BUDGET)}}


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
    return first is not None and not any(isinstance(value, dict) and is_reasoning(value) for value, _ in pieces(first))
