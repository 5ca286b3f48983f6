from __future__ import annotations

import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import socket
import sqlite3
import uuid
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from agent_sync import Agent, Media, ToolCall, ToolContext, ToolError, tool
from agent_sync.testing import ScriptedModel, call
from agent_sync.tools.docstring import read_docstring
from agent_sync.tools.results import result_of
from tests.support import results


class Address(BaseModel):
    city: str


@dataclasses.dataclass
class Parcel:
    to: Address
    on: datetime.date


class Speed(str, enum.Enum):
    FAST = "fast"


def test_postponed_annotations_give_a_full_schema_and_typed_arguments():
    @tool
    def ship(
        parcel: Parcel,
        ctx: ToolContext | None,
        json: Annotated[int, Field(gt=0, description="Boxes.")] = 1,
        _id: Literal["a", "b"] = "a",
        model_config: list[str] = Field(default_factory=list),  # noqa: B008
    ) -> Unknown:  # noqa: F821
        """Ship it."""
        return parcel

    assert list(ship.parameters["properties"]) == ["parcel", "json", "_id", "model_config"]
    assert (
        ship.parameters["required"] == ["parcel"] and ship.parameters["properties"]["json"]["description"] == "Boxes."
    )
    parcel = Parcel(Address(city="Oslo"), datetime.date(2027, 1, 2))
    arguments = {"parcel": {"to": {"city": "Oslo"}, "on": "2027-01-02"}}
    assert ship.validate(arguments) == {"parcel": parcel, "json": 1, "_id": "a", "model_config": []}
    assert ship(parcel, None) is parcel and ship.__doc__ == "Ship it."
    for extra in ({"json": 0}, {"ctx": 1}, {"p1": 5}):
        with pytest.raises(ToolError, match=next(iter(extra))):
            ship.validate(arguments | extra)


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    a (int): The first\n        number.\n    b: Note: second.",
        ":param int a: The first\n    number.\n:param b: Note: second.",
        "Parameters\n----------\na : int\n    The first\n    number.\nb\n    Note: second.",
    ],
)
def test_docstring_styles(section):
    description, described = read_docstring(f"Add.\n\n{section}\n\nReturns:\n    The sum.", ["a", "b"])
    assert description == "Add.\n\nReturns:\n    The sum." and described == {
        "a": "The first number.",
        "b": "Note: second.",
    }


class Shop:
    def __init__(self, units):
        self.units = units

    @tool(name="decorated")
    def stock(self, sku: str) -> str:
        return f"{sku} {self.units}"

    def plain(self, sku: str) -> str:
        return f"{sku} {self.units}"

    def __call__(self, sku: str) -> str:
        return f"{sku} {self.units}"


def scoped(sku: str, tenant: int) -> str:
    return f"{sku} {tenant}"


@pytest.mark.parametrize("function", [Shop(3).stock, Shop(3).plain, Shop(3), functools.partial(scoped, tenant=3)])
def test_methods_objects_and_partials_are_tools(function):
    agent = Agent(model := ScriptedModel(), tools=[function])
    model.script(call(agent.tools[0].name, sku="A"), "Done.")
    assert list(agent.tools[0].parameters["properties"]) == ["sku"] and results(agent.invoke("Go"))[0].text == "A 3"


async def trickles():
    yield


def untyped(a): ...
def spread(*values: int): ...
def opaque(sock: socket.socket): ...
def unresolved(a: Missing): ...  # noqa: F821
def yields():
    yield


