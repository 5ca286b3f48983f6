import threading

from agent_sync import MemoryStore


def texts(messages):
    return [message.text for message in messages]


def on_thread(function):
    """Call `function` on another thread, and return what it returned."""
    outcomes = []
    thread = threading.Thread(target=lambda: outcomes.append(function()))
    thread.start()
    thread.join()
    return outcomes[0]


class FaultyStore(MemoryStore):
    """Raises `error` from the writes whose numbers, from 1, are in `failing`; if `lands`, after making them."""

    def __init__(self, failing=(), error=None, lands=False):
        super().__init__()
        self.failing, self.error, self.lands = failing, error or OSError("The disk is full."), lands
        self.writes = []

    def write(self, id, old_head, new_head, keep, rows):
        self.writes.append(rows)
        fails = len(self.writes) in self.failing
        passed = (self.lands or not fails) and super().write(id, old_head, new_head, keep, rows)
        if fails:
            raise self.error
        return passed
