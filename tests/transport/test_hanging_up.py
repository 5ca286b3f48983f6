"""A cancel in each phase, on real sockets. These also fail if a urllib3 release moves one of our hooks."""

import http.client
import inspect
import os
import random
import socket
import sys
import threading

import pytest
import requests
import urllib3
from requests.adapters import HTTPAdapter

from agent_sync import (
    AbortError,
    Agent,
    CancellationToken,
    ProviderError,
    ProviderTimeoutError,
    Retry,
    cancellable_session,
    create_provider,
)
from agent_sync.messages import EMPTY_USAGE
from agent_sync.testing import Reply, ScriptedServer, refuse, say, silence
from tests.network import Proxy, certificates, full_backlog, has_ended
from tests.support import HI, PATIENCE, eventually, in_thread, once_served, open_descriptors, python, some_thread_is_in

NO_RETRY = Retry(max_retries=0)


def provider_at(url, **options):
    return create_provider("openai-compatible", base_url=url, **{"connect_timeout": 600, **options})


@pytest.fixture
def tls(tmp_path, monkeypatch):
    context, bundle = certificates(tmp_path)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", bundle)
    return context


def use_proxy(monkeypatch, url):
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, url)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name)


def test_the_hooks_that_we_rely_on_are_where_we_expect():
    connection, pool = urllib3.connection.HTTPConnection, urllib3.HTTPConnectionPool
    assert "self._new_conn()" in inspect.getsource(connection.connect)
    assert "self._new_conn()" in inspect.getsource(urllib3.connection.HTTPSConnection.connect)
    assert connection("127.0.0.1")._dns_host == "127.0.0.1" and connection.response_class is http.client.HTTPResponse
    assert "self.QueueCls(" in inspect.getsource(urllib3.connectionpool)
    assert "self.pool.put(" in inspect.getsource(pool._put_conn)
    assert "self._fp = body" in inspect.getsource(urllib3.HTTPResponse.__init__)
    assert set(urllib3.PoolManager().pool_classes_by_scheme) == {"http", "https"}
    assert "get_connection_with_tls_context" in inspect.getsource(requests.adapters.HTTPAdapter.send)


def test_a_stuck_lookup_frees_the_caller_and_sends_nothing_later(server, monkeypatch):
    token, release, returned, real = CancellationToken(), threading.Event(), threading.Event(), socket.getaddrinfo

    def stuck(*args):
        token.cancel()
        release.wait(60)
        returned.set()
        return real(*args)

    monkeypatch.setattr(socket, "getaddrinfo", stuck)
    result = Agent(server.model()).invoke("Hi", cancellation_token=token)
    assert (result.status, result.usage, returned.is_set()) == ("cancelled", EMPTY_USAGE, False)
    assert eventually(lambda: not some_thread_is_in("_new_conn"))
    release.set()
    assert returned.wait(PATIENCE) and not server.requests


def test_a_lookup_that_hangs_or_fails_names_the_cause(server, monkeypatch):
    release = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", lambda *args: release.wait(60))
        with pytest.raises(ProviderTimeoutError, match="timed out"):
            server.provider(retry=NO_RETRY, connect_timeout=0.05).complete(model="m", messages=HI)
        release.set()

        def unknown(*args):
            raise socket.gaierror(-2, "Name or service not known")

        patch.setattr(socket, "getaddrinfo", unknown)
        with pytest.raises(ProviderError, match="not known.*check base_url"):
            server.provider(retry=NO_RETRY).complete(model="m", messages=HI)


@pytest.mark.skipif(sys.platform != "linux", reason="a full backlog stalls a connect only on Linux")
def test_a_pending_connect_is_ended_by_a_cancel_or_its_timeout():
    token = CancellationToken()
    with full_backlog() as port:
        url = f"http://127.0.0.1:{port}"
        in_thread(lambda: eventually(lambda: some_thread_is_in("_dial")) and token.cancel())
        with pytest.raises(AbortError):
            provider_at(url).complete(model="m", messages=HI, cancellation_token=token)
        assert eventually(lambda: not some_thread_is_in("_dial"))
        with pytest.raises(ProviderTimeoutError, match="Connecting"):
            provider_at(url, connect_timeout=0.05, retry=NO_RETRY).complete(model="m", messages=HI)


