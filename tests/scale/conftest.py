from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.redis_server import RedisServer
from tests.scale.workers import Worker
from tests.support import eventually


class Cluster:
    """A broker, a second Redis for the runs, a client, and the workers that a test adds."""

    def __init__(self, stack):
        self._stack = stack
        self.broker, self.server = stack.enter_context(RedisServer()), stack.enter_context(RedisServer())
        self.redis = stack.enter_context(pytest.importorskip("redis").Redis.from_url(self.server.url))
        folder = stack.enter_context(TemporaryDirectory())
        self._places = self.broker.url, self.server.url, f"{folder}/chats.db"
        vars(self).update(vars(self.client()))

    def client(self, **options):
        """What another web process would have."""
        from tests.scale.app import build

        agents = build(*self._places, **options)
        self._stack.callback(agents.app.close)
        return agents

    def add_worker(self, **options):
        return self._stack.enter_context(Worker("tests.scale.app", *self._places, **options))


class Desk(dict):
    """A run's context, through which a test sees what its tools did."""

    def lines(self, name="ledger"):
        path = Path(self["folder"], name)
        return path.read_text().splitlines() if path.exists() else []

    def wait_for(self, name):
        assert eventually(lambda: self.lines(name), 30)
        return self.lines(name)

    def open(self):
        Path(self["folder"], "open").touch()


@pytest.fixture(scope="module", params=["prefork", "threads"])
def cluster(request):
    """Shared, with a worker: for tests that break nothing."""
    with ExitStack() as stack:
        cluster = Cluster(stack)
        cluster.add_worker(pool=request.param)
        yield cluster


@pytest.fixture
def empty():
    """A test's own, with no worker yet."""
    with ExitStack() as stack:
        yield Cluster(stack)


@pytest.fixture
def desk(server, tmp_path):
    desk = Desk(url=f"{server.url}/v1", folder=str(tmp_path))
    yield desk
    desk.open()
