"""Several readers of one run, and the grace after the last has left."""

import gc

import pytest

from agent_sync import Agent
from agent_sync.testing import say
from tests.support import PATIENCE


def test_each_reader_of_a_background_run_gets_every_event(server):
    server.script(say("A", "B"))
    stream = Agent(server.model()).start("Hi")
    events = list(stream)
    assert list(stream) == [] and list(stream.reader()) == events == list(stream.reader().follow())


def test_a_run_is_hung_up_only_after_the_grace_of_its_last_reader(server):
    server.script(say("A", end="stall"))
    stream = Agent(server.model()).start("Hi")
    first, second = stream.reader(), stream.reader()
    hung_up = server.wait_for_request().hung_up
    first.leave(0)
    assert list(first) == []
    second.leave(0.2)
    third = stream.reader()
    assert not hung_up.wait(0.4)
    del third  # it gives no grace of its own, so the last one applies
    gc.collect()
    assert hung_up.wait(PATIENCE) and stream.result().cancelled.reason == "disconnected"


@pytest.mark.parametrize(("grace", "status"), [(0, "cancelled"), (0.05, "cancelled"), (None, "completed")])
def test_an_inline_stream_goes_on_for_its_grace(server, grace, status):
    server.script(say(*"ABCD", gap=0.1))
    stream = Agent(server.model()).stream("Hi")
    events = stream.follow()
    next(events)
    events.close()
    stream.leave(grace)
    assert stream.result().status == status
