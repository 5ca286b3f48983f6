"""A shop's assistant. It follows a script unless AGENT_SYNC_MODEL names a model, such as openai:gpt-5-mini."""

import os
import re

from agent_sync import Agent, Knowledge, ModelRequest, Plugin, SQLiteIndex, ToolCall, ToolContext, ToolError, tool
from agent_sync.testing import Reply, ScriptedModel, call, say
from examples.chat import files

ORDERS = {
    "A-1042": {"item": "Cast-iron teapot", "price": "$48.00", "status": "delivered on Tuesday"},
    "A-1043": {"item": "Sencha, 100 g", "price": "$12.50", "status": "delivered on Friday"},
}
HELP = SQLiteIndex(files.DATA / "help.db")
HELP.add("help", "shipping", "We ship to all of Europe. Parcels leave within two working days.", title="Shipping")
HELP.add("help", "storing", "Keep tea dry, in a closed tin, and drink it within a year.", title="Storing tea")


@tool
def find_order(order_id: str) -> dict[str, str]:
    """Look up an order's item, price and status."""
    if order_id not in ORDERS:
        raise ToolError(f"There is no order {order_id}.")
    return ORDERS[order_id]


@tool(needs_approval=True)
def refund(order_id: str, reason: str, ctx: ToolContext[str]) -> str:
    """Refund an order in full."""
    price = find_order(order_id)["price"]
    ctx.progress("Contacting the bank")
    # One approval runs a tool once, but a model can ask twice. In a database, this would be a unique constraint.
    try:
        (files.REFUNDS / f"{ctx.context}-{order_id}").touch(exist_ok=False)
    except FileExistsError:
        raise ToolError(f"Order {order_id} has already been refunded.") from None
    return f"Refunded {price}."


def describe(asked: ToolCall) -> str:
    """What a person is asked to approve. The amount comes from our records, and not from the model."""
    order_id, reason = asked.arguments["order_id"], asked.arguments["reason"]
    if order := ORDERS.get(order_id):
        return f"Refund {order['price']} for {order['item']} (order {order_id}). Reason: {reason}"
    return f"Refund order {order_id}, which is not in our records."


def make_agent(*plugins: Plugin) -> Agent:
    return Agent(
        os.environ.get("AGENT_SYNC_MODEL") or ScriptedModel(_scripted_reply),
        name="shop",
        instructions="You help the customers of a tea shop. Be brief, and write plain text.",
        tools=[find_order, refund],
        plugins=[Knowledge(HELP, scope="help", description="Search the shop's help pages."), *plugins],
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
            text = "All right, I have changed nothing." if last.status == "denied" else last.text
        elif last.tool_name == "refund":
            text = "Done. The $48.00 is on its way back to your card."
        elif last.tool_name == "search_knowledge":
            number = re.findall(r"\[\d+\]", last.text)[0]
            text = f"Yes, to all of Europe, and parcels leave within two working days {number}."
        else:
            text = "Your cast-iron teapot was delivered on Tuesday."
    elif "refund" in last.text.lower():
        return call("refund", order_id="A-1042", reason="Damaged on arrival")
    elif "ship" in last.text.lower():
        return call("search_knowledge", query="shipping")
    elif "order" in last.text.lower():
        return call("find_order", order_id="A-1042")
    elif last.role == "user" and last.media:
        text = "Thank you, I have the file. What would you like me to do?"
    else:
        text = _BREWING
    return say(*re.findall(r"\S+\s*", text), gap=0.07)
