"""A tour with no key or network: the model's words are scripted; the sockets, the loop and the Stop are real."""

from __future__ import annotations

import re
import sys
import threading
import time
from contextlib import redirect_stderr

from agent_sync import Agent, CancellationToken, Message
from agent_sync.cli.output import Printer
from agent_sync.testing import ReceivedRequest, Reply, ScriptedServer, call, say

_STORY = "The warehouse began as a single shelf behind a bicycle shop, and it grew a little every year. " * 50
_STOP_AFTER = 0.7


def stock(sku: str) -> int:
    """Units of a product in the warehouse."""
    return {"A-17": 42}.get(sku, 0)


def tour() -> int:
    """Show a tool call, a streamed answer, a Stop, and the turn after it."""
    with ScriptedServer(call("stock", sku="A-17")) as server:
        print(f"This tour runs on a scripted server at {server.url}, not on a real model.")
        agent = Agent(server.model(), tools=[stock])

        def ask(prompt: str, history: list[Message], token: CancellationToken | None = None) -> list[Message]:
            print(f"\nyou> {prompt}", flush=True)
            with redirect_stderr(sys.stdout):  # the notes are part of the show
                result = Printer(sys.stdout).show(agent.stream(prompt, history=history, cancellation_token=token))
            if result.cancelled:
                print("[stopped]")
            return result.messages

        server.script(_drip("Yes, there are 42 units of A-17."), _drip(_STORY), _recall)
        history = ask("Is A-17 in stock?", [])

        token, stopped_at = CancellationToken(), []

        def stop() -> None:
            server.wait_for_request(3)
            time.sleep(_STOP_AFTER)
            stopped_at.append(time.monotonic())
            token.cancel()

        threading.Thread(target=stop, daemon=True).start()
        history = ask("Tell me the warehouse's whole story.", history, token)
        story = server.requests[-1]
        if stopped_at and story.hung_up.wait(5) and story.hung_up_at:
            delay = (story.hung_up_at - stopped_at[0]) * 1000
            print(f"(Stop came from another thread. The server saw the hang-up {delay:.1f} ms later.)")

        ask("Where did you get to?", history)
    print("\nTo chat with a real model: agent-sync openai:gpt-5-mini (or a base URL; see --help)")
    return 0


def _drip(text: str) -> Reply:
    return say(*re.findall(r"\s*\S+", text), gap=0.05)


def _recall(request: ReceivedRequest) -> Reply:
    kept = [message["content"] for message in request.body["messages"] if message["role"] == "assistant"][-1]
    return _drip(f'The history that you sent shows me stopping at "...{" ".join(kept.split()[-4:])}".')
