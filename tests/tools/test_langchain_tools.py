from typing import Annotated

import pytest
from pydantic import BaseModel, field_validator

from agent_sync import Agent, from_langchain_tool
from agent_sync.testing import ScriptedModel, call
from tests.support import results

tools = pytest.importorskip("langchain_core.tools", reason="needs the 'langchain' extra")


def run(original, arguments, **options):
    made = from_langchain_tool(original, **options)
    return Agent(ScriptedModel(call(made.name, **arguments), "Done."), tools=[made]).invoke("Go")


@tools.tool("orders.find", parse_docstring=True)
def find(ids: list[int], limit: int = 10, tenant: Annotated[str, tools.InjectedToolArg] = "ours") -> dict:
    """Find orders.

    Args:
        ids: Their numbers.
        limit: At most.
        tenant: Whose.
    """
    if not ids:
        raise tools.ToolException("Give an id.")
    return {"ids": set(ids), "limit": 100 // limit, "tenant": tenant}


def test_its_schema_arguments_and_result():
    made = from_langchain_tool(find)
    assert (made.name, made.description) == ("orders_find", "Find orders.")
    assert {key: each["description"] for key, each in made.parameters["properties"].items()} == {
        "ids": "Their numbers.",
        "limit": "At most.",
    }
    assert results(run(find, {"ids": "[7]", "limit": None}))[0].text == '{"ids":[7],"limit":10,"tenant":"ours"}'


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"ids": []}, "Give an id."),
        ({"ids": ["x"]}, "the tool did not run. ids.0"),
        ({"ids": [1], "tenant": "theirs"}, "the tool did not run. tenant"),
        ({"ids": [1], "limit": 0}, "The tool failed with ZeroDivisionError."),
    ],
)
def test_errors_go_to_the_model(arguments, words):
    (result,) = results(run(find, arguments))
    assert result.is_error and words in result.text


def test_a_rule_sees_what_the_tool_will_get():
    class Payment(BaseModel):
        amount: int

        @field_validator("amount")
        @classmethod
        def in_cents(cls, amount):
            return amount * 100

    pay = tools.StructuredTool.from_function(lambda amount: amount, name="pay", description="Pay.", args_schema=Payment)
    options = {"needs_approval": lambda call: call.arguments["amount"] > 1000}
    assert run(pay, {"amount": "11"}, **options).status == "paused"
    assert results(run(pay, {"amount": "5"}, **options))[0].text == "500"


def test_blocks_an_artifact_and_the_calls_id():
    @tools.tool(response_format="content_and_artifact")
    def chart(call_id: Annotated[str, tools.InjectedToolCallId]):
        """Draw."""
        image = {"type": "image", "base64": "iVBORw0KGgo=", "mime_type": "image/png"}
        return [{"type": "text", "text": "Sales."}, image], {"for": call_id}

    (result,) = results(run(chart, {}))
    assert (result.text, result.media[0].data, result.data) == ("Sales.", "iVBORw0KGgo=", {"for": result.tool_call_id})


def test_the_other_ways_to_write_one():
    class Shout(tools.BaseTool):
        name: str = "shout"
        description: str = "Shout."
        return_direct: bool = True

        def _run(self, words: str) -> str:
            return words.upper()

    assert run(Shout(), {"words": "hi"}).content == "HI"
    simple = tools.Tool("Web Search", str.title, "Search.")
    (parameter,) = from_langchain_tool(simple).parameters["properties"]
    assert results(run(simple, {parameter: "tea"}))[0].text == "Tea"
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    plain = tools.StructuredTool(name="twice", description="Double.", args_schema=schema, func=lambda n: 2 * n)
    assert results(run(plain, {"n": 4}))[0].text == "8"


def test_what_cannot_run_is_refused():
    @tools.tool
    async def waits() -> None:
        """Wait."""

    @tools.tool
    def mine(user: Annotated[str, tools.InjectedToolArg]) -> None:
        """Mine."""

    for original, words in ((waits, "async"), (mine, "'user' to be injected"), (len, "not a LangChain tool")):
        with pytest.raises(TypeError, match=words):
            from_langchain_tool(original)
