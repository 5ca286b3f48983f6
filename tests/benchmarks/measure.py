"""Takes samples of several cells in turn, so that a noisy moment falls on all alike."""

import sys
from contextlib import ExitStack, contextmanager
from statistics import median
from time import monotonic

from tests.benchmarks.processes import Child, ChildError, certificates

_ENOUGH_SECONDS = 4.5


@contextmanager
def serving(work):
    with Child("server", work.dump(), certificates()[1] if work.tls else "") as server:
        yield server.read()


def measure(cells, repeats):
    """The median CPU seconds and peak bytes of each (client, work). A cell that fails is reported, and left out."""
    with ExitStack() as stack:
        urls = {work: stack.enter_context(serving(work)) for work in {work for _, work in cells}}
        samplers = {cell: _samples(*cell, urls[cell[1]]) for cell in cells}
        for sampler in samplers.values():
            stack.callback(sampler.close)
        taken = {cell: [] for cell in cells}
        for turn in range(1 + repeats):
            for cell in cells[:: -1 if turn % 2 else 1]:
                try:
                    if sample := next(samplers[cell], None):
                        taken[cell].append(sample)
                except ChildError as error:
                    print(f"{cell[0]} failed: {error}.", file=sys.stderr)
                    del taken[cell]
    return {
        cell: {key: median(sample[key] for sample in samples) for key in warm_up}
        for cell, (warm_up, *samples) in taken.items()
    }


def _samples(client, work, url):
    """The first is a warm-up. A slow cell stops early."""

    def start():
        return Child("worker", client, url, work.dump(), tls=work.tls)

    while work.cold:
        with start() as worker:
            sample = worker.ask()
        yield sample
    with start() as worker:
        yield worker.ask()
        spent = 0
        while spent < _ENOUGH_SECONDS:
            began = monotonic()
            sample = worker.ask()
            spent += monotonic() - began
            yield sample
