"""Runs on healthy workers, in each pool."""

import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest

pytest.importorskip("celery")

from agent_sync import CancellationToken, Deny, RateLimitError, RunError
from agent_sync.integrations.celery import AlreadyResumedError, RemoteError
from agent_sync.testing import call, refuse, say
from tests.scale.app import WORKER_TIMEOUT, Invoice, Invoiced
from tests.scale.checks import read_to_end, read_until
from tests.support import HI, PATIENCE, eventually, texts


def test_the_events_are_those_of_a_local_run(cluster, server, desk):
    server.script(*[call("invoice"), say("Do", "ne \U0001f600", reasoning=["Hm"])] * 2)
    local = list(cluster.clerk.agent.start("Bill", history=HI, context=desk))
    remote = list(cluster.clerk.start("Bill", history=HI, context=desk))
    assert [type(event) for event in remote] == [type(event) for event in local]
    assert [e for e in remote if e.type == "message_update" and not e.arguments] == [
        e for e in local if e.type == "message_update" and not e.arguments
    ]
    assert Invoiced(Invoice(due=date(2030, 1, 2), cents=5)) in remote
    assert texts(remote[-1].result.messages) == ["Hi", "Bill", "", "sent", "Done \U0001f600"]
    assert remote[-1].result.usage == local[-1].result.usage


def test_another_process_gets_the_same_events_during_the_run_and_after_it(cluster, server, desk):
    server.script(call("hold"), say(*map(str, range(1200))))
    run = cluster.clerk.start("Go", context=desk)
    desk.wait_for("holding")
    during = cluster.client().clerk.attach(run.run_id)
    desk.open()
    events = list(run)
    assert events[-1].result.content == "".join(map(str, range(1200)))
    assert list(during) == events == list(cluster.client().clerk.attach(run.run_id))


def test_no_prompt_continues_the_history(cluster, server, desk):
    server.script("Hello.")
    assert texts(read_to_end(cluster.clerk.start(history=HI, context=desk)).messages) == ["Hi", "Hello."]


def test_the_output_has_its_type(cluster, server, desk):
    server.script(say('{"value": [{"due": "2030-01-02",', ' "cents": 5}]}'))
    run = cluster.typed.start("Bill", context=desk)
    assert [type(e).__name__ for e in run if e.type == "partial_output"] == ["PartialOutput"] * 2
    assert run.result().output == [Invoice(due=date(2030, 1, 2), cents=5)]


def test_plans_and_sub_agents_arrive_usable(cluster, server, desk):
    plan = [{"step": "Ask", "status": "done"}]
    server.script(call("update_plan", steps=plan), call("aide", task="Pay"), call("charge"), "Paid.", "Done.")
    run = cluster.smart.start("Go", context=desk)
    events = list(run)
    assert [event.plan for event in events if event.type == "plan_updated"] == [plan] == [run.result().plan]
    inner = [event.event for event in events if event.type == "subagent_event"]
    assert texts(inner[-1].result.messages) == ["Pay", "", "charged", "Paid."]


def test_errors_keep_their_types_where_those_are_known(cluster, server, desk):
    server.script(refuse(429, "Slow down.", {"Retry-After": "7200"}))
    run = cluster.clerk.start("Hi", context=desk)
    with pytest.raises(RunError) as raised:
        list(run.iter_text())
    error = raised.value.__cause__
    assert (type(error), error.status_code, error.retry_after) == (RateLimitError, 429, 7200)
    error = read_to_end(cluster.clerk.start("Hi", context=desk | {"overdrawn": True})).error
    assert (type(error), error.type_name, str(error)) == (RemoteError, "OverdrawnError", "No funds.")


@pytest.mark.parametrize("way", ["another process", "token", "flag", "close", "dropped stream"])
def test_stop_hangs_up_on_the_worker(cluster, server, desk, way):
    server.script(say("Hel", end="stall"))
    token = threading.Event() if way == "flag" else CancellationToken()
    run = cluster.clerk.start("Hi", context=desk, cancellation_token=token)
    seen, run_id = read_until(run, "message_update"), run.run_id
    if way == "another process":
        cluster.client().clerk.attach(run_id).cancel("bored")
    elif way == "close":
        run.close()
    else:
        if way == "dropped stream":
            run, seen = cluster.clerk.attach(run_id), []
            gc.collect()
        token.set()
    assert server.requests[0].hung_up.wait(PATIENCE)
    result = read_to_end(run, seen)
    reason = {"another process": "bored", "close": "closed", "flag": "aborted"}.get(way, "cancelled")
    assert (result.cancelled.stage, result.cancelled.reason, result.content) == ("agent", reason, "Hel")


def test_no_tool_starts_once_cancel_has_returned(cluster, server, desk):
    server.script(say(calls=[("hold", {}), ("charge", {})]))
    run = cluster.clerk.start("Pay", context=desk)
    desk.wait_for("holding")
    run.cancel()
    desk.open()
    assert read_to_end(run).status == "cancelled"
    assert desk.lines() == ["hold"]


def test_a_stop_that_races_the_worker_is_never_lost(cluster, server, desk):
    server.script(lambda request: say("Hel", end="stall"))
    for step in range(30):
        run = cluster.clerk.start("Hi", context=desk)
        threading.Event().wait(step / 3000)
        run.cancel()
        assert read_to_end(run).status == "cancelled"
    assert eventually(lambda: all(request.hung_up.is_set() for request in server.requests))


