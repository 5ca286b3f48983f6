import pytest

from agent_sync import StoredDataError
from agent_sync.testing.store_contract import StoreContract

sa = pytest.importorskip("sqlalchemy")

from agent_sync.integrations.sqlalchemy import SQLAlchemyStore, metadata  # noqa: E402


@pytest.fixture(params=["sqlite", "postgres", "postgres AUTOCOMMIT", "postgres SERIALIZABLE"])
def engine(request, tmp_path):
    database, _, level = request.param.partition(" ")
    url = f"sqlite:///{tmp_path}/app.db" if database == "sqlite" else request.getfixturevalue("postgres").url
    engine = sa.create_engine(url, isolation_level=level or None)
    yield engine
    engine.dispose()


class TestSQLAlchemyStore(StoreContract):
    @pytest.fixture
    def store(self, engine):
        return SQLAlchemyStore(engine)


def test_a_write_that_fails_half_way_changes_nothing(engine):
    store = SQLAlchemyStore(engine)
    store.write("c", None, "one", 0, ["a"])
    with pytest.raises(sa.exc.IntegrityError):
        store.write("c", "one", "two", 0, ["b", None])
    assert (store.head("c"), store.rows("c")) == ("one", ["a"])


def test_migrations_can_own_the_tables(engine):
    store = SQLAlchemyStore(engine, create_tables=False)
    assert sa.inspect(engine).get_table_names() == []
    metadata.create_all(engine)
    assert store.write("c", None, "one", 0, ["a"])


def test_a_foreign_table_is_refused_and_nothing_is_made(engine):
    with engine.begin() as db:
        db.execute(sa.text("CREATE TABLE agent_sync_messages (body TEXT)"))
    with pytest.raises(StoredDataError, match="foreign"):
        SQLAlchemyStore(engine)
    assert sa.inspect(engine).get_table_names() == ["agent_sync_messages"]


def test_a_url_is_refused_without_showing_its_password():
    with pytest.raises(TypeError, match="create_engine") as caught:
        SQLAlchemyStore("postgresql://ann:hunter2@db/app")
    assert "hunter2" not in str(caught.value)
