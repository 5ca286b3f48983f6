"""Loopback peers for the phases before a model server's own: a certificate, a mute listener and a proxy."""

import contextlib
import queue
import select
import socket
import ssl
import threading

import trustme

from tests.support import PATIENCE, in_thread


def certificates(folder, host="127.0.0.1"):
    """A server's TLS context, and the path of the CA bundle that trusts it."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(host).configure_cert(context)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    return context, str(folder / "ca.pem")


def has_ended(connection):
    """Read to the end of what the client sent; True if the client then closed."""
    connection.settimeout(PATIENCE)
    with connection, contextlib.suppress(ConnectionResetError):
        while connection.recv(1 << 20):
            pass
    return True


@contextlib.contextmanager
def full_backlog():
    """The port of a listener to which a further connect hangs."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        for _ in range(4):
            filler = stack.enter_context(socket.socket())
            filler.setblocking(False)
            filler.connect_ex(listener.getsockname())
        yield listener.getsockname()[1]


class Proxy:
    """Tunnels or forwards to the one port that it is given."""

    def __init__(self, target_url, tls=None):
        self.target, self.tls = ("127.0.0.1", int(target_url.rpartition(":")[2])), tls
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.listener.getsockname()[1]}"
        self.heads = queue.SimpleQueue()
        in_thread(self.accept)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self.relay, args=[self.listener.accept()[0]], daemon=True).start()

    def relay(self, plain):
        with contextlib.suppress(OSError), plain, socket.create_connection(self.target) as upstream:
            client = self.tls.wrap_socket(plain, server_side=True) if self.tls else plain
            with client:
                head = client.recv(65536)
                self.heads.put(head)
                if head.startswith(b"\x05"):  # SOCKS5, with no login
                    client.sendall(b"\x05\x00")
                    client.recv(65536)
                    client.sendall(b"\x05\x00\x00\x01" + bytes(6))
                elif head.startswith(b"CONNECT"):
                    client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    upstream.sendall(head)
                other = {client: upstream, upstream: client}
                while True:
                    for ready in select.select(list(other), [], [])[0]:
                        if not (data := ready.recv(65536)):
                            return
                        other[ready].sendall(data)
