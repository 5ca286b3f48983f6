"""The Flask chat with its one setting, under gunicorn, with the worker command that it documents."""

import json
import os
import re
import subprocess
import sys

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
                web = f"{GUNICORN} --workers 2 examples.flask_chat.app:app"
                with python_server("flask cachelib gunicorn", web, env | {"OPENAI_API_KEY": ""}) as (port, _):
                    yield f"http://127.0.0.1:{port}"
            finally:
                worker.kill()


def test_it_streams_stops_and_asks_for_approval(server, url):
    server.script(say("Hel", end="stall"), call("refund", order_id="A-1042", reason="Cracked"), "Done.")
    with requests.Session() as browser:
        browser.headers["X-CSRFToken"] = re.search(r'csrf-token" content="(\w+)', browser.get(url).text)[1]

        def send(**turn):
            return browser.post(f"{url}/chat", json=turn, stream=True, timeout=60)

        answer = data_of(send(run_id="1", text="Hi"))
        assert next(answer) == {"text": "Hel"}
        assert send(run_id="2", text="From another tab").status_code == 409
        browser.post(f"{url}/stop", json={"run_id": "1"})
        assert [each["status"] for each in answer] == ["cancelled"]
        assert server.requests[0].hung_up.wait(PATIENCE)

        *_, paused = data_of(send(run_id="3", text="Refund it"))
        decisions = {paused["pending"][0]["id"]: True}
        *_, done = data_of(send(run_id="4", decisions=decisions))
        assert done["status"] == "completed"
        assert send(run_id="5", decisions=decisions).status_code == 409
        shown = [data["text"] for name, data in browser.get(f"{url}/history").json()["events"] if "text" in data]
        assert shown == ["Hi", "Hel", "Refund it", "Refunded $48.00.", "Done."]
