"""A paused run as versioned JSON, and the way back from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from agent_sync.decisions import Decision, Deny, PendingCall, Resumption
from agent_sync.errors import StoredDataError
from agent_sync.history.stored import check_envelope, message_to_dict, messages_from_dicts, parse, serialize, upgrade
from agent_sync.loop.budget import Budget
from agent_sync.loop.run import Run
from agent_sync.messages import Frozen

CHECKPOINT_VERSION = 1


class _PausedCall(Frozen):
    id: str
    pending: tuple[PendingCall, ...]
    saved: Any = None


def save_pause(run: Run) -> dict[str, Any]:
    """The `pending` and `checkpoint` of a paused run's result."""
    paused = [
        _PausedCall(
            id=each.call.id,
            pending=each.pause.pending or (PendingCall(**vars(each.call), call_id=each.call.id),),
            saved=each.pause.saved,
        )
        for each in (run.batch.paused if run.batch else ())
        if each.pause
    ]
    checkpoint = serialize(
        "checkpoint",
        CHECKPOINT_VERSION,
        messages=[message_to_dict(message) for message in run.messages],
        paused=[call.model_dump() for call in paused],
        spent={name: getattr(run.budget, name) for name in Budget.COUNTERS},
    )
    return {"pending": tuple(ask for call in paused for ask in call.pending), "checkpoint": checkpoint}


class Checkpoint:
    """A checkpoint that has been read and found whole."""

    def __init__(self, text: str) -> None:
        document = check_envelope("checkpoint", CHECKPOINT_VERSION, parse("checkpoint", text))
        self.messages = upgrade(messages_from_dicts(document.get("messages")))
        try:
            self._paused = [_PausedCall.model_validate(call) for call in document["paused"]]
            self._spent = {name: document["spent"][name] + 0 for name in Budget.COUNTERS}
            last = next(message for message in reversed(self.messages) if message.role == "assistant")
            calls = {call.id: call for call in last.tool_calls}
            self._calls = [calls[call.id] for call in self._paused]
        except (ValidationError, KeyError, TypeError, StopIteration):
            self._calls = []
        if not self._calls:
            raise StoredDataError("Cannot open the stored checkpoint: it is damaged, and names no paused call.")
        self.pending = tuple(ask for call in self._paused for ask in call.pending)

    def restore(self, run: Run, decisions: Mapping[str, Decision]) -> None:
        """Make a new run on `messages` begin with the paused calls. Raises `ValueError` for wrong decisions."""
        if not isinstance(decisions, Mapping):
            raise TypeError(f"decisions must be a dict of call ids, not {type(decisions).__name__}.")
        if unknown := decisions.keys() - {ask.id for ask in self.pending}:
            raise ValueError(f"No pending call has the id {unknown.pop()!r}; take the ids from result.pending.")
        run.resumed = {
            call.id: Resumption(call, {ask.id: _decision_on(ask, decisions) for ask in paused.pending}, paused.saved)
            for call, paused in zip(self._calls, self._paused, strict=True)
        }
        run.messages = [m for m in self.messages if m.role != "tool" or m.tool_call_id not in run.resumed]
        for name, value in self._spent.items():
            setattr(run.budget, name, value)


def _decision_on(ask: PendingCall, decisions: Mapping[str, Decision]) -> Decision:
    decision = decisions.get(ask.id)
    if decision is False:
        return Deny("The user declined.")
    # Only True approves: a form's "false" or "no" must never run a tool.
    if isinstance(decision, Deny) or (decision is True if ask.question is None else isinstance(decision, str)):
        return decision  # type: ignore[return-value]
    wanted = "True" if ask.question is None else "the answer as text"
    found = "no decision" if decision is None else f"the decision {decision!r}"
    raise ValueError(f"The call {ask.id!r} to {ask.name} has {found}; pass {wanted} or Deny(reason).")
