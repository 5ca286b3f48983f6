"""The rows of the table, and the inputs whose growth is checked."""

from typing import NamedTuple

from tests.benchmarks.work import Work

_UNITS = {"ms": 1e-3, "µs": 1e-6, "MiB": 2**20}


class Row(NamedTuple):
    title: str
    work: Work
    unit: str = "ms"
    per: int = 1
    """How many deltas, turns or streams share the cost."""
    target: float | None = None
    """The lead that we want over the best agent SDK. None asks for 2x, or at most 1.3x of hand-written requests."""

    def value(self, sample):
        return sample["memory" if self.unit == "MiB" else "cpu"] / self.per / _UNITS[self.unit]


_INVOKE = Work(way="invoke")
_COLD = _INVOKE._replace(cold=True)
_CROWD = Work(streams=1000, deltas=10, gap=0.1)

CORE = {
    "cold": Row("CPU from process start to first reply", _COLD, target=4),
    "memory": Row("Peak memory of that process", _COLD, "MiB", target=2),
    "call": Row("CPU per 30-token call", _INVOKE, target=2),
    "burst": Row("CPU per delta, 4,000 in a burst", Work(deltas=4000), "µs", 4000, 10),
    "paced": Row("CPU per delta, 64 streams at 50 a second", Work(streams=64, deltas=100, gap=0.02), "µs", 6400, 2),
    "turns": Row("CPU per turn, 20 turns with 10 tools", _INVOKE._replace(turns=20, tools=10), per=20, target=3),
    "history": Row("CPU per call with 1,000 messages", _INVOKE._replace(messages=1000), target=6),
}

ROWS = CORE | {
    "stream": Row("CPU per 30-token call, by `stream`", Work()),
    "start": Row("CPU per 30-token call, by `start`", Work(way="start")),
    "unstreamed": Row("CPU per 30-token call, when only we stream", _INVOKE._replace(streamed=False)),
    "burst-invoke": Row("CPU per delta in a burst, by `invoke`", _INVOKE._replace(deltas=4000), "µs", 4000),
    "burst-start": Row("CPU per delta in a burst, by `start`", Work(way="start", deltas=4000), "µs", 4000),
    "sse": Row("CPU per delta in a burst, served by `sse`", Work(way="sse", deltas=4000), "µs", 4000),
    "tls": Row("CPU per 30-token call over TLS", _INVOKE._replace(tls=True)),
    "tls-cold": Row("CPU from process start to first reply over TLS", _COLD._replace(tls=True)),
    "tools": Row("CPU per call with 200 tools", _INVOKE._replace(tools=200)),
    "long": Row("CPU per call with 10,000 messages", _INVOKE._replace(messages=10_000)),
    "dicts": Row("CPU per call with 10,000 OpenAI dicts", _INVOKE._replace(messages=10_000, dicts=True)),
    "results": Row("CPU per run with three 1 MB tool results", _INVOKE._replace(tools=1, turns=4, result_chars=10**6)),
    "images": Row("CPU per call with 5 MB of images", _INVOKE._replace(image_bytes=5 * 10**6)),
    "non-latin": Row(
        "CPU per non-Latin call, 200 messages and 500 deltas", Work(latin=False, messages=200, deltas=500)
    ),
    "crowd": Row("CPU per stream, 1,000 at once", _CROWD, per=1000),
    "crowd-memory": Row("Peak memory, 1,000 streams at once", _CROWD, "MiB"),
}

GROWTH = {
    "deltas": Work(deltas=40_000),
    "messages": ROWS["long"].work,
    "tools": ROWS["tools"].work,
    "result_chars": ROWS["results"].work,
    "image_bytes": ROWS["images"].work,
    "streams": _CROWD,
}
"""Each work is compared with one that has a tenth of the field named."""
