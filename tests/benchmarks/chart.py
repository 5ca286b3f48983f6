"""The table as an SVG chart: a panel of bars for each row, each on its own linear scale from zero.

A client that lacks a row's feature, or failed, has no bar there.
"""

from html import escape

from tests.benchmarks.clients import AGENT_SDKS, OURS
from tests.benchmarks.report import number

_COLUMNS, _MARGIN, _TOP = 2, 24, 76
_PANEL, _LABEL, _LONGEST, _PITCH = 430, 96, 270, 18
_INK, _FAINT = "#1f2328", "#59636e"
_OURS, _SDK, _NO_SDK = "#0969da", "#818b98", "#d1d9e0"


def draw(results):
    """`results` is a list of (row, values)."""
    panels, height = [], _TOP
    for start in range(0, len(results), _COLUMNS):
        abreast = results[start : start + _COLUMNS]
        for across, (row, values) in enumerate(abreast):
            panels += _panel(_MARGIN + across * _PANEL, height, row, values)
        height += 40 + _PITCH * max(len(values) for _, values in abreast)
    width = 2 * _MARGIN + _PANEL * min(_COLUMNS, len(results))
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'role="img" font-family="Helvetica, Arial, sans-serif" font-size="12">',
        "<title>Client cost of agent_sync and its peers</title>",
        f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>',
        _text(_MARGIN, 32, "Client cost: shorter is better", 'font-size="17" font-weight="bold"'),
    ]
    for index, (name, colour) in enumerate(((OURS, _OURS), ("agent SDKs", _SDK), ("no agent SDK", _NO_SDK))):
        x = _MARGIN + 110 * index
        shapes += [_bar(x, 44, 12, colour), _text(x + 18, 54, name, colour=_FAINT)]
    return "\n".join([*shapes, *panels, "</svg>\n"])


def _panel(x, y, row, values):
    yield _text(x, y + 12, f"{row.title.replace('`', '')} ({row.unit})", 'font-size="13" font-weight="bold"')
    for index, client in enumerate(sorted(values, key=values.get)):
        top = y + 22 + index * _PITCH
        length = max(1, _LONGEST * values[client] / max(values.values()))
        weight = 'font-weight="bold"' if client == OURS else ""
        yield _text(x + _LABEL - 8, top + 10, client, f'text-anchor="end" {weight}')
        yield _bar(x + _LABEL, top, length, _OURS if client == OURS else _SDK if client in AGENT_SDKS else _NO_SDK)
        yield _text(x + _LABEL + length + 6, top + 10, number(values[client]), weight)


def _bar(x, y, length, colour):
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="12" rx="2" fill="{colour}"/>'


def _text(x, y, text, attributes="", colour=_INK):
    return f'<text x="{x:.1f}" y="{y}" fill="{colour}" {attributes}>{escape(text)}</text>'