@pytest.mark.parametrize("phase", ["handshake", "tunnel", "upload"])
def test_a_mute_peer_is_hung_up(phase, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        if phase == "tunnel":
            use_proxy(monkeypatch, f"http://{address}")
        model = provider_at(f"{'http' if phase == 'upload' else 'https'}://{address}").model("m")
        run = Agent(model).start("x" * (30_000_000 if phase == "upload" else 1))
        connection, _ = listener.accept()
        assert connection.recv(1)
        run.cancel()
        assert run.result(PATIENCE).status == "cancelled"
        assert eventually(lambda: not some_thread_is_in("send_on")) and has_ended(connection)


@pytest.mark.parametrize("reused", [False, True])
@pytest.mark.parametrize("reply", [silence(), say("Hel", end="stall")], ids=["headers", "body"])
@pytest.mark.parametrize(
    "route", ["http", "https", "http by http", "https by http", "https by https", "https by socks"]
)
def test_waiting_is_hung_up_on_every_route(route, reply, reused, tls, monkeypatch):
    scheme, _, via = route.partition(" by ")
    if via == "socks":
        pytest.importorskip("socks")
    with (
        ScriptedServer(*["warm"] * reused, reply, tls=tls if scheme == "https" else None) as server,
        Proxy(server.url, tls if via == "https" else None) as proxy,
    ):
        if via:
            use_proxy(monkeypatch, proxy.url.replace("http", "socks5") if via == "socks" else proxy.url)
        agent, token = Agent(server.model()), CancellationToken()
        assert not reused or agent.invoke("Hi").content == "warm"
        once_served(server, token.cancel, 1 + reused)
        assert agent.invoke("Hi", cancellation_token=token).status == "cancelled"
        assert server.requests[-1].hung_up.wait(PATIENCE) and proxy.heads.qsize() == bool(via)
        assert len({request.client_port for request in server.requests}) == 1


def test_an_unstreamed_call_is_hung_up(server):
    server.script(silence())
    token = CancellationToken()
    once_served(server, token.cancel)
    assert Agent(server.model(stream=False)).invoke("Hi", cancellation_token=token).usage.estimated
    assert server.requests[0].hung_up.wait(PATIENCE)


@pytest.mark.parametrize("fault", ["unknown authority", "wrong name", "missing bundle"])
def test_a_bad_certificate_fails_at_once(fault, tmp_path, monkeypatch):
    context, bundle = certificates(tmp_path, "other.test" if fault == "wrong name" else "127.0.0.1")
    if fault == "unknown authority":
        certificates(tmp_path)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", bundle + ".gone" * (fault == "missing bundle"))
    with (
        ScriptedServer("Hello", tls=context) as server,
        pytest.raises(ProviderError, match="REQUESTS_CA_BUNDLE") as caught,
    ):
        server.provider().complete(model="m", messages=HI)
    assert not caught.value.retryable and not server.requests


def test_random_cancels_harm_no_neighbour_and_no_file(tls, tmp_path):
    def work(seed):
        chance = random.Random(seed)
        for number in range(40):
            prompt, token = f"{seed}-{number}", CancellationToken(timeout=chance.uniform(0, 0.01))
            with open(tmp_path / prompt, "w") as file:
                agent.invoke(prompt, cancellation_token=token)
                file.write(agent.invoke(prompt).content)
            answers.append((tmp_path / prompt).read_text() == prompt)

    with ScriptedServer(lambda request: say(*request.body["messages"][-1]["content"]), tls=tls) as server:
        agent, answers = Agent(server.model(retry=NO_RETRY)), []
        for thread in [in_thread(lambda seed=seed: work(seed)) for seed in range(4)]:
            thread.join()
    assert answers == [True] * 160


def test_a_forked_child_uses_its_own_connections_and_cannot_cut_its_parent(server):
    server.script(say("Hel", end="stall"), lambda request: request.body["messages"][-1]["content"])
    python(
        """
import os, sys, warnings
from agent_sync import Agent, create_provider
warnings.simplefilter("ignore")
agent = Agent(create_provider("openai-compatible", base_url=sys.argv[1]).model("m"))
stalled = agent.start("Hi")
next(stalled.iter_text())
agent.invoke("warm")
children = []
for number in map(str, range(4)):
    if not (pid := os.fork()):
        stalled.cancel()
        os._exit(any(agent.invoke(number, timeout=30).content != number for _ in range(5)))
    children.append(pid)
assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 4
assert agent.invoke("parent").content == "parent" and not stalled.done
""",
        server.url,
    )
    assert len({request.client_port for request in server.requests}) == 6


@pytest.mark.parametrize("reply", [silence(), Reply(raw=[b"half"], end="stall")], ids=["headers", "body"])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_cancellable_session_hangs_up(server, reply, streamed):
    server.script(reply)
    event = threading.Event()
    once_served(server, event.set)
    with cancellable_session(event) as http:
        with pytest.raises(AbortError):
            _ = http.get(server.url, stream=streamed).content
        with pytest.raises(AbortError):
            http.get(server.url)
    assert server.requests[0].hung_up.wait(PATIENCE) and len(server.requests) == 1


def test_a_body_that_ends_with_its_connection_is_not_taken_for_whole_after_a_cancel():
    token = CancellationToken()
    with socket.create_server(("127.0.0.1", 0)) as listener, cancellable_session(token) as http:

        def answer():
            connection, _ = listener.accept()
            connection.recv(65536)
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\nhalf")
            has_ended(connection)

        in_thread(answer)
        pieces = http.get(f"http://127.0.0.1:{listener.getsockname()[1]}", stream=True).iter_content(4)
        assert next(pieces) == b"half"
        token.cancel()
        with pytest.raises(AbortError):
            next(pieces)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="descriptors are counted in /dev/fd")
