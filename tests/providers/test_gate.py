"""Rate limits, over real sockets."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_sync import Agent, CancellationToken, RateLimitError, Retry
from agent_sync.providers import gate
from agent_sync.testing import refuse, say, silence
from tests.support import PATIENCE, eventually, in_thread

QUICK = Retry(base_delay=0.001, max_delay=0.001)


def asked(request):
    return request.body["messages"][-1]["content"]


def waiting():
    return sum(len(each.line) for each in gate._gates._gates.values())


class Bucket:
    def __init__(self, rate):
        self.rate, self.left, self.at, self.refused, self.lock = rate, 10, time.monotonic(), 0, threading.Lock()

    def __call__(self, request):
        with self.lock:
            now = time.monotonic()
            self.left, self.at = min(10, self.left + (now - self.at) * self.rate), now
            if self.left < 1:
                self.refused += 1
                return refuse(429)
            self.left -= 1
        return asked(request)


@pytest.fixture(autouse=True)
def no_gate_is_left_behind():
    yield
    assert eventually(lambda: not gate._gates._gates)


def test_separate_providers_share_a_gate_and_lose_no_call(server):
    server.script(limit := Bucket(60))
    rows = [f"row {number}" for number in range(120)]
    with ThreadPoolExecutor(24) as pool:
        answers = list(pool.map(lambda row: Agent(server.model(retry=Retry(1))).invoke(row).content, rows))
    assert answers == rows and limit.refused < 60


def test_a_lone_call_fails_after_its_usual_retries(server):
    server.script(lambda request: refuse(429))
    assert isinstance(Agent(server.model(retry=QUICK)).stream("Hi").result().error, RateLimitError)
    assert len(server.requests) == 4


def test_a_crowd_gives_up_on_a_server_that_lets_nothing_through(server):
    server.script(lambda request: refuse(429))
    results = Agent(server.model(retry=Retry(base_delay=0.01, max_retry_after=0.2))).map(list("abcdef"))
    assert {type(each.error) for each in results} == {RateLimitError}


def hold_a_call(server, **options):
    """Keeps one call in flight until the token that it returns is cancelled."""
    token = CancellationToken()
    count = len(server.requests)
    Agent(server.model(**options)).start("hold", cancellation_token=token)
    server.wait_for_request(count + 1)
    return token


@pytest.mark.parametrize(("retries", "status", "attempts"), [(1, "completed", 7), (0, "error", 1)])
def test_a_throttled_call_keeps_trying_in_company_unless_retries_are_off(server, retries, status, attempts):
    server.script(silence(), *[refuse(429)] * 6, "At last")
    held, events = hold_a_call(server), []
    result = Agent(server.model(retry=Retry(retries, 0.001))).stream("Hi", on_event=events.append).result()
    held.cancel()
    assert (result.status, len(server.requests) - 1) == (status, attempts)
    assert [event.attempt for event in events if event.type == "retry"] == list(range(1, attempts))


@pytest.mark.parametrize(
    "refusal",
    [
        refuse(429, "Request too large for gpt: Limit 30000, Requested 50000."),
        refuse(429, headers={f"x-ratelimit-{part}-tokens-minute": "500" for part in ("limit", "remaining")}),
        refuse(429, code="insufficient_quota"),
        refuse(429, headers={"Retry-After": "3600"}),
    ],
)
def test_a_call_that_cannot_pass_does_not_wait_for_ever(server, refusal):
    server.script(silence(), lambda request: refusal)
    held = hold_a_call(server)
    assert isinstance(Agent(server.model(retry=QUICK)).stream("Hi").result().error, RateLimitError)
    held.cancel()
    assert len(server.requests) <= 5


def test_a_call_that_is_always_refused_fails_while_the_others_go_on(server):
    server.script(lambda request: refuse(429) if asked(request).startswith("big") else "ok")
    prompts = itertools.chain(["big" * 1000], itertools.repeat("small"))
    rows = Agent(server.model(retry=Retry(base_delay=0.01))).imap(prompts, concurrency=3)
    position, result = next(row for row in rows if row[1].status != "completed")
    rows.close()
    assert position == 0 and isinstance(result.error, RateLimitError)


def test_retry_after_delays_only_the_refused_call(server):
    server.script(refuse(429, headers={"Retry-After": "50"}), lambda request: "ok")
    agent = Agent(server.model())
    refused = agent.start("first")
    next(event for event in refused if event.type == "retry")
    assert agent.map(list("abcdefgh"), timeout=0.9).counts == {"completed": 8}
    refused.cancel()
    assert refused.result(PATIENCE).status == "cancelled"


def test_headers_hold_calls_back_before_any_is_refused(server):
    empty = {"x-ratelimit-limit-requests": "1", "x-ratelimit-remaining-requests": "0"}
    server.script(silence(), say("Last one", headers=empty), "Alone")
    held, agent = hold_a_call(server), Agent(server.model())
    agent.invoke("Hi")
    late = agent.start("Hi")
    assert eventually(waiting) and len(server.requests) == 2
    held.cancel()
    assert late.result(PATIENCE).content == "Alone"


def test_calls_wait_in_order_for_max_concurrency_and_a_cancel_ends_a_wait(server):
    server.script(silence(), asked)
    held, agent, streams = hold_a_call(server, max_concurrency=1), Agent(server.model(max_concurrency=1)), []
    for number in range(5):
        streams.append(agent.start(f"row {number}"))
        assert eventually(lambda: waiting() == len(streams))
    streams[0].cancel()
    assert streams[0].result(PATIENCE).usage.total_tokens == 0 and eventually(lambda: waiting() == 4)
    assert agent.invoke("Hi", timeout=0.05).cancelled.reason == "timeout"
    held.cancel()
    assert [stream.result(PATIENCE).content for stream in streams[1:]] == [f"row {number}" for number in range(1, 5)]
    assert [asked(request) for request in server.requests[1:]] == [f"row {number}" for number in range(1, 5)]


def test_another_key_or_model_has_a_gate_of_its_own(server):
    server.script(silence(), lambda request: "ok")
    held = hold_a_call(server, max_concurrency=1)
    others = server.model(max_concurrency=1, api_key=lambda: "other"), server.provider(max_concurrency=1).model("other")
    assert [Agent(model).invoke("Hi", timeout=PATIENCE).content for model in others] == ["ok", "ok"]
    held.cancel()


def test_signed_requests_share_a_gate(server, monkeypatch):
    pytest.importorskip("botocore")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-a-secret")
    server.script(silence(), "ok")
    options = {"name": "bedrock", "api_key": ..., "region": "us-east-1", "max_concurrency": 1}
    held = hold_a_call(server, **options)
    second = in_thread(lambda: Agent(server.model(**options)).invoke("Another body"))
    assert eventually(waiting) and "Signature=" in server.requests[0].headers["authorization"]
    held.cancel()
    second.join(PATIENCE)


@pytest.mark.parametrize("limit", [{"requests_per_minute": 600}, {"tokens_per_minute": 600_000}])
def test_a_stated_limit_holds_even_for_one_call_after_another(server, limit):
    server.script(lambda request: say("ok", input_tokens=500, output_tokens=500))
    began = time.monotonic()
    for _ in range(5):
        Agent(server.model(**limit)).invoke("Hi")
    assert time.monotonic() - began >= 0.33


@pytest.mark.parametrize(
    "limit",
    [{"requests_per_minute": 0}, {"tokens_per_minute": "30k"}, {"max_concurrency": 0}, {"max_concurrency": 1.5}],
)
def test_a_limit_that_makes_no_sense_is_named(server, limit):
    with pytest.raises((TypeError, ValueError), match=next(iter(limit))):
        server.provider(**limit)
