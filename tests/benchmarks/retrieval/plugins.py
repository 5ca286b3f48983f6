"""What `Memory` costs in time, and what `ToolSearch` saves in input: `python -m tests.benchmarks.retrieval.plugins`.

Tokens are estimated as a quarter of the bytes of each request's body.
"""

import json
import tempfile
from itertools import count, product
from statistics import median
from time import perf_counter

from agent_sync import Agent, Memory, SQLiteIndex, ToolSearch, tool
from agent_sync.testing import ScriptedModel, ScriptedServer, call

THINGS = "invoice order refund customer ticket shipment coupon product review supplier".split()  # noqa: SIM905
ACTS = "get list create update void archive export approve reject assign merge copy tag lock share sign audit".split()  # noqa: SIM905


def milliseconds(job, times=200):
    samples = []
    for _ in range(times):
        began = perf_counter()
        job()
        samples.append(perf_counter() - began)
    return f"{1000 * median(samples):.2f} ms"


def memory_times(folder):
    memory, numbers = Memory(SQLiteIndex(f"{folder}/index.db"), scope="user"), count()

    def remember():
        memory.remember("user", f"Bought a blue kettle in order {next(numbers)}, and wants it by Friday.")

    milliseconds(remember, 1000)
    print(f"Remembering a fact, with 1,000 known: {milliseconds(remember)}")
    for name, plugins in (("without Memory", []), ("with Memory and those facts", [memory])):
        agent = Agent(ScriptedModel(lambda request: "It comes on Friday."), plugins=plugins)
        print(f"A scripted run {name}: {milliseconds(lambda agent=agent: agent.invoke('Where is my kettle?'))}")


def make_tool(act, thing):
    def function(id: int, note: str = "") -> str:
        """Do it.

        Args:
            id: The number of the record.
            note: Why it is being done, for the log.
        """
        return "Done."

    return tool(name=f"{act}_{thing}", description=f"{act.title()} one {thing} in the shop's records.")(function)


def input_tokens(replies, **options):
    with ScriptedServer() as server:
        server.script(*replies)
        result = Agent(server.model(), **options).invoke("Check invoice 7, and void it.")
        assert [each.text for each in result.messages if each.role == "tool"].count("Done.") == 2
        return sum(len(json.dumps(request.body, separators=(",", ":"))) for request in server.requests) // 4


def tool_tokens():
    tools = [make_tool(*pair) for pair in product([*ACTS, "print", "count", "restore"], THINGS)]
    get, void = call("get_invoice", id=7), call("void_invoice", id=7)
    plain = input_tokens([get, void, "Voided."], tools=tools)
    steps = [call("find_tools", query="get an invoice"), get, call("find_tools", query="void an invoice"), void]
    searched = input_tokens([*steps, "Voided."], plugins=[ToolSearch(tools)])
    print(f"A three-turn task with {len(tools)} tools: {plain:,} tokens")
    print(f"With ToolSearch, and two more turns to search: {searched:,} tokens, or {searched / plain:.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        memory_times(scratch)
    tool_tokens()
