"""Runs a job's rows on this process's threads, from one budget."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from agent_sync._loop.budget import Budget
from agent_sync._loop.driver import RunOptions, drive, finish, new_run, raise_interruption
from agent_sync.batch.job import Job, MapOptions, Row
from agent_sync.cancellation.token import CancellationToken
from agent_sync.config import LoopConfig, is_function
from agent_sync.history.reading import Prompt
from agent_sync.limits import Limits
from agent_sync.pricing import Charge, require_price
from agent_sync.result import RunResult


def local_job(agent: LoopConfig, prompts: Iterable[Prompt], options: MapOptions) -> Job:
    """The job of `agent.map`."""
    return Job(prompts, options, partial(LocalRunner, agent, options), agent.propagate)


class JobBudget(Budget):
    """The `max_cost` that all rows spend from. It keeps only the sum, since a job may be endless."""

    def __init__(self, max_cost: float) -> None:
        super().__init__(Limits(max_turns=None, max_cost=max_cost))

    def spend(self, charge: Charge) -> None:
        cost = charge.cost()
        with self.lock:
            if cost is None:
                self.charges[:] = [charge]  # `exhausted` will say that it has no price
            else:
                self._cost += cost


class LocalRunner:
    """Each row is an ordinary run on a worker."""

    has_journal = False

    def __init__(self, agent: LoopConfig, options: MapOptions) -> None:
        self.name, self.agent = agent.name, agent
        self.options: RunOptions = {"context": options.get("context"), "timeout": options.get("timeout")}
        self.budget = JobBudget(max_cost) if (max_cost := options.get("max_cost")) else None
        if self.budget and not is_function(agent.model):
            require_price(agent.model)

    def plan(self, row: Row) -> Callable[[CancellationToken], RunResult[Any]]:
        return partial(self._run, row)

    def is_spent(self) -> bool:
        return self.budget is not None and not self.budget.charges and self.budget.exhausted() is not None

    def close(self) -> None:
        pass

    def _run(self, row: Row, token: CancellationToken) -> RunResult[Any]:
        run = new_run(self.agent, row.prompt, None, {**self.options, "cancellation_token": token})
        run.job_budget, row.transcript = self.budget, lambda: list(run.messages)
        result = finish(run, drive(run))
        raise_interruption(run)
        return result
