"""A Chat Completions server for one `Work`, run as a process of its own. It refuses a request that leaves work out."""

import asyncio
import base64
import json
import ssl
import sys
from contextlib import suppress

from tests.benchmarks.work import IMAGE_TYPE, INSTRUCTIONS, MODEL, Work

_HEAD = (
    b"HTTP/1.1 200 OK\r\nDate: Thu, 01 Jan 2026 00:00:00 GMT\r\nContent-Type: text/event-stream; charset=utf-8\r\n"
    b"Transfer-Encoding: chunked\r\nConnection: keep-alive\r\nCache-Control: no-cache\r\n"
    b"X-Request-Id: req_5f2c1d0e9b8a47c6\r\n\r\n"
)


def _frame(data):
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def _payload(kind, turn, choices, usage):
    payload = {
        "id": f"chatcmpl-B9MHDbslfkBeAs8l4bebGdFOJ{turn:04}",
        "object": kind,
        "created": 1767225600,
        "model": MODEL,
        "service_tier": "default",
        "system_fingerprint": "fp_44709d6fcb",
        "choices": choices,
        "usage": usage,
    }
    return json.dumps(payload, ensure_ascii=False, separators=(",", ":"))


def _event(turn, choices, usage=None):
    return _frame(_payload("chat.completion.chunk", turn, choices, usage))


def _usage(tokens):
    return {"prompt_tokens": 50, "completion_tokens": tokens, "total_tokens": 50 + tokens}


def _delta_frame(delta, turn=0, finish=None):
    """One event in one HTTP chunk, with the fields that OpenAI sends."""
    return _event(turn, [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}])


def response_frames(deltas, turn=0, finish="stop"):
    """A whole response: its opening, a frame for each delta, and its ending."""
    opening = _HEAD + _delta_frame({"role": "assistant", "content": "", "refusal": None}, turn)
    ending = _delta_frame({}, turn, finish) + _event(turn, [], _usage(len(deltas))) + _frame("[DONE]") + b"0\r\n\r\n"
    return [opening, *(_delta_frame(delta, turn) for delta in deltas), ending]


def refusal(status, message, headers=""):
    """An error response. Each of `headers` ends with a line break."""
    return _json_response(f"{status} Refused", json.dumps({"error": {"message": message}}), headers)


def _whole_response(work):
    message = {"role": "assistant", "content": work.answer(), "refusal": None}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
    return _json_response("200 OK", _payload("chat.completion", 0, [choice], _usage(work.deltas)))


def _json_response(status, body, headers=""):
    head = f"HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {len(body.encode())}\r\n{headers}"
    return f"{head}\r\n{body}".encode()


def content_length(head):
    return int(head.lower().partition(b"content-length:")[2].partition(b"\r\n")[0])


def tls_context(key_and_certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(key_and_certificate)
    return context


def _parts(message):
    """A message's role, then its texts and image URLs, however a client chose to spell them."""
    content = message.get("content") or []
    if isinstance(content, str):
        return [message["role"], content]
    return [message["role"], *(part.get("text") or part["image_url"]["url"] for part in content)]


class Server:
    def __init__(self, work):
        self._work = work
        self._waiting = []
        images = [f"data:{IMAGE_TYPE};base64,{base64.b64encode(image).decode()}" for image in work.images()]
        self._expected = [*map(_parts, work.history()), ["user", work.prompt(), *images]]
        self._responses = []
        functions = {function.__name__: function for function in work.functions()}
        for turn in range(work.turns - 1):
            name, arguments = work.tool_call(turn)
            self._expected += [["assistant"], ["tool", functions[name](**arguments)]]
            self._responses.append(response_frames(_call_deltas(turn, name, arguments), turn, "tool_calls"))
        self._responses.append(response_frames([{"content": word} for word in work.words(work.deltas)], work.turns))

    async def serve(self, reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                request = json.loads(await reader.readexactly(content_length(head)))
                turn = sum(message["role"] == "tool" for message in request["messages"])
                if fault := self._fault(request, turn):
                    writer.write(refusal(400, fault))
                elif not request.get("stream"):
                    writer.write(_whole_response(self._work))
                elif self._work.gap:
                    await self._drip(writer, self._responses[turn])
                else:
                    writer.write(b"".join(self._responses[turn]))
        writer.close()

    def _fault(self, request, turn):
        system, *messages = map(_parts, request["messages"])
        if self._work.streamed and not request.get("stream"):
            return "The request does not stream."
        if INSTRUCTIONS not in system[-1]:
            return "The instructions are missing."
        if len(request.get("tools") or ()) != self._work.tools:
            return "Some tools are missing."
        if messages != self._expected[: self._work.messages + 1 + 2 * turn]:
            return "The messages are not those expected."
        return None

    async def _drip(self, writer, frames):
        writer.write(frames[0])
        loop = asyncio.get_running_loop()
        due = await self._all_open(loop)
        for frame in frames[1:]:
            await asyncio.sleep(due - loop.time())
            writer.write(frame)
            due += self._work.gap

    def _all_open(self, loop):
        """Resolves, once every stream is open, to when this one begins. They are spread evenly over one gap."""
        self._waiting.append(mine := loop.create_future())
        if len(self._waiting) == self._work.streams:
            for index, future in enumerate(self._waiting):
                future.set_result(loop.time() + self._work.gap * index / self._work.streams)
            self._waiting.clear()
        return mine


def _call_deltas(turn, name, arguments):
    text = json.dumps(arguments)
    first = {"id": f"call_{turn:024}", "type": "function", "function": {"name": name, "arguments": ""}}
    rest = [{"function": {"arguments": text[start : start + 4]}} for start in range(0, len(text), 4)]
    return [{"tool_calls": [{"index": 0, **fragment}]} for fragment in (first, *rest)]


async def main(work, key_and_certificate):
    tls = tls_context(key_and_certificate) if work.tls else None
    listener = await asyncio.start_server(Server(work).serve, "127.0.0.1", 0, ssl=tls, backlog=4096, limit=2**22)
    url = f"{'https' if tls else 'http'}://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1"
    print(json.dumps(url), flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(Work.load(sys.argv[1]), sys.argv[2]))
