"""The main benchmark's own checks, tried with the two clients that need no peer."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.benchmarks import chart, report
from tests.benchmarks.clients import BY_HAND, CLIENTS, OURS
from tests.benchmarks.measure import measure
from tests.benchmarks.rows import ROWS
from tests.benchmarks.scripts import WrongRequestError, script_for
from tests.benchmarks.work import INSTRUCTIONS, Work

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="The benchmark reads /proc.")


@needs_linux
@pytest.mark.parametrize("name", ["turns", "bedrock", "store-sqlite", "vercel-call", "delegation-unstreamed"])
def test_each_kind_of_row_is_measured(name):
    cells = [(client, ROWS[name].work) for client in (OURS, BY_HAND)]
    samples = measure(cells, repeats=1)
    assert all(samples[cell]["cpu"] > 0 for cell in cells)


def test_a_plain_run_imports_no_feature():
    code = (
        "import json, sys; from tests.benchmarks import work, worker;"
        "worker.prepare('agent_sync', 'http://127.0.0.1/v1', work.Work()); print(json.dumps(list(sys.modules)))"
    )
    modules = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2]))
    assert [name for name in modules if ".benchmarks.clients." in name] == ["tests.benchmarks.clients.with_agent_sync"]


@pytest.mark.parametrize(
    ("change", "fault"), [({"stream": False}, "stream"), ({"system": "Other."}, "instructions"), ({}, "messages")]
)
def test_the_server_refuses_a_request_that_leaves_work_out(change, fault):
    work = Work(api="anthropic", messages=2)
    script, prompt = script_for(work), {"role": "user", "content": work.prompt()}
    request = {"stream": True, "system": INSTRUCTIONS, "messages": [*work.history(), prompt]}
    assert script("/v1/messages", request)
    with pytest.raises(WrongRequestError, match=fault):
        script("/v1/messages", request | (change or {"messages": [prompt]}))


def test_a_missing_feature_is_told_from_a_failure():
    cells = report.cost_line(ROWS["vercel"], {OURS: 5, BY_HAND: 2, "pydantic-ai": 9}, CLIENTS).split(" | ")
    assert cells[1:] == ["5.00", "2.00", "-", "-", "-", "9.00", "-", "1.80x", "", "2.50x", "missed |"]
    assert "failed" in report.cost_line(ROWS["vercel"], {OURS: 5, BY_HAND: 2}, CLIENTS)


def test_the_chart_holds_every_bar_however_many_are_missing():
    results = [(row, dict.fromkeys(CLIENTS[: index % 8], 1)) for index, row in enumerate(ROWS.values())]
    svg = ElementTree.fromstring(chart.draw(results))
    bars = [shape for shape in svg if shape.get("height") == "12"][3:]  # after the legend
    assert len({(bar.get("x"), bar.get("y")) for bar in bars}) == sum(len(values) for _, values in results)
    assert max(float(bar.get("y")) for bar in bars) + 12 < float(svg.get("height"))
