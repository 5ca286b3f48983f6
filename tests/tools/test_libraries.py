"""What tools return when they are written with data libraries."""

import dataclasses
import io
import json
from typing import Any

import pytest
from pydantic import BaseModel

from agent_sync import Agent, Limits, ToolCall, ToolResult
from agent_sync.testing import ScriptedModel, call
from agent_sync.tools.results import result_of
from tests.support import python

numpy = pytest.importorskip("numpy")
pandas = pytest.importorskip("pandas")


def message(value, **options):
    return result_of(ToolCall(id="c", name="f", arguments={}), value, **options)


def data(value, **options):
    return json.loads(message(value, **options).text, parse_constant=pytest.fail)


def opened(media):
    return pytest.importorskip("PIL.Image").open(io.BytesIO(media.as_bytes()))


def test_numpy_values_keep_their_kind():
    day = numpy.datetime64("2026-03-01T00:00:00", "ns")
    pairs = [
        (numpy.bool_(False), False),
        (numpy.int64(2**60), 2**60),
        (numpy.float32(0.1), 0.1),
        (numpy.float64("nan"), None),
        (numpy.float64("-inf"), "-Infinity"),
        (numpy.array([[0.1]], "float32"), [[0.1]]),
        (numpy.array(3), 3),
        (numpy.array([day, "NaT"], "M8[ns]"), ["2026-03-01T00:00:00.000000000", None]),
        (numpy.timedelta64(3600 * 10**9, "ns"), "PT1H"),
        ([numpy.timedelta64(5, "ns")], ["5 nanoseconds"]),
        (numpy.ma.array([1, 2], mask=[False, True]), [1, None]),
        ({numpy.int8(1): {numpy.bool_(True)}}, {"1": [True]}),
    ]
    assert json.dumps([data(value) for value, _ in pairs]) == json.dumps([expected for _, expected in pairs])


def test_a_large_array_says_its_shape():
    shown = data(numpy.zeros((1000, 1000, 3), "uint8"))
    assert shown["shape"] == [1000, 1000, 3] and shown["flattened"]["row_count"] == 3_000_000


@dataclasses.dataclass
class Holder:
    value: Any


class Checked(BaseModel):
    value: Any


@pytest.mark.parametrize("missing", [pandas.NaT, pandas.NA, float("nan"), numpy.datetime64("NaT", "s")], ids=str)
def test_a_missing_value_is_null_wherever_it_is(missing):
    assert data([{"value": missing}, Holder(missing), Checked(value=missing)]) == [{"value": None}] * 3


def test_a_table_keeps_its_types_and_repeated_names():
    frame = pandas.DataFrame({"a": [2**60, 1], "b": [0.5, None], "c": pandas.to_datetime(["2026-03-01", None])})
    assert data(frame.set_axis(["n", "n", "sent"], axis=1)) == {
        "row_count": 2,
        "columns": ["n", "n", "sent"],
        "rows": [[2**60, 0.5, "2026-03-01T00:00:00"], [1, None, None]],
    }


def test_an_index_is_shown_unless_it_only_counts_rows():
    sales = pandas.DataFrame({"city": ["Oslo", "Oslo", "Rome"], "year": [1, 2, 1], "n": [5, 6, 7]})
    assert data(sales.groupby("city")["n"].sum()) == {"Oslo": 11, "Rome": 7}
    by_both = data(sales.groupby(["city", "year"])["n"].sum())
    assert (by_both["columns"], by_both["rows"][1]) == (["city", "year", "n"], ["Oslo", 2, 6])
    assert data(sales.set_index("city")["n"])["rows"] == [["Oslo", 5], ["Oslo", 6], ["Rome", 7]]
    assert data(pandas.DataFrame({"n": [5]}, index=[2026]))["rows"] == [[2026, 5]]


