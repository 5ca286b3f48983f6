"""Every stream ends, and no tool runs twice, whatever happens to the workers or to Redis."""

import os
import signal

import pytest

pytest.importorskip("celery")

from agent_sync.history.repair import OUTCOME_UNKNOWN
from agent_sync.integrations.celery import RunLostError
from agent_sync.testing import call, say
from tests.scale.checks import read_to_end, read_until
from tests.support import HI, PATIENCE, eventually, texts


def assert_lost(result, cause):
    assert (result.status, type(result.error)) == ("error", RunLostError)
    assert cause in str(result.error) == result.failure.error_message


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_killed_worker_leaves_what_was_committed_and_what_was_shown(empty, server, desk, pool):
    worker = empty.add_worker(pool=pool)
    server.script(say("Hel", end="stall"), say(calls=[("charge", {}), ("hold", {}), ("charge", {})]))
    talking = empty.clerk.start("Talk", history=HI, context=desk)
    seen = read_until(talking, "message_update")
    working = empty.clerk.start("Pay", context=desk)
    desk.wait_for("holding")
    worker.kill()

    result = read_to_end(talking, seen)
    assert_lost(result, "not been heard from")
    assert (texts(result.messages), result.messages[-1].stop_reason) == (["Hi", "Talk", "Hel"], "error")
    assert result.usage.estimated and result.usage.output_tokens
    assert texts(read_to_end(empty.client().clerk.attach(talking.run_id)).messages) == texts(result.messages)
    assert texts(read_to_end(working).messages) == ["Pay", "", "charged", OUTCOME_UNKNOWN, OUTCOME_UNKNOWN]
    empty.clerk.task(working.run_id)
    assert desk.lines() == ["charge", "hold"]


def test_a_worker_that_was_given_up_for_dead_stops_when_it_wakes(empty, server, desk):
    worker = empty.add_worker(pool="threads")
    server.script(say("Hel", end="stall"), say(calls=[("hold", {}), ("charge", {})]))
    talking = empty.clerk.start("Talk", context=desk)
    read_until(talking, "message_update")
    working = empty.clerk.start("Pay", context=desk)
    desk.wait_for("holding")
    worker.signal(signal.SIGSTOP)
    assert_lost(talking.result(30), "not been heard from")
    events = [event.type for event in working]
    desk.open()
    worker.signal(signal.SIGCONT)
    assert server.requests[0].hung_up.wait(PATIENCE)
    assert eventually(lambda: desk.lines("endings") == ["clerk error"] * 2)
    assert desk.lines() == ["hold"]
    assert [event.type for event in empty.clerk.attach(working.run_id)] == events


def test_no_sub_agent_starts_a_tool_on_a_worker_that_was_given_up(empty, server, desk):
    worker = empty.add_worker(pool="threads")
    server.script(say(calls=[("aide", {"task": "Pay"})]), say(calls=[("hold", {}), ("charge", {})]))
    run = empty.guarded.start("Pay", context=desk)
    desk.wait_for("holding")
    worker.signal(signal.SIGSTOP)
    assert_lost(run.result(30), "not been heard from")
    desk.open()
    worker.signal(signal.SIGCONT)
    assert eventually(lambda: len(desk.lines("endings")) == 2)
    assert desk.lines() == ["hold"]


@pytest.mark.parametrize("cluster", ["prefork"], indirect=True)
class TestCelerysOwnEndings:
    def test_the_soft_limit_hangs_up(self, cluster, server, desk):
        server.script(say("Hel", end="stall"))
        result = read_to_end(cluster.soft.start("Hi", context=desk))
        assert (result.cancelled.reason, result.content) == ("interrupted", "Hel")
        assert server.requests[0].hung_up.wait(PATIENCE)

    def test_the_soft_limit_is_not_a_tools_failure(self, cluster, server, desk):
        server.script(call("hold"), "Never asked for.")
        result = read_to_end(cluster.soft.start("Hi", context=desk))
        assert (result.status, len(server.requests)) == ("cancelled", 1)
        assert "Outcome unknown" in result.messages[-1].text

    def test_the_hard_limit(self, cluster, server, desk):
        server.script(call("hold"))
        result = read_to_end(cluster.hard.start("Hi", context=desk))
        assert result.status in ("error", "cancelled")  # Celery asks the process to leave before it kills it
        assert "Outcome unknown" in result.messages[-1].text

    def test_a_killed_child(self, cluster, server, desk):
        server.script(call("hold"))
        run = cluster.clerk.start("Hi", context=desk)
        os.kill(int(desk.wait_for("holding")[0]), signal.SIGKILL)
        assert_lost(read_to_end(run), "The run was lost")

    @pytest.mark.parametrize("how", ["SIGTERM", "SIGKILL"])
    def test_a_terminated_task(self, cluster, server, desk, how):
        server.script(say("Hel", end="stall"))
        run = cluster.clerk.start("Hi", context=desk)
        seen = read_until(run, "message_update")
        cluster.app.control.revoke(run.run_id, terminate=True, signal=how)
        result = read_to_end(run, seen)
        assert (result.status, result.content) == ("cancelled", "Hel")
        assert server.requests[0].hung_up.wait(PATIENCE)