def test_a_cancellable_session_is_an_ordinary_one_and_leaves_nothing(server):
    moved = Reply(status=302, raw=[b"moved"], headers={"Location": "/next", "Set-Cookie": "a=b"})
    server.script(moved, Reply(raw=[b"one", b"two"]), Reply(raw=[b"unread"], end="stall"), silence())
    token, before = CancellationToken(), open_descriptors()
    with cancellable_session(token) as http:
        assert http.get(server.url).text == "onetwo" and server.requests[1].headers["cookie"] == "a=b"
        unread = http.get(server.url, stream=True)
        with pytest.raises(requests.Timeout):
            http.get(server.url, timeout=0.05)
    assert unread.ok and server.requests[2].hung_up.wait(PATIENCE)
    assert eventually(lambda: open_descriptors() <= before) and not token._listeners


def test_a_download_can_be_peeked_at():
    with socket.create_server(("127.0.0.1", 0)) as listener, cancellable_session(CancellationToken()) as http:

        def answer():
            connection, _ = listener.accept()
            connection.recv(65536)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1000004\r\n\r\n%PDF" + bytes(1_000_000))
            has_ended(connection)

        in_thread(answer)
        response = http.get(f"http://127.0.0.1:{listener.getsockname()[1]}", stream=True)
        assert next(response.iter_content(4)) == b"%PDF" and len(b"".join(response.iter_content(65536))) == 1_000_000


def test_a_raw_body_outlives_its_response_and_is_never_cut_in_silence(server):
    server.script(say(raw=[b"first", b"second"], gap=0.02), say(raw=[b"first"], end="stall"))
    token = CancellationToken()
    with cancellable_session(token) as session:
        assert session.get(server.url, stream=True).raw.read() == b"firstsecond"
        raw = session.get(server.url, stream=True).raw
        in_thread(token.cancel)
        with pytest.raises(AbortError):
            raw.read()
    assert server.requests[1].hung_up.wait(PATIENCE)


def test_an_adapter_mounted_for_its_retries_is_still_hung_up(server):
    server.script(refuse(503), silence())
    token = CancellationToken()
    with cancellable_session(token) as session:
        session.mount("http://", HTTPAdapter(max_retries=urllib3.Retry(3, status_forcelist=[503])))
        once_served(server, token.cancel, number=2)
        with pytest.raises(AbortError):
            session.get(server.url)
    assert server.requests[1].hung_up.wait(PATIENCE) and len(server.requests) == 2