@pytest.mark.parametrize(
    ("tools", "complaint"),
    [
        ([trickles], "yields"),
        ([yields], "yields"),
        ([untyped], "'a' has no type"),
        ([spread], "'values'"),
        ([opaque], "types that JSON can express"),
        ([unresolved], "Missing"),
        ([lambda: 1], "name="),
        ([Shop.stock], "instance"),
        ([Shop.plain], "instance"),
        ([scoped, scoped], "Two tools"),
        (["scoped"], "pass a function"),
        (scoped, "tools must be a list"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_by_the_constructor(tools, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        Agent(ScriptedModel(), tools=tools)


def test_common_values_become_text():
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    picture = Media.from_bytes(b"x", "image/png")
    record = {"on": datetime.date(2027, 1, 2), "cost": decimal.Decimal("1.50"), "id": uuid.UUID(int=0)}
    expected = [
        (None, ""),
        (Speed.FAST, "fast"),
        ([Address(city="Tromsø")], '[{"city":"Tromsø"}]'),
        (record, f'{{"on":"2027-01-02","cost":"1.50","id":"{uuid.UUID(int=0)}"}}'),
        (database.execute("select 1 as n").fetchall(), '[{"n":1}]'),
        (["name-\udcff"], '["name-\ufffd"]'),
        ({"id": b"\xff\x00", "at": Path("a-\udcff")}, '{"id":"_wA=","at":"a-\ufffd"}'),
        (["A chart:", picture], "A chart:"),
    ]
    made = [result_of(ToolCall(id="c", name="f", arguments={}), value) for value, _ in expected]
    assert [message.text for message in made] == [text for _, text in expected] and made[-1].media[
        0
    ].data == picture.data
    database.close()


def test_signatures_as_people_write_them(server):
    def find(cls: Annotated[str, "A CSS class."], limit: int = None, price: float = float("inf")) -> list:  # noqa: RUF013
        return [cls, limit]

    server.script(call("find", cls="a", limit=None), "Done.")
    assert results(Agent(server.model(), tools=[find]).invoke("Go"))[0].text == '["a",null]'
    sent = server.requests[0].body["tools"][0]["function"]["parameters"]["properties"]
    assert sent["cls"]["description"] == "A CSS class." and sent["price"]["default"] is None
    assert tool(Shop(1)).description == ""


@tool(name="give_back", needs_approval=True, timeout=5, parallel=True)
def refund(user: str, to: Address) -> None:
    """Refund."""


@functools.wraps(refund)
def logged_refund(*arguments, **keywords):
    return refund(*arguments, **keywords)


@pytest.mark.parametrize("wrapped", [functools.partial(refund, user="ann"), logged_refund, tool(refund, timeout=5)])
def test_a_wrapped_tool_keeps_its_options(wrapped):
    (made,) = Agent(ScriptedModel(), tools=[wrapped]).tools
    assert (made.name, made.description) == ("give_back", "Refund.")
    assert (made.needs_approval, made.timeout, made.parallel) == (True, 5, True)
    assert not tool(wrapped, needs_approval=False).needs_approval


def test_none_is_accepted_wherever_it_is_the_default():
    def search(tags: list[str] = None) -> None: ...  # noqa: RUF013

    assert tool(search).validate({"tags": None}) == {"tags": None}


def test_named_tuples_keep_their_names_and_media_in_data_is_attached():
    point, chart = collections.namedtuple("Point", "lat lon"), Media.from_bytes(b"PNG", "image/png")
    result = result_of(ToolCall(id="c", name="f", arguments={}), {"at": [point(1, 2)], "chart": chart})
    assert result.text == '{"at":[{"lat":1,"lon":2}],"chart":"(attachment 1)"}'
    assert [media.data for media in result.media] == [chart.data]


def test_a_join_loses_no_column_and_a_generator_no_item():
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    value = [db.execute("SELECT 1 AS id, 2 AS id").fetchone(), (name for name in ("a", "b\udcff"))]
    db.close()
    assert result_of(ToolCall(id="c", name="f", arguments={}), value).text == '[[1,2],["a","b\ufffd"]]'


def test_a_wrapper_with_its_own_name_keeps_it():
    wrapper = functools.wraps(refund)(lambda **keywords: None)
    wrapper.__name__ = "refund_euros"
    assert (tool(wrapper).name, tool(wrapper).needs_approval) == ("refund_euros", True)


def test_a_field_gives_a_default_or_another_name():
    def page(
        from_: Annotated[int, Field(alias="from")],
        size: Annotated[int, Field(default=20)],
        tags: Annotated[list[str], Field(default_factory=list)],
        in_: str = Field("all", alias="in"),
    ) -> list:
        """List.

        Args:
            from_: The first row.
        """
        return [from_, size, tags, in_]

    made = tool(page)
    assert list(made.parameters["properties"]) == ["from", "size", "tags", "in"]
    assert made.parameters["required"] == ["from"]
    assert made.parameters["properties"]["from"]["description"] == "The first row."
    model = ScriptedModel(call("page", **{"from": 1, "in": "new"}), "Done.")
    assert results(Agent(model, tools=[made]).invoke("Go"))[0].text == '[1,20,[],"new"]'


def test_a_description_stays_beside_a_reference():
    def send(speed: Annotated[Speed, "Fast costs more."], to: Address, back: Address | None = None) -> None:
        """Send.

        Args:
            to: The buyer's.
            back: The seller's.
        """

    described = [each["description"] for each in tool(send).parameters["properties"].values()]
    assert described == ["Fast costs more.", "The buyer's.", "The seller's."]


@pytest.mark.parametrize("annotation", ["ToolContext", "ToolContext | None", "Annotated[ToolContext | None, 'Ours.']"])
def test_the_context_is_hidden_however_it_is_written(annotation):
    def look(ctx): ...

    look.__annotations__["ctx"] = annotation
    assert tool(look).parameters["properties"] == {}