def test_a_task_revoked_in_the_queue(empty, server, desk):
    empty.add_worker(pool="threads", concurrency=1)
    server.script(call("hold"), "Done.")
    empty.clerk.start("Busy", context=desk)
    desk.wait_for("holding")
    run = empty.clerk.start("Hi", context=desk)
    assert empty.app.control.revoke(run.run_id, reply=True, limit=1, timeout=PATIENCE)
    desk.open()
    assert (read_to_end(run).cancelled.reason, len(server.requests)) == ("revoked", 2)


@pytest.mark.parametrize("fate", ["killed", "frozen", "emptied"])
def test_both_sides_end_when_redis_goes_away(empty, server, desk, fate):
    empty.add_worker(pool="threads", concurrency=1)
    server.script(call("charge"), say("Hel", end="stall"))
    run = empty.clerk.start("Pay", context=desk)
    seen = read_until(run, "tool_execution_end") + read_until(run, "message_update")
    queued = empty.clerk.start("Hi", context=desk)
    if fate == "frozen":
        empty.server.process.send_signal(signal.SIGSTOP)
    else:
        empty.server.stop()
    if fate == "emptied":
        empty.server.start()
    result = read_to_end(run, seen)
    assert_lost(result, "no longer has" if fate == "emptied" else "Redis has not answered")
    assert texts(result.messages) == ["Pay", "", "charged", "Hel"]
    assert_lost(read_to_end(queued), "Redis")
    assert server.requests[1].hung_up.wait(PATIENCE)


def test_a_run_outlives_a_short_restart_and_so_does_its_stop(empty, server, desk):
    empty.add_worker(pool="threads")
    server.script(say("Hel", end="stall"), call("hold"), say("Do", "ne."))
    talking = empty.clerk.start("Talk", context=desk)
    seen = read_until(talking, "message_update")
    working = empty.clerk.start("Pay", context=desk)
    desk.wait_for("holding")
    empty.redis.save()
    empty.server.stop()
    talking.cancel()
    desk.open()
    server.wait_for_request(3)
    empty.server.start()
    assert texts(read_to_end(working).messages) == ["Pay", "", "held", "Done."]
    assert read_to_end(talking, seen).status == "cancelled"


def test_a_redis_that_comes_back_from_an_old_copy_runs_nothing_again(empty, server, desk):
    server.script(call("charge"), "Done.")
    run = empty.clerk.start("Pay", context=desk)
    empty.redis.save()
    empty.clerk.task(run.run_id)
    assert run.result().status == "completed"
    empty.server.stop()
    empty.server.start()
    empty.clerk.task(run.run_id)
    assert desk.lines() == ["charge"]
    assert_lost(read_to_end(empty.clerk.attach(run.run_id)), "restarted while it was queued")


def test_a_stream_never_has_a_gap(empty, server, desk):
    empty.add_worker(pool="threads")
    server.script(say("a", calls=[("hold", {})]), "b")
    run = empty.clerk.start("Pay", context=desk)
    desk.wait_for("holding")
    seen = read_until(run, "tool_execution_start")
    key = f"agent_sync:clerk:{{{run.run_id}}}:events"
    entries = empty.redis.xrange(key, count=3)
    with empty.redis.pipeline() as rollback:
        rollback.delete(key)
        for entry_id, entry in entries:
            rollback.xadd(key, entry, entry_id)
        rollback.execute()
    desk.open()
    assert_lost(read_to_end(run, seen), "no longer has")
    assert desk.wait_for("endings")


def test_a_lost_answer_from_redis_repeats_no_event(empty, server, desk, monkeypatch):
    from redis import ConnectionError

    from agent_sync.integrations.celery.channel import Channel

    answered, real = set(), Channel._call

    def lose_each_first_answer(channel, *arguments):
        answer = real(channel, *arguments)
        if arguments[0] in ("CLAIM", "APPEND") and arguments not in answered:
            answered.add(arguments)
            raise ConnectionError
        return answer

    monkeypatch.setattr(Channel, "_call", lose_each_first_answer)
    server.script(call("charge"), say("Do", "ne."))
    run = empty.clerk.start("Pay", context=desk)
    empty.clerk.task(run.run_id)
    assert ("".join(run.iter_text()), desk.lines()) == ("Done.", ["charge"])
    assert read_to_end(empty.clerk.attach(run.run_id)).status == "completed"
