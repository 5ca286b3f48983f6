"""What each wire format costs our provider alone, beside Chat Completions and beside the vendor's own SDK.

Run as `python -m tests.benchmarks.formats`. The server and the method are those of the main table, which compares
whole agents. Needs Linux, and the bench or dev extra.
"""

import sys

from tests.benchmarks.measure import measure
from tests.benchmarks.report import heading, line, number
from tests.benchmarks.work import CHAT, Work

APIS = (CHAT, "openai-responses", "anthropic", "bedrock", "gemini")
CLIENTS = ("provider", "vendor")
REPEATS = 5
COSTS = {
    "a delta, 2,000 in a burst": (Work(deltas=2000), 2000),
    "a call of 1 delta": (Work(deltas=1), 1),
    "a call of 100 deltas": (Work(deltas=100), 1),
    "a call of 1 delta after 1,000 messages": (Work(deltas=1, messages=1000), 1),
}
"""Each work, and how many deltas or calls share its cost."""


def main():
    print(f"Client CPU in microseconds, Python {sys.version.split()[0]}.\n")
    print(heading("Format", "Cost of", "agent_sync", "Times Chat Completions", "Vendor's SDK", "Share of the SDK's"))
    for title, (work, per) in COSTS.items():
        cells = [(client, work._replace(api=api)) for api in APIS for client in CLIENTS]
        samples = measure(cells, REPEATS)
        if len(samples) < len(cells):
            return "Some cells failed."
        costs = {(client, each.api): sample["cpu"] * 1e6 / per for (client, each), sample in samples.items()}
        for api in APIS:
            own, sdk, chat = costs["provider", api], costs["vendor", api], costs["provider", CHAT]
            print(line(api, title, number(own), f"{own / chat:.2f}", number(sdk), f"{own / sdk:.2f}"), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
