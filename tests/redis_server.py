"""A throwaway Redis on loopback."""

import shutil
import subprocess
import tempfile

import pytest

from tests.programs import free_port, wait_for_port


class RedisServer:
    """Runs inside `with`. It keeps nothing unless `options`, which are redis-server's, say so."""

    def __init__(self, *options):
        if not shutil.which("redis-server"):
            pytest.skip("redis-server is not installed")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *options]

    def start(self):
        self.process = subprocess.Popen(self._command, cwd=self._folder.name, stdout=subprocess.DEVNULL)
        wait_for_port(self.port, self.process)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()
        self._folder.cleanup()


@pytest.fixture
def redis_url():
    with RedisServer() as redis:
        yield redis.url
