import uuid
from types import SimpleNamespace

import pytest

from agent_sync import Agent, AgentSyncError, StopFlags
from agent_sync.testing import say, silence
from tests.support import PATIENCE, eventually, once_served, python


class Recorder(dict):
    def set(self, key, value, seconds):
        self[key] = seconds


@pytest.fixture
def use_django_cache(django_project):
    """Makes that backend Django's default cache, and returns the proxy that applications import."""
    from contextlib import ExitStack

    from django.core.cache import cache
    from django.test import override_settings

    def use(backend, location=""):
        default = {"BACKEND": f"django.core.cache.backends.{backend}", "LOCATION": location}
        stack.enter_context(override_settings(CACHES={"default": default}))
        return cache

    with ExitStack() as stack:
        yield use


def flask_cache(**config):
    caching = pytest.importorskip("flask_caching")
    return caching.Cache(pytest.importorskip("flask").Flask(__name__), config=config)


@pytest.fixture(params=["redis-py", "Flask-Caching", "Django on Redis", "Django on files"])
def cache(request, tmp_path):
    if request.param == "Django on files":
        return request.getfixturevalue("use_django_cache")("filebased.FileBasedCache", tmp_path)
    redis, url = pytest.importorskip("redis"), request.getfixturevalue("redis_url")
    if request.param == "Django on Redis":
        return request.getfixturevalue("use_django_cache")("redis.RedisCache", url)
    return (
        redis.from_url(url)
        if request.param == "redis-py"
        else flask_cache(CACHE_TYPE="RedisCache", CACHE_REDIS_URL=url)
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_stop_hangs_up_on_a_silent_model_and_touches_no_other_run(server, cache):
    flags, agent = StopFlags(cache), Agent(server.model())
    server.script(silence(), "Fine")
    once_served(server, lambda: flags.stop("a"))
    assert agent.invoke("Hi", cancellation_token=flags.flag("a")).status == "cancelled"
    assert server.requests[0].hung_up.wait(PATIENCE)
    assert agent.invoke("Hi", cancellation_token=flags.flag("b")).content == "Fine"


def test_a_stop_that_comes_before_the_run_costs_no_request(server, cache):
    StopFlags(cache).stop(run_id := uuid.uuid4())
    result = Agent(server.model()).invoke("Hi", cancellation_token=StopFlags(cache).flag(str(run_id)))
    assert (result.cancelled.stage, server.requests) == ("loop", [])


def test_a_stop_crosses_processes_and_expires(server, redis_url):
    client = pytest.importorskip("redis").from_url(redis_url)
    server.script(say("Hel", end="stall"))
    stream = Agent(server.model()).stream("Hi", cancellation_token=StopFlags(client).flag(7))
    for _ in stream.iter_text():
        python(f"import agent_sync, redis; agent_sync.StopFlags(redis.from_url({redis_url!r}), ttl=600.5).stop(7)")
    assert (stream.result().status, stream.result().content) == ("cancelled", "Hel")
    assert [0 < client.ttl(key) <= 601 for key in client.scan_iter()] == [True]


def test_polling_reuses_the_callers_redis_connections(server, redis_url, use_django_cache):
    client, flags = (
        pytest.importorskip("redis").from_url(redis_url),
        StopFlags(use_django_cache("redis.RedisCache", redis_url)),
    )
    server.script(silence())
    before = client.info()["total_connections_received"]
    with Agent(server.model()).start("Hi", cancellation_token=flags.flag("a")):
        assert eventually(lambda: client.info()["keyspace_misses"] >= 12)
    assert client.info()["total_connections_received"] - before <= 2


def test_polling_a_database_cache_leaves_no_connection_open(server, alias, use_django_cache, opened):
    from django.core.management import call_command
    from django.db import connections

    flags = StopFlags(use_django_cache("db.DatabaseCache", "flags"))
    call_command("createcachetable", database=alias)
    own = connections[alias].connection
    server.script(say("Hel", end="stall"))
    stream = Agent(server.model()).stream("Hi", cancellation_token=flags.flag(run_id := uuid.uuid4()))
    for _ in stream.iter_text():
        assert eventually(lambda: len(opened) >= 3)
        flags.stop(run_id)
    assert stream.result().status == "cancelled" and connections[alias].connection is own
    assert eventually(lambda: all(each.connection is None for each in opened))


@pytest.mark.parametrize("method", ["flag", "stop"])
def test_a_cache_that_is_private_to_the_process_is_warned_about(use_django_cache, method):
    for cache in (use_django_cache("locmem.LocMemCache"), flask_cache(CACHE_TYPE="SimpleCache")):
        with pytest.warns(RuntimeWarning, match="private to this process") as caught:
            getattr(StopFlags(cache), method)("a")
        assert caught[0].filename == __file__


def test_a_cache_that_keeps_nothing_is_refused(use_django_cache):
    for cache in (use_django_cache("dummy.DummyCache"), flask_cache(CACHE_NO_NULL_WARNING=True)):
        with pytest.raises(ValueError, match="keeps nothing"):
            StopFlags(cache).flag("a")


def test_a_stop_that_was_not_stored_raises():
    with pytest.raises(AgentSyncError, match="did not store"):
        StopFlags(SimpleNamespace(get=lambda key: None, set=lambda *arguments: False)).stop("a")


def test_the_key_is_stable_across_releases_and_safe_for_any_id():
    StopFlags(cache := Recorder()).stop("c")
    assert cache == {"agent_sync:stop:1:2e7d2c03a9507ae265ecf5b5356885a53393a2029d241394997265a1a25aefc6": 3600}
    StopFlags(cache).stop(hostile := "a b\r\n\ud83d" * 1000)
    assert StopFlags(cache).flag(hostile)() and len({len(key) for key in cache}) == 1


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: StopFlags({}), "must have get and set"),
        (lambda: StopFlags(Recorder(), ttl=0), "above 0"),
        (lambda: StopFlags(Recorder(), ttl=None), "above 0"),
        (lambda: StopFlags(Recorder()).flag(None), "not NoneType"),
        (lambda: StopFlags(Recorder()).stop(""), "empty"),
    ],
)
def test_bad_arguments_are_refused(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use()


def test_an_asynchronous_client_is_refused():
    with pytest.raises(TypeError, match="asynchronous"):
        StopFlags(pytest.importorskip("redis.asyncio").Redis())
