"""Both chats in Chromium, under gunicorn with two single-threaded workers: a Stop never reaches the streaming one."""

import os
import re
import subprocess
import sys

import pytest
import requests

from agent_sync.testing import ScriptedServer, call, refuse, say, silence
from tests.programs import ROOT, free_port, serving
from tests.support import PATIENCE
from tests.web.servers import GUNICORN, python_server

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=3000 * PATIENCE)

CHATS = {
    "flask": ("flask cachelib gunicorn", "examples.flask_chat.app:app"),
    "django": ("django gunicorn", "examples.django_chat.wsgi"),
}
REFUND = call("refund", order_id="A-1042", reason="Cracked")


class Chat:
    def __init__(self, url, model):
        self.url, self.model = url, model

    def open(self, context):
        page = context.new_page()
        page.goto(self.url)
        return page

    def ask(self, page, text, *replies):
        """Returns the first model call that the message causes."""
        number = len(self.model.requests) + 1
        self.model.script(*replies)
        page.get_by_label("Message").fill(text)
        page.get_by_role("button", name="Send").click()
        return self.model.wait_for_request(number, 3 * PATIENCE)

    def client(self):
        session = requests.Session()
        session.headers["X-CSRFToken"] = re.search(r'csrf-token" content="(\w+)', session.get(self.url).text)[1]
        return session


def example_server(name, env):
    needs, application = CHATS[name]
    if name == "django":
        pytest.importorskip("django")
        migrate = [sys.executable, "-m", "examples.django_chat", "migrate"]
        subprocess.run(migrate, cwd=ROOT, env=os.environ | env, check=True, stdout=subprocess.DEVNULL)
    return python_server(needs, f"{GUNICORN} --workers 2 {application}", env)


@pytest.fixture(scope="module", params=CHATS)
def chat(request, tmp_path_factory):
    with ScriptedServer() as model:
        env = {
            "CHAT_DATA": str(tmp_path_factory.mktemp("chat")),
            "AGENT_SYNC_MODEL": "openai-chat:scripted",
            "OPENAI_BASE_URL": f"{model.url}/v1",
            "OPENAI_API_KEY": "scripted-key",
        }
        with example_server(request.param, env) as (port, _):
            yield Chat(f"http://127.0.0.1:{port}", model)


@pytest.fixture
def context(browser):
    errors = []
    with browser.new_context(viewport={"width": 860, "height": 640}, device_scale_factor=2) as fresh:
        fresh.on("weberror", lambda error: errors.append(error.error))
        yield fresh
    assert not errors


@pytest.fixture
def page(chat, context):
    return chat.open(context)


def log(page):
    return page.locator("#log > *")


@pytest.mark.parametrize("action", ["stop", "reload", "close the tab"])
def test_the_model_is_hung_up_on_and_the_partial_answer_survives(chat, context, page, action):
    model_call = chat.ask(page, "Hi", say("Hello ", "wor", end="stall"))
    expect(log(page)).to_have_text(["Hi", "Hello wor"])
    assert not model_call.hung_up.is_set()
    if action == "stop":
        page.get_by_role("button", name="Stop").click()
        expect(log(page)).to_have_text(["Hi", "Hello wor", "Stopped"])
    if action == "close the tab":
        page.close()
        page = chat.open(context)
    else:
        page.reload()
    assert model_call.hung_up.wait(PATIENCE)
    expect(log(page)).to_have_text(["Hi", "Hello wor", "Stopped"])
    follow_up = chat.ask(page, "Go on", "ld")
    assert [message["content"] for message in follow_up.body["messages"][1:]] == ["Hi", "Hello wor", "Go on"]


def test_stop_works_before_the_model_has_said_anything(chat, page):
    model_call = chat.ask(page, "Hi", silence())
    page.get_by_role("button", name="Stop").click()
    expect(log(page)).to_have_text(["Hi", "Stopped"])
    assert model_call.hung_up.wait(PATIENCE)


@pytest.mark.parametrize(("button", "outcome"), [("Approve", "Refunded"), ("Decline", "declined")])
def test_an_approval_waits_through_a_reload(chat, page, button, outcome):
    chat.ask(page, "Refund it", REFUND)
    expect(page.locator(".approval code")).to_have_text('refund(order_id="A-1042", reason="Cracked")')
    page.reload()
    chat.model.script("All done")
    page.get_by_role("button", name=button).click()
    for _ in range(2):
        expect(log(page)).to_contain_text(["Refund it", outcome, "All done"])
        expect(page.locator(".approval")).to_have_count(0)
        page.reload()


