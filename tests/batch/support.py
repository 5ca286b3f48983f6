import os
import signal

from agent_sync import Price
from agent_sync.testing import ScriptedModel

ROWS = [f"row {number}" for number in range(20)]


def last(request):
    return request.messages[-1].text


def asked(request):
    return request.body["messages"][-1]["content"]


def priced(reply):
    """A scripted model whose every call costs a dollar."""
    model = ScriptedModel(reply)
    model.price = Price(input=100_000, output=0)
    return model


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)
