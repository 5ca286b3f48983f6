import multiprocessing

import pytest

from agent_sync import SQLiteStore
from tests.postgres import postgres, postgres_server  # noqa: F401


@pytest.fixture
def forking():
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs fork")
    return multiprocessing.get_context("fork")


@pytest.fixture(params=["sqlite", "postgres"])
def open_store(request, tmp_path):
    """Opens one shared database afresh, in any process."""
    if request.param == "sqlite":
        return lambda: SQLiteStore(tmp_path / "chats.db")
    sqlalchemy = pytest.importorskip("sqlalchemy")
    from agent_sync.integrations.sqlalchemy import SQLAlchemyStore

    url = request.getfixturevalue("postgres").url

    def open_store():
        engine = sqlalchemy.create_engine(url)
        request.addfinalizer(engine.dispose)
        return SQLAlchemyStore(engine)

    return open_store
