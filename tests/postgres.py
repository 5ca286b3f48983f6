"""A throwaway PostgreSQL. Import both fixtures into a conftest.py; `postgres` is an empty database for one test."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pytest


@dataclass(frozen=True)
class Database:
    port: int
    name: str = "postgres"
    host: str = "127.0.0.1"
    user: str = "postgres"

    @property
    def url(self):
        """For SQLAlchemy."""
        return f"postgresql+psycopg://{self.user}@{self.host}:{self.port}/{self.name}"

    def execute(self, sql):
        import psycopg

        with psycopg.connect(host=self.host, port=self.port, user=self.user, dbname=self.name, autocommit=True) as db:
            db.execute(sql)


@pytest.fixture(scope="session")
def postgres_server():
    with running_postgres() as server:
        yield server


@contextmanager
def running_postgres(syncs=False):
    pytest.importorskip("psycopg")
    initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if initdb is None:
        pytest.skip("PostgreSQL is not installed")
    owner = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:

        def run(program, *arguments):
            command = [Path(initdb).resolve().with_name(program), "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, user=owner, cwd=folder, stdout=subprocess.DEVNULL)

        if owner:
            shutil.chown(folder, owner)
        run("initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        options = f"-h 127.0.0.1 -p {port} -k {folder} -c fsync={'on' if syncs else 'off'}"
        run("pg_ctl", "start", "--wait", "--log", f"{folder}/log", "-o", options)
        try:
            yield Database(port)
        finally:
            run("pg_ctl", "stop", "--wait", "--mode=immediate")


@pytest.fixture
def postgres(postgres_server):
    database = replace(postgres_server, name=f"test_{uuid.uuid4().hex}")
    postgres_server.execute(f"CREATE DATABASE {database.name}")
    yield database
    postgres_server.execute(f"DROP DATABASE {database.name} WITH (FORCE)")
