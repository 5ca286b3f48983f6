"""A store in one SQLite file."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from agent_sync.checks import check_seconds
from agent_sync.errors import StoredDataError
from agent_sync.stores.store import Store

T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"AgSy", "big")
SCHEMA_VERSION = 1

_CREATE = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS conversations (id TEXT PRIMARY KEY, head TEXT NOT NULL, written_at REAL NOT NULL);
CREATE TABLE IF NOT EXISTS messages (
    conversation_id TEXT NOT NULL, position INTEGER NOT NULL, data TEXT NOT NULL,
    PRIMARY KEY (conversation_id, position)
);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
_IDENTIFY = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
_NOT_SQLITE = "it is foreign, or its header is damaged; give the store its own file"


class SQLiteStore(Store):
    """Safe across threads, processes and forks. A write is on the disk when it returns.

    The file is made if it is missing. `timeout` is how long a write waits for another process's.
    """

    def __init__(self, path: str | os.PathLike[str], *, timeout: float = 30) -> None:
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        check_seconds("timeout", timeout)
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError("SQLiteStore needs the path of a file; use MemoryStore() to keep nothing on disk.")
        self.path = os.path.abspath(path)
        if not os.path.isdir(os.path.dirname(self.path)):
            raise FileNotFoundError(f"The folder of {self.path} does not exist; create it first.")
        if os.path.isdir(self.path):
            raise IsADirectoryError(f"{self.path} is a folder; name a file in it.")
        self._timeout = timeout
        with _registry_lock:
            _stores.add(self)
        self._transact(lambda db: None)

    def head(self, id: str) -> str | None:
        return next(iter(self._column("SELECT CAST(head AS TEXT) FROM conversations WHERE id = ?", id)), None)

    def rows(self, id: str) -> list[str]:
        return self._column("SELECT CAST(data AS TEXT) FROM messages WHERE conversation_id = ? ORDER BY position", id)

    def write(self, id: str, old_head: str | None, new_head: str, keep: int, rows: Sequence[str]) -> bool:
        def swap(db: sqlite3.Connection) -> bool:
            if old_head is None:
                sql = "INSERT OR IGNORE INTO conversations VALUES (:id, :new, :now)"
            else:
                sql = "UPDATE conversations SET head = :new, written_at = :now WHERE id = :id AND head = :old"
            if not db.execute(sql, {"id": id, "old": old_head, "new": new_head, "now": time.time()}).rowcount:
                return False
            db.execute("DELETE FROM messages WHERE conversation_id = ? AND position >= ?", (id, keep))
            db.executemany("INSERT INTO messages VALUES (?, ?, ?)", [(id, *row) for row in enumerate(rows, keep)])
            return True

        return self._transact(swap)

    def ids(self) -> list[str]:
        return self._column("SELECT id FROM conversations ORDER BY written_at DESC")

    def delete(self, id: str) -> None:
        def remove(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM conversations WHERE id = ?", (id,))
            db.execute("DELETE FROM messages WHERE conversation_id = ?", (id,))

        self._transact(remove)

    def close(self) -> None:
        """Close the file. The next use opens it again."""
        with self._lock:
            connection, self._connection = self._connection, None
            if connection is not None:
                connection.close()

    __del__ = close

    def __repr__(self) -> str:
        return f"SQLiteStore({self.path!r})"

    def _column(self, sql: str, *parameters: object) -> list[Any]:
        return self._transact(lambda db: [value for (value,) in db.execute(sql, parameters).fetchall()])

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with self._lock:
            try:
                db = self._connection = self._connection or self._connect()
                if db.in_transaction:  # a signal handler or a finalizer, which would commit half of that write
                    raise RuntimeError("A SQLiteStore cannot be used from code that interrupted its own write.")
                with db:
                    return work(db)
            except sqlite3.DatabaseError as error:
                if "not a database" in str(error):
                    raise self._refusal(_NOT_SQLITE) from error
                if type(error) is sqlite3.DatabaseError or str(error).startswith(("no such", "Could not decode")):
                    raise self._refusal("it is damaged; restore it from a backup") from error
                raise

    def _refusal(self, why: str) -> StoredDataError:
        return StoredDataError(f"Cannot open {self.path}: {why}.")

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self.path, timeout=self._timeout, isolation_level="IMMEDIATE", check_same_thread=False)
        try:
            application_id, version, tables = db.execute(_IDENTIFY).fetchone()
            if (application_id, version, tables) == (0, 0, 0):
                if os.path.getsize(self.path) == 1:  # which SQLite takes for empty, and would overwrite
                    raise self._refusal(_NOT_SQLITE)
                db.executescript(_CREATE)
            elif application_id != APPLICATION_ID:
                raise self._refusal("it is a foreign database; give the store its own file")
            elif version > SCHEMA_VERSION:
                raise self._refusal(f"format version {version} is newer than {SCHEMA_VERSION}; upgrade agent-sync-sdk")
            _use_write_ahead_log(db, until=time.monotonic() + self._timeout)
            db.execute("PRAGMA synchronous = FULL")
        except BaseException:
            db.close()
            raise
        return db


def _use_write_ahead_log(db: sqlite3.Connection, until: float) -> None:
    """This one statement ignores the busy timeout, and fails while another process opens the same new file."""
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if "locked" not in str(error) or time.monotonic() >= until:
                raise
            time.sleep(0.005)


# A connection that crosses a fork can corrupt the file even if unused, as the child believes that it holds its locks.
_stores: weakref.WeakSet[SQLiteStore] = weakref.WeakSet()
_registry_lock = threading.RLock()
_held: list[SQLiteStore] = []


def _close_for_fork() -> None:
    _registry_lock.acquire()
    for store in list(_stores):
        store._lock.acquire()
        _held.append(store)
        store.close()


def _release_after_fork() -> None:
    while _held:
        _held.pop()._lock.release()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_for_fork, after_in_parent=_release_after_fork, after_in_child=_release_after_fork)
