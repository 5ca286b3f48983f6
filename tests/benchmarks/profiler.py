"""A profile of one of our cells, over all threads, in CPU time. It includes what a row reads back outside its time."""

import cProfile
import pstats
import sys
import threading
import time

from tests.benchmarks.clients import OURS
from tests.benchmarks.work import Work
from tests.benchmarks.worker import prepare, repeat


class _Profile(cProfile.Profile):
    def create_stats(self):
        """Leave it enabled: disabling would close its open calls by another thread's clock."""
        self.snapshot_stats()


def main(url, work, path):
    profiles = []

    def watch_this_thread(*_):
        profiles.append(profile := _Profile(time.thread_time_ns, 1e-9))
        profile.enable()

    threading.setprofile(watch_this_thread)
    watch_this_thread()
    once = prepare(OURS, url, work)
    if not work.cold:
        once()
        for profile in profiles:
            profile.clear()
    count, _ = repeat(once, 0 if work.cold else 2)
    sys.setprofile(None)
    stats = pstats.Stats(*(profile for profile in profiles if profile.getstats()), stream=sys.stderr)
    stats.dump_stats(path)
    print(f"The work was done {count} times. The whole profile is in {path}.", file=sys.stderr)
    stats.strip_dirs().sort_stats("tottime").print_stats(40).sort_stats("cumtime").print_stats(40)


if __name__ == "__main__":
    if sys.version_info >= (3, 12):
        sys.exit("Profile on Python 3.11 or 3.10; later versions cannot give each thread its own profiler.")
    main(sys.argv[1], Work.load(sys.argv[2]), sys.argv[3])
