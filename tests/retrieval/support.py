import string

import pytest


class Letters:
    """An embedder to which texts with the same letters mean the same."""

    def __init__(self):
        self.seen = []

    def embed(self, texts, *, query=False, cancellation_token=None):
        self.seen += [] if query else texts
        return [[text.lower().count(letter) for letter in string.ascii_lowercase] for text in texts]


def address(database):
    return f"postgresql://{database.user}@{database.host}:{database.port}/{database.name}"


def has_pgvector(database):
    import psycopg

    with psycopg.connect(address(database)) as db:
        return bool(db.execute("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'").fetchall())


def need_pgvector(database):
    if not has_pgvector(database):
        pytest.skip("this PostgreSQL has no pgvector")


def ids(found):
    return [each.id for each in found]


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.glob("index.db*"))
