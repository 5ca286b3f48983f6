"""Jobs against rate-limited servers, in simulated time, so that hours of traffic take a moment."""

import heapq
import itertools
import random
from collections import deque

from agent_sync.providers.pacing import Throttle, read_limits


class TokenBucket:
    """Passes `rate` a second, and saves up `burst` seconds' worth. With `overhead`, it counts tokens and not calls."""

    def __init__(self, rate, burst=1, overhead=None, tells=None, halves_after=None):
        self.rate, self.overhead, self.tells, self.halves_after = rate, overhead, tells, halves_after
        self.left = self.capacity = max(rate * burst, 1)
        self.at, self.ideal = 0, -self.capacity / rate

    def admit(self, size, now):
        cost = 1 if self.overhead is None else size + self.overhead
        self.left, self.at = min(self.capacity, self.left + (now - self.at) * self.rate), now
        if passes := self.left >= cost:
            self.left -= cost
            self.ideal += cost / self.rate
            if self.halves_after and now > self.halves_after:
                self.rate, self.halves_after = self.rate / 2, None
        kind = "requests" if self.overhead is None else "tokens"
        reset = f"{(self.capacity - self.left) / self.rate:.3f}s"
        told = {"limit": self.rate * 60, "remaining": int(self.left), "reset": reset} if self.tells == "headers" else {}
        return passes, {f"x-ratelimit-{part}-{kind}": str(value) for part, value in told.items()}


class FixedWindow:
    """Passes `rate` times `seconds` calls in each window, and then none until the next."""

    tells = None

    def __init__(self, rate, seconds):
        self.most, self.seconds, self.passed = rate * seconds, seconds, {}

    def admit(self, size, now):
        window = now // self.seconds
        passes = self.passed.setdefault(window, 0) < self.most
        self.passed[window] += passes
        self.ideal = (sum(self.passed.values()) / self.most - 1) * self.seconds
        return passes, {}


class Overloaded:
    """Refuses a share of all calls, however slowly they come."""

    tells = None

    def __init__(self, share, unhindered_rate):
        self.share, self.rate, self.random, self.ideal = share, unhindered_rate, random.Random(0), 0

    def admit(self, size, now):
        passes = self.random.random() > self.share
        self.ideal += passes / self.rate
        return passes, {}


class Simulation:
    """`reached` is the share of the limit that the job used, and `refusals` is for each row."""

    def __init__(self, server, rows, concurrency=16, processes=1, latency=0.2, round_trip=0.005, sizes=(50,), seed=0):
        self.server, self.latency, self.round_trip, self.random = server, latency, round_trip, random.Random(seed)
        self.events, self.order, self.refused, self.last_passed = [], itertools.count(), 0, 0
        for number in range(processes):
            process = Process(self, [self.random.choice(sizes) for _ in range(rows // processes)])
            for thread in range(concurrency):
                self.at(number * 0.07 + thread * 0.0005, process.next_row)
        while self.events:
            now, _, action, arguments = heapq.heappop(self.events)
            action(now, *arguments)
        self.reached, self.refusals = server.ideal / self.last_passed, self.refused / rows

    def at(self, when, action, *arguments):
        heapq.heappush(self.events, (when, next(self.order), action, arguments))


class Process:
    def __init__(self, world, rows):
        self.world, self.rows, self.throttle, self.line, self.timer = world, rows, Throttle(), deque(), 0

    def next_row(self, now):
        if self.rows:
            self.line.append(self.rows.pop())
            self.send(now)

    def retry(self, now, size):
        self.line.appendleft(size)
        self.send(now)

    def send(self, now, timer=None):
        world = self.world
        while self.line and timer in (None, self.timer):
            if (ready := self.throttle.ready_at(self.line[0])) > now:
                self.timer += 1
                return world.at(ready + world.random.random() * 0.001, self.send, self.timer)
            sent = self.throttle.send(self.line.popleft(), now)
            world.at(now + world.round_trip * world.random.uniform(0.4, 0.6), self.arrive, sent)

    def arrive(self, now, sent):
        world = self.world
        passes, headers = world.server.admit(sent.size, now)
        if passes:
            world.last_passed = now
            world.at(now + world.latency * world.random.uniform(0.8, 1.2), self.answered, sent, headers)
        else:
            world.refused += 1
            world.at(now + world.round_trip / 2, self.refused, sent, headers)

    def answered(self, now, sent, headers):
        self.throttle.read(sent, read_limits(headers))
        self.next_row(now)

    def refused(self, now, sent, headers):
        wait = 1 if self.world.server.tells == "seconds" else None
        self.throttle.refuse(sent, now, wait)
        self.throttle.read(sent, read_limits(headers))
        self.world.at(now + (wait or 0), self.retry, sent.size)
