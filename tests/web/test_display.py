import sys
from html.parser import HTMLParser

import pytest

from agent_sync import Agent, Conversation, CustomMessage, Media, SystemMessage, UserMessage, display, tool
from agent_sync.display import transcript_html
from agent_sync.testing import ScriptedModel, call, say

HOSTILE = '<script>x</script><img src=x onerror=y> ![i](http://localhost/?secret) [l](javascript:z) "\ud83d'


def tags(html):
    found = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.add(tag)
    parser.feed(html)
    return found


def echo(text: str) -> str:
    return text


@pytest.fixture(params=["markdown", "plain"])
def renderer(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setitem(sys.modules, "markdown_it", None)
    else:
        pytest.importorskip("markdown_it")
    display._renderer.cache_clear()
    yield request.param
    display._renderer.cache_clear()


def test_nothing_that_anyone_wrote_becomes_markup(renderer):
    calls = [("echo", {"text": HOSTILE}), (HOSTILE, HOSTILE)]
    result = Agent(ScriptedModel(say(HOSTILE, reasoning=[HOSTILE], calls=calls), "A"), tools=[echo]).invoke(HOSTILE)
    others = [
        SystemMessage(text=HOSTILE),
        CustomMessage(kind=HOSTILE, text=HOSTILE),
        UserMessage(text="", media=(Media(media_type="image/png", data="", name=HOSTILE),)),
    ]
    html = transcript_html([*others, *result.messages], HOSTILE).encode().decode()
    assert tags(html) <= {"div", "details", "summary", "pre", "p", "a"} and 'href="javascript' not in html


def test_answers_are_markdown_if_the_extra_is_there(renderer):
    html = Agent(ScriptedModel("**A**\n\n| a |\n|---|\n| 1 |")).invoke("Q")._repr_html_()
    assert ({"strong", "table"} <= tags(html)) == (renderer == "markdown")


def test_a_call_is_folded_with_its_result_and_a_long_one_is_shortened():
    chat = Conversation(Agent(ScriptedModel(call("read"), "A"), tools=[tool(name="read")(lambda: "x" * 90_000)]))
    chat.prompt("Q")
    html = chat._repr_html_()
    assert html.count("<details") == 1 and "read ✓" in html and "80,000 more characters" in html and len(html) < 12_000


def test_a_cut_answer_and_its_status_show():
    result = Agent(ScriptedModel(say("Hel", end="length"))).invoke("Q")
    assert "(cut short)" in result._repr_html_() and "[limited]" in result._repr_html_()


def test_a_resumed_run_shows_the_result_of_the_call_that_waited():
    agent = Agent(ScriptedModel(call("echo", text="Echoed"), "A"), tools=[tool(needs_approval=True)(echo)])
    paused = agent.invoke("Q")
    assert "Echoed" in agent.resume(paused.checkpoint, {paused.pending[0].id: True})._repr_html_()
