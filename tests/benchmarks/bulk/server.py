"""A rate-limited model server, as a process of its own. A request's model name is the JSON of its `Limit`.

Each line on standard input is such a name, and is answered with what happened under that limit.
"""

import asyncio
import json
import math
import random
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field

from tests.benchmarks.processes import allow_many_sockets
from tests.benchmarks.server import content_length

OUTPUT_TOKENS = 20


@dataclass
class Limit:
    """A token bucket that holds a second's worth. `tells` is "headers", "retry-after" or "nothing"."""

    name: str
    rate: float = math.inf
    kind: str = "requests"
    tells: str = "nothing"
    latency: float = 0.2
    halves_after: float = math.inf
    stalls: float = 0
    stall_seconds: float = 3
    seen: dict = field(default_factory=lambda: {"requests": 0, "passed": 0, "refused": 0, "hang_ups": []})

    def __post_init__(self):
        self.left = self.capacity = self.rate
        self.began = self.at = time.monotonic()
        self.ideal, self.random = -1.0, random.Random(0)

    def admit(self, tokens):
        """Whether the request passes, and the headers of its response."""
        self.seen["requests"] += 1
        if self.rate == math.inf:
            return True, {}
        now, cost = time.monotonic(), 1 if self.kind == "requests" else tokens
        self.left, self.at = min(self.capacity, self.left + (now - self.at) * self.rate), now
        passes = self.left >= cost
        self.seen["passed" if passes else "refused"] += 1
        if passes:
            self.left, self.ideal = self.left - cost, self.ideal + cost / self.rate
            self.seen["reached"] = self.ideal / max(now - self.began, 1e-3)
            if self.seen["passed"] == self.halves_after:
                self.rate /= 2
        if self.tells == "headers":
            reset = f"{math.ceil((self.capacity - self.left) / self.rate * 1000)}ms"
            told = {"limit": int(self.rate * 60), "remaining": int(self.left), "reset": reset}
            return passes, {f"x-ratelimit-{part}-{self.kind}": value for part, value in told.items()}
        return passes, {"retry-after": 1} if self.tells == "retry-after" and not passes else {}

    def delay(self):
        return (
            self.stall_seconds if self.random.random() < self.stalls else self.latency * self.random.uniform(0.8, 1.2)
        )


def response(status, body, headers, kind="application/json"):
    lines = [
        f"{name}: {value}" for name, value in {"content-type": kind, "content-length": len(body), **headers}.items()
    ]
    return "\r\n".join([f"HTTP/1.1 {status} X", *lines, "", body]).encode()


def answer(request, tokens, headers):
    message = {"role": "assistant", "content": request["messages"][-1]["content"].split()[0]}
    usage = {"prompt_tokens": tokens - OUTPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS, "total_tokens": tokens}
    common = {"id": "c", "created": 1, "model": "m", "usage": usage}
    if not request.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return response(200, json.dumps({**common, "object": "chat.completion", "choices": [choice]}), headers)
    chunk = {
        **common,
        "object": "chat.completion.chunk",
        "choices": [{"index": 0, "delta": message, "finish_reason": "stop"}],
    }
    return response(200, f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", headers, "text/event-stream")


limits = {}


async def serve(reader, writer):
    with suppress(OSError, asyncio.IncompleteReadError):
        while True:
            request = json.loads(await reader.readexactly(content_length(await reader.readuntil(b"\r\n\r\n"))))
            name = request["model"]
            limit = limits[name] = limits.get(name) or Limit(**json.loads(name))
            tokens = len(request["messages"][-1]["content"]) // 4 + OUTPUT_TOKENS
            passes, headers = limit.admit(tokens)
            if not passes:
                writer.write(response(429, '{"error": {"message": "Rate limit reached."}}', headers))
                continue
            if (delay := limit.delay()) and await hangs_up(reader, delay):
                limit.seen["hang_ups"].append(time.monotonic())
                break
            writer.write(answer(request, tokens, headers))
    writer.close()


async def hangs_up(reader, within):
    try:
        await asyncio.wait_for(reader.read(1), within)
    except asyncio.TimeoutError:
        return False
    except OSError:
        pass
    return True


async def main():
    allow_many_sockets()
    listener = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=4096)
    print(json.dumps(f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1"), flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        print(json.dumps(getattr(limits.get(json.loads(line)), "seen", None)), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
