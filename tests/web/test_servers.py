"""The same promises on every server. Heartbeats are 15 seconds apart, so only the socket can explain a hang-up."""

import json
import ssl
import sys

import pytest
import requests

from agent_sync.testing import ScriptedServer, call, say, silence
from tests.support import PATIENCE
from tests.web.servers import DJANGO, FLASK, GUNICORN, SERVERS, events, python_server, read_until, site, visit


class Host:
    def __init__(self, name, model, port):
        self.name, self.model, self.port = name, model, port

    def visit(self, path, reply, **options):
        """The client's socket, and the model call that it has caused."""
        number = len(self.model.requests) + 1
        self.model.script(reply)
        client = visit(self.port, path, **options)
        return client, self.model.wait_for_request(number, 3 * PATIENCE)


@pytest.fixture(scope="module", params=SERVERS)
def host(request, tmp_path_factory):
    log = tmp_path_factory.mktemp("site") / "log"
    with ScriptedServer() as model, log.open("w") as output, site(request.param, model, output) as port:
        yield Host(request.param, model, port)
    assert "Traceback" not in log.read_text() and "Warning" not in log.read_text()


def test_text_arrives_unbuffered_and_leaving_hangs_up(host):
    client, model_call = host.visit("/stream", say("Hel", end="stall"))
    with client:
        read_until(client, b'{"text":"Hel"}')
        assert not model_call.hung_up.wait(0.25)
    assert model_call.hung_up.wait(PATIENCE)


def test_leaving_before_the_model_has_said_anything_hangs_up(host):
    client, model_call = host.visit("/stream", silence())
    with client:
        read_until(client, b"text/event-stream")
    assert model_call.hung_up.wait(PATIENCE)


def test_leaving_an_ordinary_view_hangs_up(host):
    if "ASGI" in host.name:
        pytest.skip("an ASGI server does not show its socket")
    client, model_call = host.visit("/plain", silence())
    with client:
        assert not model_call.hung_up.wait(0.25)
    assert model_call.hung_up.wait(PATIENCE)


def test_tools_run_in_the_request_and_a_kept_connection_serves_the_next(host):
    with requests.Session() as browser:
        for _ in range(2):
            host.model.script(call("whereabouts"), say("Do", "ne."))
            got = events([browser.get(f"http://127.0.0.1:{host.port}/stream", timeout=3 * PATIENCE).content])
            assert [name for name, _ in got] == ["tool_call", "tool_result", "text", "text", "done"]
            assert json.loads(got[1][1]["text"]) == {"path": "/stream", "on_the_views_thread": True}
            assert got[-1][1] == {"status": "completed"}


def test_django_finds_the_socket_without_being_given_the_request(server):
    with site("gunicorn gthread", server) as port:
        client, model_call = Host("", server, port).visit("/without-request", silence())
        client.close()
        assert model_call.hung_up.wait(PATIENCE)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports a hang-up behind unread bytes")
def test_an_unread_request_body_does_not_hide_the_disconnect(server):
    with site("gunicorn sync", server) as port:
        client, model_call = Host("", server, port).visit("/stream", silence(), body=b"x" * 30_000)
        with client:
            read_until(client, b":\n\n")
            assert not model_call.hung_up.wait(0.25)
        assert model_call.hung_up.wait(PATIENCE)


def test_a_disconnect_is_seen_through_tls(server, tmp_path):
    authority, tls = pytest.importorskip("trustme").CA(), ssl.create_default_context()
    authority.configure_trust(tls)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "site.pem")
    arguments = GUNICORN + f"--threads 2 --certfile {pem} {DJANGO}:app"
    with python_server("django gunicorn", arguments, {"MODEL_URL": f"{server.url}/v1"}) as (port, _):
        client, model_call = Host("", server, port).visit("/stream", say("Hel", end="stall"), tls=tls)
        with client:
            read_until(client, b"Hel")
            assert not model_call.hung_up.wait(0.25)
        assert model_call.hung_up.wait(PATIENCE)


def test_forked_workers_use_their_own_connections_and_one_leaver_harms_no_other(server):
    arguments = GUNICORN + f"--preload --workers 2 --threads 20 {FLASK}:app"
    server.script("Before the fork")
    env = {"MODEL_URL": f"{server.url}/v1", "CALL_AT_IMPORT": "1"}
    with python_server("flask gunicorn", arguments, env) as (port, _):
        inherited = server.wait_for_request().client_port
        visits = [Host("", server, port).visit("/stream", say(f"<{n}>", end="stall")) for n in range(20)]
        for n, (client, _) in enumerate(visits):
            assert read_until(client, f"<{n}>".encode()).count(b"event: text") == 1
        assert inherited not in [model_call.client_port for _, model_call in visits]
        visits[7][0].close()
        assert visits[7][1].hung_up.wait(PATIENCE)
        assert [n for n, (_, model_call) in enumerate(visits) if model_call.hung_up.is_set()] == [7]
        for client, _ in visits:
            client.close()
