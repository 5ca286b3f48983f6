"""Workers and the clock, when a thread cannot start or a framework's state must be carried."""

import threading

import pytest

from agent_sync.cancellation import clock, workers
from agent_sync.cancellation.inbox import Inbox
from tests.support import PATIENCE, raises


@pytest.fixture
def no_idle_worker(monkeypatch):
    class NeverIdle(dict):
        def popitem(self):
            raise KeyError

    monkeypatch.setattr(workers, "_idle", NeverIdle())


def test_a_frameworks_state_is_restored_on_the_worker_before_the_job(monkeypatch):
    monkeypatch.setattr(workers, "_captures", [])
    seen = Inbox()
    workers.carry_to_workers(lambda: None)
    workers.carry_to_workers(lambda: lambda: seen.put(("restored", workers.on_worker())))
    workers.spawn(lambda: seen.put(("ran", workers.on_worker())))
    assert [seen.get(), seen.get()] == [("restored", True), ("ran", True)]
    assert not workers.on_worker()


def test_a_job_runs_even_if_its_state_cannot_be_restored(monkeypatch):
    monkeypatch.setattr(workers, "_captures", [lambda: raises(KeyError())])
    ran = threading.Event()
    workers.spawn(ran.set)
    assert ran.wait(PATIENCE)


def test_a_shortage_of_threads_is_raised(monkeypatch, no_idle_worker):
    monkeypatch.setattr(threading.Thread, "start", raises(RuntimeError("can't start new thread")))
    with pytest.raises(RuntimeError, match="new thread"):
        workers.spawn(int)


def test_an_interrupt_that_upsets_a_threads_lock_is_still_an_interrupt(monkeypatch, no_idle_worker):
    upset = RuntimeError("release unlocked lock")
    upset.__context__ = KeyboardInterrupt()
    monkeypatch.setattr(threading.Thread, "start", raises(upset))
    with pytest.raises(KeyboardInterrupt):
        workers.spawn(int)


def test_a_clock_that_could_not_start_drops_that_timer_and_starts_for_the_next(monkeypatch):
    fresh, fired = clock._Clock(), Inbox()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(clock, "spawn", raises(RuntimeError("can't start new thread")))
        fresh.call_at(0, lambda: fired.put("first"))
    fresh.call_at(0, lambda: fired.put("second"))
    assert fired.get() == "second" and not fired.has_item_within(0)
