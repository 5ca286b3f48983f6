import sys
from decimal import Decimal

import pytest
from pydantic import TypeAdapter

from agent_sync import CancellationToken, FallbackModel, ModelRequest, Price, Usage, UserMessage
from agent_sync.pricing import Charge, require_price
from agent_sync.providers.accumulator import Accumulator
from agent_sync.testing import ScriptedModel, refuse

MILLION = Usage(input_tokens=1_000_000, output_tokens=1_000_000)


def test_an_own_price_counts_the_cache_at_its_own_rates_or_else_as_input():
    usage = MILLION.replace(cache_read_tokens=500_000, cache_write_tokens=250_000)
    assert Charge("p", "m", usage, Price(input=4, output=10)).cost() == 14
    assert Charge("p", "m", usage, Price(input=Decimal(4), output=10, cache_read=0, cache_write=8)).cost() == 13


@pytest.mark.parametrize("value", [-1, "2", None, True, float("nan"), float("inf")])
def test_a_price_is_a_number(value):
    with pytest.raises(ValueError, match="input must be dollars per million"):
        Price(input=value, output=1)


def test_a_list_price_is_used_and_an_unknown_one_is_not_zero():
    pytest.importorskip("genai_prices")
    assert Charge("openai-chat", "gpt-4o-mini", MILLION).cost() == pytest.approx(0.75)
    assert Charge("openai", "gpt-4o-mini", Usage(input_tokens=1, cache_read_tokens=50)).cost() > 0
    assert Charge("openai", "homemade", MILLION).cost() is None
    assert Charge("openai", "homemade", Usage()).cost() == 0


def test_without_the_extra_only_an_own_price_is_known(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    assert Charge("openai", "gpt-4o", MILLION).cost() is None
    require_price(server.provider().model("m", price=Price(input=0, output=0)))
    with pytest.raises(ImportError, match="genai-prices"):
        require_price(server.provider("openai").model("gpt-4o"))


def test_every_fallback_needs_a_price(server):
    pytest.importorskip("genai_prices")
    priced = server.provider("openai").model("gpt-4o")
    require_price(FallbackModel(priced, priced))
    with pytest.raises(ValueError, match="No price is known for scripted"):
        require_price(FallbackModel(priced, FallbackModel(priced, ScriptedModel())))


def test_the_model_that_answered_is_charged_and_the_charge_can_be_stored(server):
    server.script("Hello")
    second = server.provider().model("second", price=Price(input=1, output=2))
    model, request = FallbackModel(ScriptedModel(refuse(500)), second), ModelRequest([UserMessage(text="Hi")])
    answer = Accumulator(model, request)
    for chunk in model.stream(request, CancellationToken()):
        answer.add(chunk)
    charge, codec = answer.charge(MILLION), TypeAdapter(Charge)
    assert (charge.model, charge.cost()) == ("second", 3)
    assert codec.validate_json(codec.dump_json(charge)) == charge
