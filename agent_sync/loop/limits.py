"""How far a run may go."""

from __future__ import annotations

from dataclasses import dataclass

from agent_sync.checks import check_count, check_given, check_seconds


@dataclass(frozen=True)
class Limits:
    """A run that meets a limit ends with status "limited", and the field's name in `result.limit`. None is no limit."""

    max_turns: int | None = 50
    """Model calls. The last one may not use tools, so that there is an answer."""
    max_tool_calls: int | None = None
    max_parallel_tools: int | None = 32
    """Worker tools at once; the rest wait their turn."""
    max_tool_result_chars: int | None = 100_000
    """A longer result is cut for the model, and stays whole in the transcript."""
    max_output_tokens: int | None = None
    """Checked between stages, like `max_seconds` and `max_cost`."""
    max_seconds: float | None = None
    max_cost: float | None = None
    """In US dollars; needs the `cost` extra."""
    max_output_retries: int = 2
    """How often an answer that is not of the `output_type` is asked for again."""
    max_subagent_depth: int | None = 5
    """Levels of sub-agents below this run."""
    max_subagents: int | None = 100
    """Sub-agent runs at all levels below this run."""
    cancel_grace: float = 1
    """Seconds that a cancelled run waits for tools on workers."""

    def __post_init__(self) -> None:
        for name in ("max_turns", "max_parallel_tools", "max_tool_result_chars", "max_output_tokens"):
            check_count(name, getattr(self, name))
        for name in ("max_tool_calls", "max_output_retries", "max_subagent_depth", "max_subagents"):
            check_count(name, getattr(self, name), least=0)
        check_seconds("max_seconds", self.max_seconds)
        check_seconds("cancel_grace", self.cancel_grace)
        check_given(max_output_retries=self.max_output_retries, cancel_grace=self.cancel_grace)
        if self.max_cost is not None and not (isinstance(self.max_cost, (int, float)) and self.max_cost > 0):
            raise ValueError(f"max_cost must be a number of US dollars above 0, not {self.max_cost!r}.")
