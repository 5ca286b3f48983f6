"""Real Celery workers, each in a process group of its own."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

from tests.programs import ROOT

_QUIET = ["--without-mingle", "--without-gossip", "--without-heartbeat", "--loglevel=error"]


def serve(app, options):
    """What a worker's module ends with."""
    from celery import signals

    signals.worker_ready.connect(lambda **_: os.write(1, b"ready\n"), weak=False)
    app.start(["--quiet", "worker", *options])


class Worker:
    """`module` is run with `arguments` and the options of `celery worker`, and calls `serve`."""

    def __init__(self, module, *arguments, pool="prefork", concurrency=2):
        options = [f"--pool={pool}", f"--concurrency={concurrency}", f"--hostname={os.urandom(4).hex()}@localhost"]
        command = [sys.executable, "-m", module, *arguments, *options, *_QUIET]
        self._process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, start_new_session=True)

    @property
    def has_exited(self):
        return self._process.poll() is not None

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def kill(self):
        if self._process.returncode is None:
            self.signal(signal.SIGKILL)
            self._process.wait()
        self._process.stdout.close()

    def __enter__(self):
        if self._process.stdout.readline() != b"ready\n":
            self.kill()
            raise RuntimeError("The worker did not start.")
        return self

    def __exit__(self, *exception):
        self.kill()
