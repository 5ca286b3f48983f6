"""A seeded sample of what `fuzz.py` searches."""

import random

import pytest

from agent_sync import ProviderError
from tests.providers import fuzz

each_model = pytest.mark.parametrize("model", fuzz.MODELS, ids=lambda model: model.api)


@each_model
def test_a_damaged_answer_is_a_typed_error_or_a_sound_message(model):
    chance = random.Random(model.api)
    outcomes = [fuzz.check_mutant(model, chance.randrange) for _ in range(2000)]
    assert 100 < sum(outcomes) < 1900


@each_model
@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    "text", [b"[" * 10**5, b"1e999", b"NaN", b'"\xff"', b"9" * 10**4, b'{"error":' * 190 + b"1" + b"}" * 190], ids=len
)
def test_hostile_json_is_a_typed_error(model, streamed, text):
    with pytest.raises(ProviderError):
        list(model.wire.decode(iter([b"data: %b\n\n" % text if streamed else text]), streamed=streamed))
