import json
import os

import requests

from tests.benchmarks.clients.by_hand import tool_loop
from tests.benchmarks.work import API_KEY


def make_session(url, work):
    session = requests.Session()
    session.trust_env = False
    session.verify = os.environ.get("SSL_CERT_FILE", True)
    session.headers["Authorization"] = f"Bearer {API_KEY}"
    session.mount(url, requests.adapters.HTTPAdapter(pool_maxsize=work.streams))
    return session


def completer(url, work):
    session = make_session(url, work)

    def complete(body):
        texts, calls = [], {}
        with session.post(f"{url}/chat/completions", json=body, stream=True) as response:
            response.raise_for_status()
            for line in response.iter_lines(65536):
                if not line.startswith(b"data: {"):
                    continue
                for choice in json.loads(line[6:].decode())["choices"]:
                    if text := choice["delta"].get("content"):
                        texts.append(text)
                    for part in choice["delta"].get("tool_calls", ()):
                        call = calls.setdefault(part["index"], [part.get("id"), part["function"].get("name"), ""])
                        call[2] += part["function"]["arguments"]
        return "".join(texts), calls

    def complete_whole(body):
        message = session.post(f"{url}/chat/completions", json=body).json()["choices"][0]["message"]
        calls = enumerate(message.get("tool_calls", ()))
        return message["content"], {i: [c["id"], c["function"]["name"], c["function"]["arguments"]] for i, c in calls}

    return complete if work.streamed else complete_whole


def build(url, work):
    return tool_loop(work, completer(url, work))
