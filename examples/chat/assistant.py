"""A shop's assistant. It follows a script unless AGENT_SYNC_MODEL names a model, such as openai:gpt-5-mini."""

import os
import re

from agent_sync import Agent, ModelRequest, Plugin, ToolError, tool
from agent_sync.testing import Reply, ScriptedModel, call, say

ORDERS = {"A-1042": {"item": "Cast-iron teapot", "price": "$48.00", "status": "delivered on Tuesday"}}


@tool
def find_order(order_id: str) -> dict[str, str]:
    """Look up an order's item, price and status."""
    if order_id not in ORDERS:
        raise ToolError(f"There is no order {order_id}.")
    return ORDERS[order_id]


@tool(needs_approval=True)
def refund(order_id: str, reason: str) -> str:
    """Refund an order in full."""
    return f"Refunded {find_order(order_id)['price']}."


def make_agent(*plugins: Plugin) -> Agent:
    return Agent(
        os.environ.get("AGENT_SYNC_MODEL") or ScriptedModel(_scripted_reply),
        name="shop",
        instructions="You help the customers of a tea shop. Be brief, and write plain text.",
        tools=[find_order, refund],
        plugins=plugins,
    )


_BREWING = (
    "Warm the pot first: fill it with hot water, wait a minute, and pour that away. Use about two grams of leaf for "
    "each cup. Green tea likes water at 75 °C and two minutes; black tea likes it just off the boil and four. Pour "
    "every drop, so that the leaves do not stew, and keep them for a second round. Afterwards rinse the pot without "
    "soap, and leave the lid off until it is dry."
)


def _scripted_reply(request: ModelRequest) -> Reply:
    last = request.messages[-1]
    if last.role == "tool":
        if last.is_error:
            text = "All right, I have changed nothing."
        elif last.tool_name == "refund":
            text = "Done. The $48.00 is on its way back to your card."
        else:
            text = "Your cast-iron teapot was delivered on Tuesday."
    elif "refund" in last.text.lower():
        return call("refund", order_id="A-1042", reason="Damaged on arrival")
    elif "order" in last.text.lower():
        return call("find_order", order_id="A-1042")
    else:
        text = _BREWING
    return say(*re.findall(r"\S+\s*", text), gap=0.07)