@pytest.mark.parametrize("library", ["pandas.DataFrame", "polars.DataFrame", "polars.LazyFrame", "pyarrow.table"])
def test_a_long_table_ends_at_a_whole_row_and_leaves_room_for_what_follows(library):
    package, name = library.split(".")
    table = getattr(pytest.importorskip(package), name)({"id": list(range(20_000)), "city": ["Oslo"] * 20_000})

    def report():
        return {"first": table, "second": table, "total": 3}

    model = ScriptedModel(call("report"), "Done.")
    Agent(model, tools=[report]).invoke("Go")
    shown = json.loads(model.requests[1].messages[-1].text)
    count = len(shown["first"]["rows"])
    assert shown["first"]["rows"] == [[number, "Oslo"] for number in range(count)] and count > 5000
    assert shown["first"]["note"] == f"Only the first {count} of 20000 rows are shown."
    assert (shown["second"]["columns"], shown["total"]) == (["id", "city"], 3)
    assert len(data(table, most_chars=None)["rows"]) == 20_000


def test_a_higher_limit_shows_more_of_a_table():
    def report():
        return pandas.DataFrame({"id": range(30_000)})

    agent = Agent(ScriptedModel(call("report"), "Done."), tools=[report], limits=Limits(max_tool_result_chars=500_000))
    assert len(json.loads(agent.invoke("Go").messages[2].text)["rows"]) == 30_000


def test_a_tables_rows_can_be_data_for_the_application():
    frame = pandas.DataFrame({"paid": [False], "sent": [pandas.NaT]})
    data = ToolResult("Shown.", data={"table": frame, "total": numpy.int64(7), "rows": frame.to_dict("records")}).data
    assert data["table"]["rows"] == [[False, None]] and data["rows"] == [{"paid": False, "sent": None}]
    assert data["total"] == 7


def test_a_figure_or_any_part_of_it_is_one_image():
    figure = pytest.importorskip("matplotlib.figure").Figure(figsize=(100, 2))
    axes = figure.subplots(1, 2)
    for value in (figure, axes[0], (figure, axes), axes[0].plot([1, 2], [3, 4], [1, 2], [5, 6])):
        (media,) = message(value).media
        assert media.media_type == "image/png" and max(opened(media).size) <= 2048
    assert message({"chart": figure}).text == '{"chart":"(attachment 1)"}'
    mixed = message(["Before", figure, "After"])
    assert (mixed.text, mixed.media[0].position) == ("Before\nAfter", 6)


@pytest.mark.parametrize("mode", ["1", "P", "RGBA", "CMYK", "I;16", "F"])
def test_an_image_of_any_mode_is_sent_in_a_size_that_providers_take(mode):
    image = pytest.importorskip("PIL.Image").new(mode, (4096, 8))
    assert opened(message(image).media[0]).size == (2048, 4) and image.size == (4096, 8)


def test_a_photo_is_sent_upright_and_a_deep_image_keeps_its_shades():
    pillow = pytest.importorskip("PIL.Image")
    exif = pillow.Exif()
    exif[0x0112] = 6  # the camera was on its side
    pillow.new("RGB", (40, 20)).save(file := io.BytesIO(), "JPEG", exif=exif)
    (photo,) = message(pillow.open(file)).media
    assert (photo.media_type, opened(photo).size) == ("image/jpeg", (20, 40))
    scan = opened(message(pillow.fromarray(numpy.array([[1000, 2020, 6100]], "uint16"))).media[0])
    assert [scan.getpixel((x, 0))[0] for x in range(3)] == pytest.approx([0, 51, 255], abs=1)


def test_the_bytes_of_an_image_are_an_image():
    png = b"\x89PNG\r\n\x1a\n"
    for value in (png, memoryview(png), io.BytesIO(png)):
        assert [media.as_bytes() for media in message(value).media] == [png]
    assert data({"id": memoryview(b"abc")}) == {"id": "abc"}


def test_other_libraries_are_read_by_their_protocols():
    class Tensor:
        def tolist(self):
            return [numpy.bool_(False)]

    class Molecule:
        def _repr_png_(self):
            return b"\x89PNG\r\n\x1a\n"

    assert data(Tensor()) == [False] and message(Molecule()).media[0].media_type == "image/png"


def test_no_library_is_imported():
    source = """
import decimal, sys
from agent_sync import ToolCall
from agent_sync.tools.results import result_of
result_of(ToolCall(id="c", name="f", arguments={}), [decimal.Decimal(1)])
print(sys.modules.keys() & {"numpy", "pandas", "PIL", "matplotlib"})
"""
    assert python(source).strip() == "set()"
