"""What a run has spent, against its limits."""

from __future__ import annotations

import threading
from time import monotonic
from types import SimpleNamespace

from agent_sync.loop.limits import Limits
from agent_sync.messages import EMPTY_USAGE, Usage
from agent_sync.pricing import Charge, require_price


class Budget:
    """The counters go into a checkpoint, so a limit holds across a pause. `usage` is this run's alone."""

    COUNTERS = ("turns", "tool_calls", "output_tokens", "cost", "seconds")

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.usage = EMPTY_USAGE
        self.turns = 0
        self.tool_calls = 0
        self.output_tokens = 0
        self.cost = 0.0
        self._started = monotonic()
        self._lock = threading.Lock()  # sub-agents spend from their own threads

    @property
    def seconds(self) -> float:
        """Time spent running."""
        return monotonic() - self._started

    @seconds.setter
    def seconds(self, spent: float) -> None:
        self._started = monotonic() - spent

    def spend(self, usage: Usage, provider: str, model: str) -> None:
        """Count one model call."""
        with self._lock:
            self.usage = usage if self.usage is EMPTY_USAGE else self.usage + usage
            self.output_tokens += usage.output_tokens
        cost = self.price(usage, provider, model)
        with self._lock:
            self.cost += cost

    def count_tool_call(self) -> None:
        """Count one tool call."""
        with self._lock:
            self.tool_calls += 1

    def price(self, usage: Usage, provider: str, model: str) -> float:
        """What a call costs, if there is a `max_cost`. Raises for a model with no known price."""
        if self.limits.max_cost is None:
            return 0
        require_price(SimpleNamespace(provider=provider, name=model))
        return Charge(provider, model, usage).cost() or 0

    def exhausted(self) -> str | None:
        """The limit that ends the run now, if any."""
        limits = self.limits
        if limits.max_output_tokens is not None and self.output_tokens >= limits.max_output_tokens:
            return "max_output_tokens"
        if limits.max_seconds is not None and self.seconds >= limits.max_seconds:
            return "max_seconds"
        if limits.max_cost is not None and self.cost >= limits.max_cost:
            return "max_cost"
        return None

    def has_turns(self) -> bool:
        """Whether the model may be called again."""
        return self.limits.max_turns is None or self.turns < self.limits.max_turns

    def has_tool_calls(self) -> bool:
        """Whether another tool may run."""
        return self.limits.max_tool_calls is None or self.tool_calls < self.limits.max_tool_calls
