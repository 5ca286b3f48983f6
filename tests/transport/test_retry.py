"""Retries, and plain HTTP faults."""

import logging
import time
import traceback
from email.utils import formatdate

import pytest
import responses

from agent_sync import (
    Agent,
    AuthenticationError,
    CancellationToken,
    ProviderError,
    RateLimitError,
    Retry,
    create_provider,
)
from agent_sync.testing import Reply, call, refuse, say
from agent_sync.transport.retry import read_retry_after
from tests.support import HI, eventually, some_thread_is_in

QUICK = Retry(max_retries=2, base_delay=0.001)
BASE = "http://127.0.0.1:9/v1"
URL = f"{BASE}/chat/completions"
ANSWER = {"choices": [{"message": {"content": "Hello"}, "finish_reason": "stop"}]}


def complete(base_url=BASE, **options):
    return create_provider("openai-compatible", base_url=base_url, retry=QUICK, **options).complete(
        model="m", messages=HI
    )


@responses.activate
@pytest.mark.parametrize(("status", "attempts"), [(400, 1), (401, 1), (404, 1), (408, 3), (429, 3), (500, 3), (503, 3)])
def test_only_faults_that_can_pass_are_retried(status, attempts):
    responses.post(URL, status=status, json={"error": {"message": "no luck"}}, headers={"x-request-id": "r1"})
    with pytest.raises(ProviderError, match="no luck") as caught:
        complete()
    assert (caught.value.status_code, caught.value.request_id, len(responses.calls)) == (status, "r1", attempts)


@responses.activate
def test_a_mocked_call_passes_after_a_fault():
    responses.post(URL, body=ConnectionError("reset"))
    responses.post(URL, json=ANSWER)
    assert complete().text == "Hello"


@responses.activate
def test_a_redirect_is_not_followed_with_the_key():
    responses.post(URL, status=307, headers={"Location": "http://127.0.0.1:9/elsewhere"})
    with pytest.raises(ProviderError, match="base_url"):
        complete(api_key="secret-key")
    assert len(responses.calls) == 1


@responses.activate
@pytest.mark.parametrize("base_url", [f"{BASE}/", f" {BASE}\n", URL])
def test_a_url_and_a_key_work_as_people_paste_them(base_url):
    responses.post(URL, json=ANSWER)
    assert complete(base_url, api_key=" secret-key\r\n").text == "Hello"
    assert responses.calls[0].request.headers["Authorization"] == "Bearer secret-key"


@pytest.mark.parametrize("base_url", ["localhost:8080/v1", "ftp://localhost", "http://", "http://localhost:port"])
def test_a_wrong_url_is_refused_at_once(base_url):
    with pytest.raises(ValueError, match="base_url.*http://"):
        create_provider("openai-compatible", base_url=base_url)


def test_a_missing_key_is_reported_at_the_first_call_by_its_variable(server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    provider = create_provider("openai-chat", base_url=server.url)
    with pytest.raises(AuthenticationError, match="OPENAI_API_KEY"):
        provider.complete(model="m", messages=HI)
    assert not server.requests


@pytest.mark.parametrize("reply", [refuse(401, "Bad key top-secret or in-query"), Reply(status=None, end="drop")])
@pytest.mark.parametrize("key", ["top-secret", "top-secret\nX: y"])
def test_no_key_is_in_an_error_its_causes_or_our_log(server, reply, key, caplog):
    server.script(lambda request: reply)
    caplog.set_level(logging.DEBUG, "agent_sync")
    agent = Agent(server.model(base_url=f"{server.url}/v1?key=in-query", api_key=key, retry=QUICK))
    run = agent.stream("Hi")
    events, error = [event.to_dict() for event in run], run.result().error
    shown = [*traceback.format_exception(error), error.body, error.__context__, events, agent, agent.model, caplog.text]
    assert "top-secret" not in repr(shown) and "in-query" not in repr(shown)


def test_a_short_wait_is_obeyed_and_announced(server):
    server.script(refuse(429, headers={"Retry-After": "0.2"}), "Hello")
    reports, started = [], time.monotonic()
    assert Agent(server.model(retry=QUICK)).invoke("Hi", on_progress=reports.append).content == "Hello"
    assert time.monotonic() - started >= 0.2 and [r.detail for r in reports] == [{"attempt": 1, "delay": 0.2}]


@pytest.mark.parametrize(("wait", "timeout"), [(10800, None), (50, 40)])
def test_a_wait_past_the_cap_or_the_deadline_fails_at_once_with_its_value(server, wait, timeout):
    server.script(refuse(429, headers={"Retry-After": str(wait)}))
    error = Agent(server.model()).stream("Hi", timeout=timeout).result().error
    assert isinstance(error, RateLimitError) and error.retry_after == wait and str(wait) in str(error)


def test_retry_after_is_read_in_each_of_its_forms():
    assert 25 < read_retry_after({"retry-after": formatdate(time.time() + 30, usegmt=True)}) <= 30
    assert read_retry_after({"retry-after-ms": "1500", "retry-after": "9"}) == 1.5
    assert [read_retry_after({"retry-after": value}) for value in ("soon", "-1", "nan", "")] == [None] * 4


def test_a_cancel_ends_the_backoff_and_nothing_follows(server):
    server.script(refuse(503), "unexpected")
    token, events = CancellationToken(), []

    def on_event(event):
        events.append(event.type)
        if event.type == "retry":
            token.cancel()

    agent = Agent(server.model(retry=Retry(base_delay=600, max_delay=600)))
    assert agent.invoke("Hi", cancellation_token=token, on_event=on_event).cancelled.stage == "agent"
    assert eventually(lambda: not some_thread_is_in("tenacity"))
    assert events.count("retry") == 1 and len(server.requests) == 1


@pytest.mark.parametrize("reply", [refuse(503), say(*["word "] * 5000, gap=0.02)], ids=["refusing", "dripping"])
def test_the_deadline_spans_attempts_and_waits(server, reply):
    server.script(lambda request: reply)
    agent = Agent(server.model(retry=Retry(max_retries=10_000, base_delay=0.02, max_delay=0.02)))
    assert agent.invoke("Hi", timeout=0.3).cancelled.reason == "timeout"


def test_only_the_failed_call_is_retried_so_no_tool_runs_twice(server):
    charged = []

    def charge() -> None:
        charged.append(1)

    server.script(call("charge"), refuse(503), say(end="drop"), "Paid")
    assert Agent(server.model(retry=QUICK), tools=[charge]).invoke("Pay").content == "Paid" and charged == [1]


@pytest.mark.parametrize("options", [{"max_retries": -1}, {"base_delay": -1}, {"max_delay": "8"}])
def test_bad_settings_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Retry(**options)
