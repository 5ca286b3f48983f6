"""The Flask chat with its one setting, under gunicorn, with the worker command that it documents."""

import json
import os
import subprocess
import sys
import uuid

import pytest
import requests

pytest.importorskip("celery")

from agent_sync.testing import call, say
from tests.programs import ROOT
from tests.redis_server import RedisServer
from tests.support import PATIENCE
from tests.web.servers import GUNICORN, python_server

WORKER = "--quiet --app examples.flask_chat.app:celery worker --pool=threads --without-mingle"


def data_of(response):
    return (json.loads(line[5:]) for line in response.iter_lines(1) if line.startswith(b"data:"))


@pytest.fixture
def url(server, tmp_path):
    with RedisServer() as redis:
        env = {"CHAT_REDIS_URL": redis.url, "CHAT_DATA": str(tmp_path), "AGENT_SYNC_MODEL": "openai-chat:scripted"}
        env |= {"OPENAI_BASE_URL": f"{server.url}/v1"}
        command = [sys.executable, "-m", "celery", *WORKER.split()]
        # Only the worker has a key, so no answer can come from a web process.
        with subprocess.Popen(command, cwd=ROOT, env=os.environ | env | {"OPENAI_API_KEY": "scripted-key"}) as worker:
            try:
                web = f"{GUNICORN} --workers 3 examples.flask_chat.app:app"
                with python_server("flask gunicorn", web, env | {"OPENAI_API_KEY": ""}) as (port, _):
                    yield f"http://127.0.0.1:{port}"
            finally:
                worker.kill()


def test_it_streams_stops_and_asks_for_approval(server, url):
    server.script(say("Hel", end="stall"), call("refund", order_id="A-1042", reason="Cracked"), "Done.")
    with requests.Session() as browser:
        browser.headers["X-CSRFToken"] = browser.get(f"{url}/chats").json()["csrf_token"]
        chat = f"{url}/chats/{uuid.uuid4()}"

        def send(**turn):
            return browser.post(f"{chat}/send", json=turn, stream=True, timeout=60)

        answers = [data_of(send(text="Hi")), data_of(browser.get(f"{chat}/live", stream=True, timeout=60))]
        assert [[next(each)["text"], next(each)["text"]] for each in answers] == [["Hi", "Hel"]] * 2
        assert send(text="From another tab").status_code == 423
        browser.post(f"{chat}/stop")
        assert [each["status"] for answer in answers for each in answer] == ["cancelled"] * 2
        assert server.requests[0].hung_up.wait(PATIENCE)

        *_, paused = data_of(send(text="Refund it"))
        decisions = {paused["pending"][0]["id"]: True}
        *_, done = data_of(send(decisions=decisions))
        assert done["status"] == "completed"
        assert send(decisions=decisions).status_code == 409
        shown = [data["text"] for name, data in browser.get(f"{chat}/history").json()["events"] if "text" in data]
        assert shown == ["Hi", "Hel", "Stopped.", "Refund it", "Refunded $48.00.", "Done."]
