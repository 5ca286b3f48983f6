import threading
import time

from agent_sync import CancellationToken
from agent_sync.cancellation.token import ScopedToken
from tests.support import PATIENCE, in_thread


def test_until_it_is_closed_it_is_an_ordinary_token():
    token, heard = ScopedToken(timeout=0.01), threading.Event()
    token.on_cancellation_requested(heard.set)
    assert heard.wait(PATIENCE)
    token.close()
    assert token.reason == "timeout"


def test_its_timeout_ends_with_it():
    token = ScopedToken(timeout=0.1)
    child = CancellationToken(token)
    child.on_cancellation_requested(lambda: None)
    token.close()
    token.close()
    assert not child.wait(0.2) and not token.is_set() and child.deadline == float("inf")


def test_its_listeners_end_with_it_and_the_parent_lets_go():
    parent, heard = CancellationToken(), []
    token = ScopedToken(parent)
    token.on_cancellation_requested(lambda: heard.append("before"))
    token.close()
    token.on_cancellation_requested(lambda: heard.append("after"))
    assert not parent._listeners
    parent.cancel()
    token.on_cancellation_requested(lambda: heard.append("cancelled"))()
    assert token.is_set() and not heard


def test_children_and_waits_still_follow_its_parents():
    parent, heard = CancellationToken(), threading.Event()
    token = ScopedToken(parent, timeout=60)
    child = CancellationToken(token)
    child.on_cancellation_requested(heard.set)
    token.close()
    waiting = in_thread(token.wait)
    parent.cancel("stop")
    waiting.join(PATIENCE)
    assert heard.is_set() and child.reason == "stop" and not waiting.is_alive()


def test_close_waits_for_a_listener_on_another_thread():
    token, began, steps = ScopedToken(), threading.Event(), []
    token.on_cancellation_requested(lambda: (began.set(), time.sleep(0.05), steps.append("listener")))
    in_thread(token.cancel)
    assert began.wait(PATIENCE)
    token.close()
    assert steps == ["listener"]


def test_a_listener_may_close_its_own_token():
    token, heard = ScopedToken(), []
    token.on_cancellation_requested(lambda: heard.append("older"))
    token.on_cancellation_requested(token.close)
    token.cancel()
    assert not heard


def test_many_paths_to_one_ancestor_cost_no_more_than_one():
    reads = []
    token = root = CancellationToken(lambda: reads.append(1))
    for _ in range(40):
        token = CancellationToken(CancellationToken(token), ScopedToken(token, timeout=60))
    assert not token.poll() and len(reads) == 1 and token.deadline < float("inf")
    assert not token.wait(0.001)
    root.cancel("stop")
    assert token.reason == "stop"
