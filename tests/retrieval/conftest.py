import pytest

from agent_sync import PostgresIndex, SQLiteIndex
from tests.postgres import postgres, postgres_server  # noqa: F401
from tests.retrieval.support import Letters, address, need_pgvector


@pytest.fixture
def index(tmp_path):
    return SQLiteIndex(tmp_path / "index.db")


@pytest.fixture(params=["sqlite", "postgres", "sqlalchemy"])
def open_index(request, tmp_path):
    """Opens one shared database afresh, in any process."""
    if request.param == "sqlite":
        return lambda embedder=None: SQLiteIndex(tmp_path / "index.db", embedder=embedder)
    database = request.getfixturevalue("postgres")
    target = address(database)
    if request.param == "sqlalchemy":
        target = pytest.importorskip("sqlalchemy").create_engine(database.url, isolation_level="AUTOCOMMIT")
        request.addfinalizer(target.dispose)

    def open_index(embedder=None):
        if embedder:
            need_pgvector(database)
        return PostgresIndex(target, embedder=embedder)

    return open_index


@pytest.fixture
def embedder():
    pytest.importorskip("numpy")
    return Letters()


@pytest.fixture(params=["words", "meaning"])
def any_index(request, open_index):
    return open_index(request.getfixturevalue("embedder") if request.param == "meaning" else None)
