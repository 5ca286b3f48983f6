import threading

import pytest

from agent_sync import Agent, AuthenticationError, CancellationToken, FallbackModel, Price
from agent_sync.testing import ScriptedModel, call, refuse, say, silence
from tests.providers.support import NO_RETRY, add
from tests.support import PATIENCE, eventually, once_served


def hedged(server, after=0.05, count=2, **options):
    provider = server.provider(**{"retry": NO_RETRY, **options})
    models = [provider.model(f"m{n}", price=Price(input=10**n, output=0)) for n in range(count)]
    return FallbackModel(*models, hedge_after=after)


def by_model(**replies):
    return lambda request: replies[request.body["model"]]


def test_a_prompt_answer_asks_nobody_else(server):
    server.script(call("add", a=1, b=2), say(*"Three", gap=0.01))
    result = Agent(hedged(server, PATIENCE), tools=[add]).stream("Hi").result()
    assert (result.content, len(server.requests), result.usage.input_tokens) == ("Three", 2, 20)


def test_the_first_output_wins_and_each_loser_is_hung_up_and_paid_for_at_its_own_price(server):
    def reply(request):
        if request.body["model"] != "m2":
            return silence()
        server.wait_for_request(3)
        return "Third"

    server.script(reply)
    result = Agent(hedged(server, count=3)).invoke("word " * 80)
    assert (result.content, result.messages[-1].model) == ("Third", "m2")
    assert all(request.hung_up.wait(PATIENCE) for request in server.requests if request.body["model"] != "m2")
    assert result.usage.input_tokens == 10 + 2 * 104 and result.usage.estimated
    assert result.cost == pytest.approx((104 + 1040 + 1000) / 1e6)


def test_the_first_model_can_still_win(server):
    def reply(request):
        server.wait_for_request(2)
        return "First" if request.body["model"] == "m0" else silence()

    server.script(reply)
    assert Agent(hedged(server)).invoke("Hi").content == "First"
    assert next(each for each in server.requests if each.body["model"] == "m1").hung_up.wait(PATIENCE)


def test_a_failure_asks_the_next_at_once_and_costs_nothing(server):
    server.script(refuse(500), "Second")
    result = Agent(hedged(server, 600)).invoke("Hi")
    assert (result.content, result.usage.input_tokens) == ("Second", 10)


def test_a_hedge_that_fails_leaves_the_first_call_going(server, caplog):
    def reply(request):
        if request.body["model"] == "m1":
            return refuse(500)
        assert eventually(lambda: "m1 failed" in caplog.text)
        return "First"

    server.script(reply)
    assert Agent(hedged(server)).invoke("Hi").content == "First"


def test_when_all_fail_the_last_error_is_raised(server):
    server.script(by_model(m0=refuse(500), m1=refuse(401)))
    result = Agent(hedged(server, 600)).stream("Hi").result()
    assert isinstance(result.error, AuthenticationError) and result.usage.total_tokens == 0


def test_an_answer_that_breaks_is_not_spliced_with_another(server):
    server.script(say("Hel", end="drop"), "unexpected")
    result = Agent(hedged(server, 600)).stream("Hi").result()
    assert (result.status, result.content, len(server.requests)) == ("error", "Hel", 1)


def test_a_cancel_hangs_up_both_and_counts_both(server):
    server.script(silence(), silence())
    token = CancellationToken()
    once_served(server, token.cancel, 2)
    result = Agent(hedged(server)).invoke("Hi", cancellation_token=token)
    assert result.status == "cancelled" and all(request.hung_up.wait(PATIENCE) for request in server.requests)
    assert sorted(charge.model for charge in result.charges) == ["m0", "m1"]


def test_a_model_that_ignores_its_token_does_not_hold_up_the_winner():
    released = threading.Event()
    stuck = ScriptedModel(lambda request: released.wait(60) and "Late")
    assert Agent(FallbackModel(stuck, ScriptedModel("Second"), hedge_after=0.01)).invoke("Hi").content == "Second"
    released.set()


def test_on_request_still_runs_on_the_callers_thread(server):
    server.script(by_model(m0=silence(), m1="Second"))
    threads = []
    Agent(hedged(server, 0, on_request=lambda request: threads.append(threading.current_thread()))).invoke("Hi")
    assert set(threads) == {threading.current_thread()}


@pytest.mark.parametrize(("others", "after"), [(0, 1), (1, -1), (1, "2s")])
def test_a_hedge_that_makes_no_sense_is_named(others, after):
    with pytest.raises((TypeError, ValueError), match="hedge_after"):
        FallbackModel(ScriptedModel(), *[ScriptedModel()] * others, hedge_after=after)
