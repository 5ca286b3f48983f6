"""A conversation store in the database that an application already has."""

from __future__ import annotations

import time
from collections.abc import Sequence

from agent_sync.errors import StoredDataError, missing_extra
from agent_sync.stores.store import MAX_ID_LENGTH, Store

try:
    import sqlalchemy as sa
    from sqlalchemy.dialects import mysql
except ImportError as error:
    raise missing_extra("sqlalchemy", "SQLAlchemyStore") from error

metadata = sa.MetaData()
"""The store's two tables, for Alembic."""

# MySQL's own types would ignore an id's case and hold only 64 kB.
_ID = sa.String(MAX_ID_LENGTH).with_variant(mysql.VARCHAR(MAX_ID_LENGTH, collation="utf8mb4_bin"), "mysql", "mariadb")
_TEXT = sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")

conversations = sa.Table(
    "agent_sync_conversations",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    sa.Column("head", _TEXT, nullable=False),
    sa.Column("written_at", sa.Double, nullable=False),
)
messages = sa.Table(
    "agent_sync_messages",
    metadata,
    sa.Column("conversation_id", _ID, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("data", _TEXT, nullable=False),
)

# Built once: building a statement costs more than running it.
_ONE = conversations.c.id == sa.bindparam("key")
_OWN = messages.c.conversation_id == sa.bindparam("key")
_HEAD = sa.select(conversations.c.head).where(_ONE)
_ROWS = sa.select(messages.c.data).where(_OWN).order_by(messages.c.position)
_SWAP = conversations.update().where(_ONE, conversations.c.head == sa.bindparam("old_head"))
_TRIM = messages.delete().where(_OWN, messages.c.position >= sa.bindparam("keep"))
_ADD = messages.insert()


class SQLAlchemyStore(Store):
    """Each write is a transaction of its own, so a rollback of yours never forgets a tool that has run.

    It makes its tables if they are missing. If migrations do that, from `metadata`, pass `create_tables=False`.
    """

    def __init__(self, engine: sa.Engine, *, create_tables: bool = True) -> None:
        if not isinstance(engine, sa.Engine):
            raise TypeError(f"SQLAlchemyStore needs an Engine, not {type(engine).__name__}; pass create_engine(url).")
        # Under autocommit a write would not be atomic, and at a stricter level a lost race would raise.
        level = "SERIALIZABLE" if engine.dialect.name == "sqlite" else "READ COMMITTED"
        self._engine, self._writer = engine, engine.execution_options(isolation_level=level)
        if create_tables:
            self._create_tables()

    def head(self, id: str) -> str | None:
        with self._engine.connect() as db:
            head: str | None = db.scalar(_HEAD, {"key": id})
            return head

    def rows(self, id: str) -> list[str]:
        with self._engine.connect() as db:
            return list(db.scalars(_ROWS, {"key": id}).all())

    def write(self, id: str, old_head: str | None, new_head: str, keep: int, rows: Sequence[str]) -> bool:
        head = {"head": new_head, "written_at": time.time()}
        with self._writer.begin() as db:
            # Writing the head locks it, which orders all who change this conversation.
            if old_head is None:
                try:
                    db.execute(conversations.insert(), {"id": id, **head})
                except sa.exc.IntegrityError:
                    db.rollback()
                    return False
            elif not db.execute(_SWAP, {"key": id, "old_head": old_head, **head}).rowcount:
                return False
            db.execute(_TRIM, {"key": id, "keep": keep})
            if rows:
                new = [{"conversation_id": id, "position": at, "data": row} for at, row in enumerate(rows, keep)]
                db.execute(_ADD, new)
        return True

    def ids(self) -> list[str]:
        with self._engine.connect() as db:
            return list(db.scalars(sa.select(conversations.c.id).order_by(conversations.c.written_at.desc())))

    def delete(self, id: str) -> None:
        with self._writer.begin() as db:
            if db.execute(conversations.delete().where(_ONE), {"key": id}).rowcount:
                db.execute(_TRIM, {"key": id, "keep": 0})

    def _create_tables(self) -> None:
        missing = [table for table in metadata.sorted_tables if not self._has(table)]
        for table in missing:
            try:
                table.create(self._engine)
            except sa.exc.DBAPIError:
                if not self._has(table):  # otherwise another process has just made it
                    raise

    def _has(self, table: sa.Table) -> bool:
        inspector = sa.inspect(self._engine)
        if not inspector.has_table(table.name):
            return False
        if not {column["name"] for column in inspector.get_columns(table.name)} >= set(table.columns.keys()):
            raise StoredDataError(
                f"Cannot use the table {table.name}: it is foreign; rename it, or use another schema."
            )
        return True