def test_the_timeout_holds_with_no_client(cluster, server, desk, monkeypatch):
    server.script(say("Hel", end="stall"))
    monkeypatch.setattr("agent_sync.integrations.celery.channel.Channel.stop", lambda *_: None)
    assert read_to_end(cluster.clerk.start("Hi", context=desk, timeout=1)).cancelled.reason == "timeout"


def test_a_slow_tool_or_hook_is_not_a_dead_worker(cluster, server, desk):
    server.script(lambda request: call("hold") if request.body["messages"][-1]["content"] == "Hold" else "Done.")
    runs = [cluster.clerk.start("Hold", context=desk), cluster.clerk.start("Hi", context=desk | {"slow_ending": 1})]
    assert eventually(lambda: len(desk.lines("holding")) == 2)
    with pytest.raises(TimeoutError):
        runs[0].result(WORKER_TIMEOUT * 1.6)
    desk.open()
    assert [read_to_end(run).status for run in runs] == ["completed"] * 2


def test_a_second_delivery_runs_nothing(cluster, server, desk):
    server.script(call("hold"), "Done.", "Next.")
    run = cluster.clerk.start("Pay", context=desk)
    desk.wait_for("holding")
    cluster.clerk.task(run.run_id)
    desk.open()
    assert read_to_end(run).status == "completed"
    cluster.clerk.task(run.run_id)
    assert (desk.lines(), len(server.requests)) == (["hold"], 2)


def test_a_pause_is_resumed_once_however_many_try(cluster, server, desk):
    server.script(say(calls=[("refund", {"cents": 5}), ("charge", {}), ("refund", {"cents": 6})]), "Done.")
    paused = read_to_end(cluster.clerk.start("Refund", context=desk))
    first, second = paused.pending
    with pytest.raises(ValueError, match="no decision"):
        cluster.clerk.resume(paused.checkpoint, {first.id: True}, context=desk)

    def resume(padding):
        try:
            return cluster.clerk.resume(
                paused.checkpoint + padding, {first.id: True, second.id: Deny("No.")}, context=desk
            )
        except AlreadyResumedError:
            return None

    with ThreadPoolExecutor(4) as pool:
        (run,) = filter(None, pool.map(resume, ["", "", " ", "\n"]))
    assert texts(read_to_end(run).new_messages) == ["refunded", "charged", "No.", "Done."]
    assert desk.lines() == ["refund 5", "charge"]


def test_a_browser_that_reconnects_to_another_process_misses_and_repeats_nothing(cluster, server, desk):
    from agent_sync.integrations.wsgi import sse

    server.script(say("a", "b", calls=[("hold", {})]), say("c", "d"))
    body = sse(cluster.clerk.start("Hi", context=desk), cancel_on_disconnect=False)
    first = next(frame for frame in body if b"data:" in frame).decode()
    body.close()
    last_id = next(line for line in first.splitlines() if line.startswith("id: ")).removeprefix("id: ")
    run = cluster.client().clerk.attach(last_id.partition(":")[0])
    desk.open()
    rest = b"".join(sse(run, environ={"HTTP_LAST_EVENT_ID": last_id}, cancel_on_disconnect=False)).decode()
    data = [json.loads(line[5:]) for line in (first + rest).splitlines() if line.startswith("data:")]
    assert [each.get("text") or each["status"] for each in data] == ["a", "b", "c", "d", "completed"]


def begin(cluster, kind, desk):
    """A run, and the way for another process to attach to it."""
    other = cluster.client().clerk
    if kind == "plain":
        run = cluster.clerk.start("Go", context=desk)
        return run, lambda: other.attach(run.run_id)
    return cluster.clerk.conversation(desk["folder"]).start("Go", context=desk), other.conversation(
        desk["folder"]
    ).attach


@pytest.mark.parametrize("kind", ["plain", "conversation"])
def test_an_attached_stream_can_stop_the_run_after_its_turn(cluster, server, desk, kind):
    server.script(say(calls=[("hold", {}), ("charge", {})]), "Never asked for.")
    run, attach = begin(cluster, kind, desk)
    desk.wait_for("holding")
    attach().stop_after_turn()
    desk.open()
    assert (read_to_end(run).status, desk.lines(), len(server.requests)) == ("cancelled", ["hold", "charge"], 1)


@pytest.mark.parametrize("kind", ["plain", "conversation"])
def test_a_run_goes_on_while_it_has_a_reader_and_for_the_grace_of_the_last(cluster, server, desk, kind):
    server.script(say("Hel", end="stall"))
    run, attach = begin(cluster, kind, desk)
    read_until(run, "message_update")
    attach().close()
    run.leave(0.5)
    reloaded = attach()
    assert not server.requests[0].hung_up.wait(0.8)
    reloaded.leave(0.1)
    assert server.requests[0].hung_up.wait(PATIENCE) and run.result(PATIENCE).cancelled.reason == "disconnected"


def test_a_pause_outlasts_a_blocked_answer(cluster, server, desk):
    server.script(call("refund", cents=5), "Done.")
    paused = read_to_end(cluster.strict.start("Refund", context=desk))
    (pending,) = paused.pending
    blocked = read_to_end(cluster.strict.resume(paused.checkpoint, {pending.id: Deny("A secret")}, context=desk))
    assert (blocked.status, blocked.pending) == ("blocked", paused.pending)
    assert read_to_end(cluster.strict.resume(blocked.checkpoint, {pending.id: True}, context=desk)).content == "Done."
    with pytest.raises(AlreadyResumedError):
        cluster.strict.resume(paused.checkpoint, {pending.id: True}, context=desk)
