"""Before a worker has the run: bad input, early stops, and what is left in Redis."""

import base64
import gc
import json
import traceback
from datetime import date

import pytest

pytest.importorskip("celery")

from celery import Celery
from kombu.exceptions import OperationalError
from redis import Redis, RedisError

from agent_sync import Agent, CancellationToken
from agent_sync.integrations.celery import RemoteAgent, RunLostError, UnknownRunError
from agent_sync.testing import ScriptedModel, call
from tests.scale.checks import read_to_end
from tests.support import HI, eventually, texts


def test_a_queued_run_is_cancelled_at_once_and_never_begins(empty, server, desk):
    run = empty.clerk.start("Pay", history=HI, context=desk)
    empty.client().clerk.attach(run.run_id).cancel("bored")
    result = read_to_end(run)
    assert (result.cancelled.stage, result.cancelled.reason, texts(result.messages)) == ("loop", "bored", ["Hi"])
    empty.clerk.task(run.run_id)
    assert server.requests == desk.lines("endings") == []


def test_a_cancelled_token_queues_nothing(empty, desk):
    token = CancellationToken()
    token.cancel("early")
    assert read_to_end(empty.clerk.start("Hi", context=desk, cancellation_token=token)).cancelled.reason == "early"
    with Redis.from_url(empty.broker.url) as broker:
        assert broker.keys() == []


def test_the_timeout_counts_the_wait(empty, desk):
    assert read_to_end(empty.clerk.start("Hi", context=desk, timeout=0.1)).cancelled.reason == "timeout"


def test_a_run_that_no_worker_takes_ends_and_stays_ended(empty, server, desk):
    run = empty.client(queue_timeout=0.2).clerk.start("Hi", context=desk)
    error = read_to_end(run).error
    assert type(error) is RunLostError and "no worker took it" in str(error)
    empty.clerk.task(run.run_id)
    assert server.requests == []


def test_waiting_longer_than_worker_timeout_is_no_fault(empty, server, desk):
    server.script("Hello.")
    run = empty.client(worker_timeout=0.1).clerk.start("Hi", context=desk)
    with pytest.raises(TimeoutError):
        run.result(0.5)
    empty.clerk.task(run.run_id)
    assert read_to_end(run).content == "Hello."


def test_every_key_expires(empty, server, desk):
    server.script(call("refund", cents=5), "Done.")
    clerk = empty.client(ttl=1, resume_ttl=1, queue_timeout=1).clerk
    run = clerk.start("Refund", context=desk)
    clerk.task(run.run_id)
    paused = run.result()
    clerk.task(clerk.resume(paused.checkpoint, {paused.pending[0].id: True}, context=desk).run_id)
    clerk.start("Never taken", context=desk)
    clerk.start("Stopped", context=desk).cancel()
    assert empty.redis.keys() and eventually(lambda: not empty.redis.keys())
    with pytest.raises(UnknownRunError, match="expired"):
        clerk.attach(run.run_id)


def test_a_dropped_stream_stops_reading(empty, desk):
    run = empty.clerk.start("Hi", context=desk)
    assert eventually(lambda: empty.redis.info("clients")["blocked_clients"] == 1)
    del run
    gc.collect()
    # A reader would ask again within a second.
    assert eventually(lambda: all(int(c["idle"]) > 1 for c in empty.redis.client_list() if c["cmd"] != "client|list"))


def test_more_streams_than_a_default_pool_holds(empty, desk):
    runs = [empty.clerk.start("Hi", context=desk) for _ in range(120)]
    assert eventually(lambda: empty.redis.info("clients")["blocked_clients"] == 120)
    for run in runs:
        run.cancel()
    assert {run.result(30).status for run in runs} == {"cancelled"}


def test_the_broker_sees_only_the_id(empty, desk):
    run = empty.clerk.start("A secret", context=desk)
    with Redis.from_url(empty.broker.url) as broker:
        message = json.loads(broker.lpop("celery"))
    assert message["content-type"] == "application/json"
    assert json.loads(base64.b64decode(message["body"]))[:2] == [[run.run_id], {}]


def test_a_broker_that_is_down_raises_and_leaves_the_pause_to_be_resumed(empty, server, desk):
    server.script(call("refund", cents=5), "Done.")
    paused = empty.clerk.agent.invoke("Refund", context=desk)
    decisions = {paused.pending[0].id: True}
    empty.broker.stop()
    with pytest.raises(OperationalError):
        empty.clerk.resume(paused.checkpoint, decisions, context=desk)
    empty.broker.start()
    run = empty.clerk.resume(paused.checkpoint, decisions, context=desk)
    empty.clerk.task(run.run_id)
    assert (read_to_end(run).content, desk.lines()) == ("Done.", ["refund 5"])


def test_eager_mode_runs_in_the_caller(empty, server, desk):
    server.script("Hello.")
    empty.app.conf.task_always_eager = True
    assert read_to_end(empty.clerk.start("Hi", context=desk)).content == "Hello."


@pytest.mark.parametrize("context", [object(), {"day": date.min}, {1: "a"}, (1,), float("nan"), {"a": {1}}], ids=str)
def test_a_context_that_is_not_json_is_refused(empty, context):
    with pytest.raises(TypeError, match="context must be plain JSON"):
        empty.clerk.start("Hi", context=context)
    assert empty.redis.keys() == []


def test_other_bad_arguments_are_refused_before_anything_is_queued(empty):
    for arguments in ({"prompt": " "}, {}, {"prompt": "Hi", "timeout": -1}, {"prompt": "Hi", "cancellation_token": 1}):
        with pytest.raises((TypeError, ValueError)):
            empty.clerk.start(**arguments)
    assert empty.redis.keys() == []


def test_an_unknown_run_is_refused(empty, desk):
    for run_id in ("", "nothing", empty.typed.start("Another agent's", context=desk).run_id):
        with pytest.raises(UnknownRunError, match="has no run"):
            empty.clerk.attach(run_id)
    with pytest.raises(TypeError, match="run_id"):
        empty.clerk.attach(None)


def remote(app=None, **options):
    options = {"redis_url": "redis://127.0.0.1:1", **options}
    return RemoteAgent(app or Celery(set_as_current=False), Agent(ScriptedModel()), **options)


@pytest.mark.parametrize(
    "options", [{"worker_timeout": 0}, {"ttl": None}, {"queue_timeout": "1"}, {"redis_url": None}, {"redis_url": "a:1"}]
)
def test_bad_settings_are_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        remote(**options)


def test_two_agents_cannot_share_a_name():
    app = Celery(set_as_current=False)
    remote(app)
    with pytest.raises(ValueError, match="its own name="):
        remote(app)


def test_the_password_is_never_shown(empty):
    password = "hunter" + "2"
    agent = remote(redis_url=empty.server.url.replace("//", f"//someone:{password}@"))
    with pytest.raises(RedisError) as raised:
        agent.start("Hi")
    assert password not in repr(agent) + "".join(traceback.format_exception(raised.value))
