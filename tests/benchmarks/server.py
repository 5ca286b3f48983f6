"""The model server for one `Work`, run as a process of its own. It refuses a request that leaves work out."""

import asyncio
import json
import ssl
import sys
from contextlib import suppress

from tests.benchmarks.frames import refusal
from tests.benchmarks.scripts import WrongRequestError, script_for
from tests.benchmarks.work import Work


def content_length(head):
    return int(head.lower().partition(b"content-length:")[2].partition(b"\r\n")[0])


def tls_context(key_and_certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(key_and_certificate)
    return context


class Server:
    def __init__(self, work):
        self._work = work
        self._script = script_for(work)
        self._waiting = []

    async def serve(self, reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                request = json.loads(await reader.readexactly(content_length(head)))
                try:
                    frames = self._script(head.split()[1].decode(), request)
                except WrongRequestError as error:
                    writer.write(refusal(400, str(error)))
                    continue
                if self._work.gap:
                    await self._drip(writer, frames)
                else:
                    writer.write(b"".join(frames))
        writer.close()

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


async def main(work, key_and_certificate):
    tls = tls_context(key_and_certificate) if work.tls else None
    listener = await asyncio.start_server(Server(work).serve, "127.0.0.1", 0, ssl=tls, backlog=4096, limit=2**22)
    url = f"{'https' if tls else 'http'}://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1"
    print(json.dumps(url), flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(Work.load(sys.argv[1]), sys.argv[2]))
