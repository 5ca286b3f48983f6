"""Figures as Markdown. `values` maps each client that was measured on a row to its figure."""

import os
import platform
from importlib.metadata import version

from tests.benchmarks.clients import AGENT_SDKS, BARE, BY_HAND, OURS

_PACKAGES = {OURS: "agent-sync-sdk", "pydantic-ai": "pydantic-ai-slim"}


def setting(clients):
    """The machine and the versions."""
    packages = ", ".join(f"{client} {version(_PACKAGES.get(client, client))}" for client in clients)
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}"
    return f"Python {platform.python_version()} on {machine}; {packages}.\n"


def line(*cells):
    return f"| {' | '.join(cells)} |"


def heading(*cells):
    return f"{line(*cells)}\n|{'---|' * len(cells)}"


def number(value):
    """Three significant digits, or the whole part."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def best_sdk(values):
    return min((client for client in AGENT_SDKS if client in values), key=values.get, default=None)


def cost_heading(clients):
    return heading("Client cost", *clients, "Lead over best SDK", "Ours / openai", "Ours / requests", "Target")


def cost_line(row, values, clients):
    lead, bare, by_hand = (
        values[above] / values[below] if above in values and below in values else None
        for above, below in ((best_sdk(values), OURS), (OURS, BARE), (OURS, BY_HAND))
    )
    figures = (number(values[client]) if client in values else "failed" for client in clients)
    ratios = (f"{ratio:.2f}x" if ratio else "" for ratio in (lead, bare, by_hand))
    return line(f"{row.title} ({row.unit})", *figures, *ratios, _verdict(row, lead, bare, by_hand))


def _verdict(row, lead, bare, by_hand):
    if not (lead and bare and by_hand):
        return ""
    if row.target:
        return f"{row.target}x: {'met' if lead >= row.target and bare < 1 else 'missed'}"
    return "met" if lead >= 2 or by_hand <= 1.3 else "missed"


def growth_heading():
    return heading("Input", "From", "To", "Our CPU from (ms)", "To (ms)", "Growth", "At most 10x")


def growth_line(field, size, small, large):
    sizes = f"{size // 10:,}", f"{size:,}"
    if not (small and large):
        return line(field, *sizes, "failed", "", "", "")
    growth = large["cpu"] / small["cpu"]
    costs = number(small["cpu"] * 1e3), number(large["cpu"] * 1e3)
    return line(field, *sizes, *costs, f"{growth:.1f}x", "met" if growth <= 10 else "missed")
