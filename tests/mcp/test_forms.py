"""A server's form, as a question in text."""

import pytest
from mcp import types

from agent_sync.integrations.mcp.forms import fill_in

BOOKING = {
    "name": {"type": "string", "description": "Who is coming"},
    "seats": {"type": "integer", "minimum": 1, "default": 2},
    "outside": {"type": "boolean"},
    "room": {"type": "string", "oneOf": [{"const": "r1", "title": "Garden"}, {"const": "r2", "title": "Cellar"}]},
    "diets": {"type": "array", "items": {"type": "string", "enum": ["vegan", "halal"]}},
}


def answer(fields, *answers, required=("name",)):
    """The result, and the questions that were asked."""
    schema = {"type": "object", "properties": fields, "required": list(required)}
    asked, remaining = [], iter(answers)
    form = types.ElicitRequestFormParams(message="Book?", requested_schema=schema)
    return fill_in(form, lambda question: asked.append(question) or next(remaining)), asked


def test_one_field_is_one_plain_question():
    result, asked = answer({"name": {"type": "string"}}, " Note: {it} is Ann ")
    assert (asked, result.action, result.content) == (["Book?"], "accept", {"name": "Note: {it} is Ann"})


@pytest.mark.parametrize(("words", "action"), [(["Yes."], "accept"), (["no"], "decline"), (["maybe", "n"], "decline")])
def test_no_field_is_a_question_of_yes_or_no(words, action):
    result, asked = answer({}, *words)
    assert (asked[0], len(asked), result.action) == ("Book? (yes or no)", len(words), action)


@pytest.mark.parametrize(
    "text",
    [
        "Name: Ann\r\nseats = 4\noutside: no\nroom (optional): cellar\ndiets: Vegan, halal",
        "Ann\nseats: 4\noutside: false\nroom: r2\ndiets: vegan,halal",
        '{"name": "Ann", "seats": 4, "outside": false, "room": "r2", "diets": ["vegan", "halal"]}',
    ],
)
def test_several_fields_are_answered_in_lines_or_json(text):
    result, (question,) = answer(BOOKING, text)
    assert result.content == {"name": "Ann", "seats": 4, "outside": False, "room": "r2", "diets": ["vegan", "halal"]}
    assert "\nname: Who is coming\n" in question and "\nroom (optional): one of Garden, Cellar\n" in question


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("seats: 3", "An answer for name is needed."),
        ("name: Ann\nseats: 0", "greater than or equal to 1"),
        ("name: Ann\nroom: attic", "'attic' is not a choice for room."),
        ("Hello\nname: Ann", "Begin each line"),
    ],
)
def test_an_answer_that_does_not_fit_is_asked_for_again(text, complaint):
    result, asked = answer(BOOKING, text, "Ann")
    assert complaint in asked[1] and result.content == {"name": "Ann", "seats": 2}
