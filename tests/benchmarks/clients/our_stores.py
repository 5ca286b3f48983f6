"""Each of our stores, with its defaults. Those with a database use an SQLite file."""

NAMES = {"memory": "MemoryStore", "sqlite": "SQLiteStore", "sqlalchemy": "SQLAlchemyStore", "django": "DjangoStore"}


def make_store(kind, path):
    from agent_sync import MemoryStore, SQLiteStore

    if kind == "memory":
        return MemoryStore()
    if kind == "sqlite":
        return SQLiteStore(path)
    return _sqlalchemy(path) if kind == "sqlalchemy" else _django(path)


def _sqlalchemy(path):
    from sqlalchemy import create_engine

    from agent_sync.integrations.sqlalchemy import SQLAlchemyStore

    return SQLAlchemyStore(create_engine(f"sqlite:///{path}"))


def _django(path):
    import django
    from django.conf import settings
    from django.core.management import call_command

    from agent_sync.integrations.django import DjangoStore

    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": path}
    settings.configure(INSTALLED_APPS=["agent_sync.integrations.django"], DATABASES={"default": database})
    django.setup()
    call_command("migrate", verbosity=0)
    return DjangoStore()
