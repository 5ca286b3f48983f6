"""How often each library gets a small real model to the right answer, and how often it calls a wrong one a success.

python -m tests.benchmarks.accuracy ollama http://127.0.0.1:11434 --results accuracy.jsonl

The server must have a model named "local". Tasks that the results file already holds are not run again.
"""

import argparse
import json
import os
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import requests

from tests.benchmarks.accuracy.clients import CLIENTS
from tests.benchmarks.accuracy.tasks import REPORTED, TUNING

MOST_CALLS = 8  # no task needs more than two, and a limit in seconds would depend on the machine


class Relay(BaseHTTPRequestHandler):
    """Passes requests on to the server, counts them, and ends a task that loops."""

    def do_POST(self):
        body, status, kind = self.rfile.read(int(self.headers["Content-Length"])), 400, "application/json"
        self.server.calls += 1
        if self.server.calls > MOST_CALLS:
            content = b'{"error": {"message": "This task has used all its calls."}}'
        else:
            answer = requests.post(self.server.target + self.path, body, headers={"Content-Type": kind}, timeout=600)
            status, kind, content = answer.status_code, answer.headers["Content-Type"], answer.content
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass


def attempt(client, server, relay, task):
    relay.calls = 0
    try:
        answer = CLIENTS[client](server, f"http://127.0.0.1:{relay.server_port}", task)
    except ImportError:
        raise
    except Exception as error:
        return "error", repr(error)
    return "right" if task.is_right(answer) else "wrong" if answer is not None else "error", repr(answer)


def table(rows):
    kinds = list(dict.fromkeys(row["kind"] for row in rows))
    columns = ["Library", "Right", "Wrong, as a success", "Reported failure", "Calls", *(f"Right: {k}" for k in kinds)]
    print("|", " | ".join(columns), "|")
    print("|---" * (5 + len(kinds)) + "|")
    for client in dict.fromkeys(row["client"] for row in rows):
        own = [row for row in rows if row["client"] == client]
        outcomes, totals = Counter(row["outcome"] for row in own), Counter(row["kind"] for row in own)
        right = Counter(row["kind"] for row in own if row["outcome"] == "right")
        shares = [f"{outcomes[name]} ({outcomes[name] / len(own):.0%})" for name in ("right", "wrong", "error")]
        print(
            "|",
            " | ".join(
                [
                    client,
                    *shares,
                    str(sum(row["calls"] for row in own)),
                    *(f"{right[kind]} of {totals[kind]}" for kind in kinds),
                ]
            ),
            "|",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("server", choices=["ollama", "llama.cpp"])
    parser.add_argument("url")
    parser.add_argument("--results", type=Path, required=True, help="a file of JSON lines, which is added to")
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--tuning", action="store_true", help="run the tasks that are not reported")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="begin no task after this long")
    options = parser.parse_args()
    os.environ.update(LANGSMITH_TRACING="false", NO_PROXY="127.0.0.1,localhost")
    options.results.touch()
    rows = [json.loads(line) for line in options.results.read_text().splitlines()]
    done, until = {(row["client"], row["task"]) for row in rows}, time.monotonic() + options.seconds
    relay = HTTPServer(("127.0.0.1", 0), Relay)
    relay.target = options.url.rstrip("/")
    threading.Thread(target=relay.serve_forever, daemon=True).start()
    for client in options.clients:
        for number, task in enumerate(TUNING if options.tuning else REPORTED):
            if (client, number) not in done and time.monotonic() < until:
                outcome, answer = attempt(client, options.server, relay, task)
                rows.append({"client": client, "task": number, "kind": task.kind, "outcome": outcome, "answer": answer})
                rows[-1]["calls"] = min(relay.calls, MOST_CALLS)
                with options.results.open("a") as file:
                    print(json.dumps(rows[-1]), file=file)
    table(rows)


if __name__ == "__main__":
    main()
