"""The other end of each piece of work. Entering one gives its address, and leaving it ends whatever still runs."""

import contextlib
import os
import select
import signal
import socket
import tempfile
import time

from tests.support import eventually

PATIENCE = 1


class End(contextlib.AbstractContextManager):
    """A sleep has none."""

    address = None

    def wait_until_busy(self):
        pass

    def has_stopped(self):
        """Wait for that, for at most `PATIENCE` seconds."""
        return False

    def __exit__(self, *exception):
        pass


class SilentServer(End):
    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.listener.settimeout(60)
        self.address = f"http://127.0.0.1:{self.listener.getsockname()[1]}"

    def wait_until_busy(self):
        self.connection = self.listener.accept()[0]
        self.connection.settimeout(PATIENCE)

    def has_stopped(self):
        try:
            while self.connection.recv(65536):
                pass
        except OSError as error:
            return not isinstance(error, TimeoutError)
        return True

    def __exit__(self, *exception):
        with self.listener, self.connection, contextlib.suppress(OSError):
            self.connection.sendall(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 2\r\n\r\n{}")  # never retried


class BlockedPop(End):
    def __init__(self, url):
        import redis

        self.address, self.client = url, redis.from_url(url)

    def is_blocked(self):
        return self.client.info("clients")["blocked_clients"]

    def wait_until_busy(self):
        assert eventually(self.is_blocked, 60)

    def has_stopped(self):
        until = time.monotonic() + PATIENCE
        while self.is_blocked() and time.monotonic() < until:
            time.sleep(0.0003)
        return time.monotonic() < until

    def __exit__(self, *exception):
        if self.is_blocked():
            self.client.rpush("jobs", "go")
        self.client.close()


class SleepingQuery(End):
    """The query holds a lock, which the server gives up when it has stopped."""

    SLEEPERS = "from pg_stat_activity where wait_event = 'PgSleep'"

    def __init__(self, port):
        import psycopg

        self.address, self.db = port, psycopg.connect(host="127.0.0.1", port=port, user="postgres", autocommit=True)
        self.db.execute(f"set lock_timeout = '{PATIENCE}s'")
        self.db.execute("create table if not exists django_content_type as select 1 as id")

    def wait_until_busy(self):
        assert eventually(lambda: self.db.execute(f"select pid {self.SLEEPERS}").fetchone(), 60)

    def has_stopped(self):
        try:
            return bool(self.db.execute("select pg_advisory_xact_lock(1)"))
        except self.db.OperationalError:
            return False

    def __exit__(self, *exception):
        with self.db:
            self.db.execute(f"select pg_cancel_backend(pid) {self.SLEEPERS}")


class Grandchild(End):
    """It writes its id to a named pipe, and holds that open while it lives."""

    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()
        self.address = f"{self.folder.name}/pipe"
        os.mkfifo(self.address)

    def wait_until_busy(self):
        self.pipe = os.open(self.address, os.O_RDONLY)
        self.pid = int(os.read(self.pipe, 100))

    def has_stopped(self):
        return bool(select.select([self.pipe], [], [], PATIENCE)[0])

    def __exit__(self, *exception):
        if not select.select([self.pipe], [], [], 0)[0]:
            os.kill(self.pid, signal.SIGKILL)
        os.close(self.pipe)
        self.folder.cleanup()
