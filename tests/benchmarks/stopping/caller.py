"""One way to stop, in a process of its own. A line on its input begins a run, and the next one stops it."""

import asyncio
import json
import logging
import os
import sys
import threading
from time import monotonic, sleep

from tests.benchmarks.stopping.ways import WAYS, event_loop

PATIENCE = 2
_SETTLE = 0.05


class Run:
    def __init__(self, way, url, proxy, prompt_chars):
        os.environ["https_proxy"] = proxy or ""
        self._shown, self._ended = [], threading.Event()
        self._ended_at = self._outcome = self._raised = None
        run, self._stop, self._last_text = way(url, "x" * prompt_chars, lambda text: self._shown.append(text or ""))
        if asyncio.iscoroutinefunction(run):
            task = asyncio.run_coroutine_threadsafe(self._await(run), event_loop())
            self._stop = self._stop or task.cancel
        else:
            threading.Thread(target=self._call, args=[run], daemon=True).start()

    def stop(self):
        if self._ended.is_set():
            sys.exit(f"The run ended before it was stopped ({self._raised or 'no error'}).")
        shown = "".join(self._shown)
        stopped_at = monotonic()
        self._stop()
        control = self._ended_at - stopped_at if self._ended.wait(PATIENCE) else None
        sleep(_SETTLE)  # an SDK may save its history in the background
        kept = bool(shown and control and shown in self._last_text(self._outcome))
        return {"stopped_at": stopped_at, "control": control, "kept": kept, "raised": self._raised}

    def _call(self, run):
        try:
            self._end(run())
        except Exception as error:
            self._end(error)

    async def _await(self, run):
        try:
            self._end(await run())
        except (Exception, asyncio.CancelledError) as error:
            self._end(error)

    def _end(self, outcome):
        self._ended_at, self._outcome = monotonic(), outcome
        self._raised = type(outcome).__name__ if isinstance(outcome, BaseException) else None
        self._ended.set()


def main(way):
    logging.disable()  # peers log their cancels, agno to standard output
    for line in sys.stdin:
        run = Run(way, *json.loads(line))
        print("null", flush=True)
        sys.stdin.readline()
        print(json.dumps(run.stop()), flush=True)


if __name__ == "__main__":
    main(WAYS[sys.argv[1]][sys.argv[2]])
