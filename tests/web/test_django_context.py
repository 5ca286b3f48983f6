"""What a view's middleware has set is what the run's tools see, on whichever thread and however late they run."""

import asyncio
import contextvars
from contextlib import contextmanager

import pytest

pytest.importorskip("django")

from django.utils import timezone, translation

from agent_sync import Agent, tool
from agent_sync.integrations.django import sse_response
from agent_sync.testing import ScriptedModel, call
from tests.web.servers import events

pytestmark = pytest.mark.usefixtures("django_project")
tenant = contextvars.ContextVar("tenant", default="nobody")


def surroundings() -> str:
    return f"{tenant.get()} {timezone.get_current_timezone_name()} {translation.get_language()}"


@contextmanager
def middleware():
    reset = tenant.set("acme")
    with timezone.override("Asia/Tokyo"), translation.override("fr"):
        yield
    tenant.reset(reset)


def view(way="stream", parallel=False):
    agent = Agent(ScriptedModel(call("surroundings"), "A"), tools=[tool(parallel=parallel)(surroundings)])
    return sse_response(getattr(agent, way)("Hi"), include=["tools"])


def seen(pieces):
    return dict(events(pieces))["tool_result"]["text"]


@pytest.mark.parametrize("way", ["stream", "start"])
@pytest.mark.parametrize("parallel", [False, True])
def test_tools_see_the_views_context_and_the_next_request_does_not(way, parallel):
    before = surroundings()
    with middleware():
        response = view(way, parallel)
    assert seen(response) == "acme Asia/Tokyo fr"
    assert seen(view(way, parallel)) == surroundings() == before


def test_an_async_views_context_reaches_its_tools():
    async def serve():
        with middleware():
            response = view()
        return [piece async for piece in response]

    assert seen(asyncio.run(serve())) == "acme Asia/Tokyo fr"


def test_no_run_is_no_content():
    response = sse_response(None)
    assert (response.status_code, list(response)) == (204, [])
