"""The patches beside the rest of a process."""

import pickle
import time
from importlib import import_module
from operator import attrgetter
from unittest import mock

import pytest
import requests

from agent_sync import interruptible
from agent_sync.interrupting.patches import PATCHES
from agent_sync.testing import say
from tests.interrupting.support import LONG, stop
from tests.support import HI, python

STOPS = """
import socket, subprocess, threading, time
from agent_sync import AbortError, interruptible
def check():
    listener = socket.create_server(("127.0.0.1", 0))
    for wait in (
        lambda: time.sleep(60),
        lambda: threading.Semaphore(0).acquire(),
        lambda: socket.create_connection(listener.getsockname()).recv(1),
        lambda: subprocess.run("sleep 60 & wait", shell=True, capture_output=True),
    ):
        try:
            with interruptible(timeout=0.05):
                wait()
        except AbortError:
            continue
        raise SystemExit("not stopped")
"""


def test_nothing_is_patched_or_imported_until_the_first_use():
    python("""
import socket, sys, time
before = time.sleep, socket.socket.recv, list(sys.meta_path)
from agent_sync import Agent
from agent_sync.testing import ScriptedModel
Agent(ScriptedModel("Hi")).invoke("Hi")
assert "agent_sync.interrupting" not in sys.modules
from agent_sync import interruptible
assert before[:2] == (time.sleep, socket.socket.recv)
""")


def test_sleep_still_acts_as_a_built_in_and_is_patched_once():
    with interruptible():
        first = time.sleep

    class Poller:
        sleep = time.sleep

    with interruptible():
        Poller().sleep(0.001)
    assert pickle.loads(pickle.dumps(time.sleep)) is time.sleep is first


@pytest.mark.parametrize("fake", [mock.Mock(), lambda seconds: None])
def test_a_tests_fake_sleep_stays_in_charge(monkeypatch, fake):
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", fake)
        with interruptible():
            time.sleep(1000)
    stop(lambda: time.sleep(LONG))


@pytest.mark.parametrize("used_before", [False, True])
def test_under_gevent_a_block_holds_one_greenlet(used_before):
    pytest.importorskip("gevent")
    early = "from agent_sync import interruptible\nwith interruptible(): pass" * used_before
    python(f"""
{early}
from gevent import monkey, spawn
monkey.patch_all()
{STOPS}
neighbour = spawn(lambda: [time.sleep(0.01) for _ in range(30)])
spawn(check).get()
assert len(neighbour.get()) == 30
""")


def test_a_forked_child_is_outside_the_block_and_can_have_its_own():
    python(f"""
{STOPS}
import os, warnings
warnings.simplefilter("ignore")
with interruptible(timeout=0):
    if not (pid := os.fork()):
        time.sleep(0.01)
        check()
        os._exit(0)
assert os.waitpid(pid, 0)[1] == 0
""")


def test_in_a_jupyter_kernel():
    pytest.importorskip("ipykernel")
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel()
    try:
        for cell in (STOPS + "check()", "import asyncio; await asyncio.sleep(0.01); check()"):
            assert client.execute_interactive(cell, timeout=LONG)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_beside_vcrpy(server, tmp_path):
    vcr = pytest.importorskip("vcr")
    server.script(say("Recorded."), say(end="stall"))

    def ask():
        return requests.post(f"{server.url}/v1/chat/completions", json={"model": "m", "messages": HI, "stream": True})

    for _ in ("record", "replay"):
        with vcr.use_cassette(str(tmp_path / "first.yaml")), interruptible():
            assert "Recorded." in ask().text
    with vcr.use_cassette(str(tmp_path / "second.yaml")):
        stop(ask, lambda: len(server.requests) == 2)


@pytest.mark.parametrize("used_before", [False, True])
def test_beside_opentelemetrys_instrumentation(used_before):
    pytest.importorskip("opentelemetry.instrumentation.threading")
    pytest.importorskip("opentelemetry.instrumentation.requests")
    python(f"""
{STOPS}
if {used_before}:
    check()
import requests
from concurrent.futures import ThreadPoolExecutor
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.instrumentation.threading import ThreadingInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
provider, spans = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(spans))
RequestsInstrumentor().instrument(tracer_provider=provider)
ThreadingInstrumentor().instrument()
silent = socket.create_server(("127.0.0.1", 0))
try:
    with provider.get_tracer("test").start_as_current_span("outer"), interruptible(timeout=0.5):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(requests.get, f"http://127.0.0.1:{{silent.getsockname()[1]}}").result()
except AbortError:
    request, outer = spans.get_finished_spans()
assert request.parent.span_id == outer.context.span_id
ThreadingInstrumentor().uninstrument()
check()
""")


def test_a_forked_child_that_exits_through_the_block_kills_nothing_of_its_parents():
    python("""
import os, subprocess, sys, warnings
from agent_sync import interruptible
warnings.simplefilter("ignore")
with interruptible():
    process = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    if not (pid := os.fork()):
        sys.exit()
    os.waitpid(pid, 0)
    process.communicate()
assert process.returncode == 0
""")


@pytest.mark.parametrize("name", PATCHES)
def test_every_name_in_the_table_exists(name):
    """A missing one is skipped without a word, so a renaming would turn it off."""
    module = import_module(name) if name.startswith("agent_sync") else pytest.importorskip(name)
    for names in PATCHES[name]:
        path, _, attributes = names.partition(": ")
        assert attrgetter(*(f"{path}.{each}".lstrip(".") for each in attributes.split()))(module)