def test_markup_stays_text_and_errors_stay_on_the_server(chat, page):
    markup = '<img src="x" onerror="document.title=1"><b>bold</b>'
    chat.ask(page, markup, say(markup, calls=[("find_order", {"order_id": markup})]), refuse(400, "internal detail"))
    expect(page.locator(".note")).to_have_text("Something went wrong")
    for _ in range(2):
        expect(log(page)).to_contain_text([markup] * 3)
        assert page.locator("#log img, #log b").count() == 0 and "internal detail" not in page.content()
        page.reload()


def test_a_new_chat_forgets_the_old(chat, page):
    chat.ask(page, "Hi", "Hello")
    page.get_by_role("button", name="New chat").click()
    expect(log(page)).to_have_count(0)
    assert len(chat.ask(page, "Again", "Hello").body["messages"]) == 2


def test_one_visitor_cannot_read_or_stop_anothers_run(chat):
    owner, other = chat.client(), chat.client()
    number = len(chat.model.requests) + 1
    chat.model.script(say("Secret", end="stall"))
    with owner.post(f"{chat.url}/chat", json={"run_id": "1", "text": "Private"}, stream=True):
        model_call = chat.model.wait_for_request(number)
        assert other.get(f"{chat.url}/history").json()["events"] == []
        other.post(f"{chat.url}/stop", json={"run_id": "1"}).raise_for_status()
        assert not model_call.hung_up.wait(0.4)
        owner.post(f"{chat.url}/stop", json={"run_id": "1"}).raise_for_status()
        assert model_call.hung_up.wait(PATIENCE)


def test_an_approval_is_its_owners_and_counts_once(chat):
    owner, other = chat.client(), chat.client()
    chat.model.script(REFUND, "Done")
    owner.post(f"{chat.url}/chat", json={"run_id": "1", "text": "Refund it"})
    [pending] = owner.get(f"{chat.url}/history").json()["events"][-1][1]["pending"]
    approval = {"run_id": "2", "decisions": {pending["id"]: True}}
    assert [who.post(f"{chat.url}/chat", json=approval).status_code for who in (other, owner, owner)] == [409, 200, 409]


@pytest.mark.parametrize("path", ["chat", "stop", "reset"])
def test_a_post_needs_this_sessions_csrf_token(chat, path):
    client = chat.client()
    for token in (None, "é", chat.client().headers["X-CSRFToken"]):
        response = client.post(f"{chat.url}/{path}", json={"run_id": "1", "text": "Hi"}, headers={"X-CSRFToken": token})
        assert response.status_code == 403


@pytest.mark.parametrize("body", ["", "[]", '{"text": "Hi"}', '{"run_id": "1", "text": " "}'])
def test_a_bad_message_is_a_bad_request(chat, body):
    assert chat.client().post(f"{chat.url}/chat", data=body).status_code == 400


@pytest.mark.parametrize("name", CHATS)
def test_the_built_in_script_shows_every_feature(context, tmp_path, name):
    """With SCREENSHOTS set to a folder, it also leaves pictures there."""
    with example_server(name, {"CHAT_DATA": str(tmp_path), "AGENT_SYNC_MODEL": ""}) as (port, _):
        page = Chat(f"http://127.0.0.1:{port}", None).open(context)
        for text, shown in [
            ("Where is my order A-1042?", "delivered on Tuesday."),
            ("How do I brew a good pot?", "Green tea likes"),
            ("The lid is cracked. Can I have a refund?", "Needs your approval"),
        ]:
            page.get_by_label("Message").fill(text)
            page.get_by_role("button", name="Send").click()
            expect(log(page).last).to_contain_text(shown)
            if "brew" in text:
                page.get_by_role("button", name="Stop").click()
                expect(log(page).last).to_have_text("Stopped")
        page.screenshot(path=f"{os.environ.get('SCREENSHOTS', tmp_path)}/{name}.png")
        page.get_by_role("button", name="Approve").click()
        expect(log(page).last).to_contain_text("back to your card.")


@pytest.mark.parametrize("name", CHATS)
def test_one_command_starts_it(tmp_path, name):
    """The commands of the docs, but for the port."""
    command = {"flask": "flask --app examples.flask_chat.app run", "django": "examples.django_chat"}[name]
    pytest.importorskip("cachelib" if name == "flask" else "django")
    port = free_port()
    env = {"CHAT_DATA": str(tmp_path), "AGENT_SYNC_MODEL": "", "FLASK_RUN_PORT": str(port), "PORT": str(port)}
    with serving([sys.executable, "-m", *command.split()], port, env):
        url = f"http://127.0.0.1:{port}"
        answer = Chat(url, None).client().post(f"{url}/chat", json={"run_id": "1", "text": "My order?"})
    assert "Tuesday" in answer.text and '"completed"' in answer.text
