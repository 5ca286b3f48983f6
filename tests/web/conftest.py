import shutil

import pytest

from tests.postgres import postgres_server  # noqa: F401
from tests.redis_server import redis_url  # noqa: F401


class Router:
    """Sends the database cache to the database under test."""

    alias = "default"

    def db_for_read(self, model, **hints):
        return self.alias

    db_for_write = db_for_read


@pytest.fixture(scope="session")
def django_project(tmp_path_factory):
    django = pytest.importorskip("django")
    from django.conf import settings

    settings.configure(
        INSTALLED_APPS=["agent_sync.integrations.django"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": tmp_path_factory.mktemp("db") / "db"}},
        DATABASE_ROUTERS=[Router()],
        LOGGING_CONFIG=None,
        USE_TZ=True,
    )
    django.setup()


@pytest.fixture(params=["default", "postgres"], ids=["sqlite", "postgres"])
def alias(request, django_project, monkeypatch):
    """A migrated database with no conversations."""
    from django.core.management import call_command
    from django.db import connections

    if request.param not in connections:
        found = request.getfixturevalue("postgres_server")
        found.execute("CREATE DATABASE django")
        address = {"NAME": "django", "HOST": found.host, "PORT": found.port, "USER": found.user}
        engine = {"ENGINE": "django.db.backends.postgresql"}
        connections.settings[request.param] = connections.settings["default"] | address | engine
    monkeypatch.setattr(Router, "alias", request.param)
    call_command("migrate", database=request.param, verbosity=0)
    call_command("flush", database=request.param, verbosity=0, interactive=False)
    yield request.param
    connections.close_all()


@pytest.fixture
def opened(django_project):
    """The Django connections that other threads open during the test. Holding them keeps the collector out of it."""
    import threading

    from django.db.backends.signals import connection_created

    connections, this_thread = [], threading.get_ident()

    def note(connection, **signal):
        if threading.get_ident() != this_thread:
            connections.append(connection)

    connection_created.connect(note)
    yield connections
    connection_created.disconnect(note)


@pytest.fixture(scope="module")  # no wider: while it lasts, this thread has a running event loop, which Django refuses
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=program, args=quiet) as opened:
        yield opened
