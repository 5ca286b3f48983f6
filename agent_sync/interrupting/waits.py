"""How each blocking call is made inside a block. `patches.py` says which call gets which of these.

Each function takes the `Wait`, the original function, and that function's own arguments.
"""

from __future__ import annotations

import os
import selectors
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from math import inf
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from agent_sync.cancellation.token import CancellationToken, call_on_worker
from agent_sync.errors import AbortError, is_interrupt
from agent_sync.interrupting.blocks import (
    CLEAN_UP_SECONDS,
    Bell,
    Block,
    Interrupted,
    Wait,
    current_wait,
    inside,
    shield,
)
from agent_sync.interrupting.processes import kill_tree, marked
from agent_sync.transport.line import hang_up

Original = Callable[..., Any]

_marks: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # for each Popen that began in a block


# Sleeps and threads


def sleep(wait: Wait, original: Original, /, seconds: float) -> None:
    wait.check()
    if seconds <= 0 or original.__module__ not in ("time", "gevent.hub"):  # a test's fake must stay in charge
        return original(seconds)  # type: ignore[no-any-return]
    bell = Bell()
    wait.during(partial(bell.wait, seconds), bell.release)
    wait.check()


def wait_on_condition(wait: Wait, original: Original, condition: Any, /, timeout: float | None = None) -> Any:
    """Events, queues, semaphores, barriers and futures all wait here."""
    if (timeout is not None and timeout <= 0) or not condition._is_owned():
        return original(condition, timeout)
    wait.check()
    bell = Bell()
    condition._waiters.append(bell)
    saved = condition._release_save()
    try:
        wait.during(partial(bell.wait, timeout), bell.release)
    finally:
        condition._acquire_restore(saved)
        if not (was_notified := bell not in condition._waiters):
            condition._waiters.remove(bell)
    if not was_notified:  # raising would lose the notice, which another waiter could have had
        wait.check()
    return was_notified


def join_thread(wait: Wait, original: Original, thread: Any, /, timeout: float | None = None) -> None:
    original(thread, 0)
    if thread.is_alive():
        wait.in_slices(lambda seconds: original(thread, seconds) or not thread.is_alive(), timeout)


def get_from_inbox(wait: Wait, original: Original, inbox: Any, /, until: float = inf) -> Any:
    """Our own waits: for a token, or for a run that began elsewhere."""
    if not inbox.items:
        wait.in_slices(inbox.has_item_within, until - monotonic())
    return original(inbox, until)


def submit(wait: Wait, original: Original, pool: Any, function: Original, /, *args: Any, **options: Any) -> Any:
    return original(pool, _run_inside, wait.blocks, partial(function, *args, **options))


def _run_inside(blocks: list[Block], task: Callable[[], Any]) -> Any:
    try:
        with inside(blocks):
            if wait := current_wait():
                wait.check()
            return task()
    except Interrupted as error:  # the future may be read outside the block
        raise AbortError(
            next((each.token.reason for each in blocks if each.is_stopped), None) or "cancelled"
        ) from error


def result_of_future(wait: Wait, original: Original, /, *args: Any, **options: Any) -> Any:
    try:
        return original(*args, **options)
    except AbortError:
        wait.check()
        raise


def leave_pool(wait: Wait, original: Original, pool: Any, kind: Any, /, *details: Any) -> Any:
    """Ctrl-C reaches only the main thread, which would now wait for every task."""
    if kind is KeyboardInterrupt:
        wait.innermost.token.cancel("interrupted")
    return original(pool, kind, *details)


# Sockets


def look_up(wait: Wait, original: Original, /, *args: Any, **options: Any) -> Any:
    """A name lookup cannot be ended, so it is left behind on a worker."""
    wait.check()
    with suppress(RuntimeError):  # out of threads
        return call_on_worker(partial(original, *args, **options), CancellationToken())
    return original(*args, **options)


def select_files(wait: Wait, original: Original, r: Any, w: Any, x: Any, timeout: float | None = None, /) -> Any:
    if timeout is not None and timeout <= 0:
        return original(r, w, x, timeout)
    files = list(r), list(w), list(x)
    return wait.in_slices(lambda seconds: any(ready := original(*files, seconds)) and ready, timeout) or ([], [], [])


def select(wait: Wait, original: Original, selector: Any, /, timeout: float | None = None) -> Any:
    """`asyncio.run` and `Popen.communicate` wait here."""
    if timeout is not None and timeout <= 0:
        return original(selector, timeout)
    return wait.in_slices(partial(original, selector), timeout)


def write(wait: Wait, original: Original, sock: Any, /, *args: Any, **options: Any) -> Any:
    """Connect, shake hands or send. From then on the block is in an exchange, which a stop must hang up."""
    if sock.gettimeout() == 0 or _is_multiplexed(sock):  # a lost HTTP/2 frame would spoil the others' requests
        return original(sock, *args, **options)
    if not wait.has_written_to(sock):
        wait.check()
    if sock.type != socket.SOCK_STREAM:
        return original(sock, *args, **options)
    wait.innermost.written_to.add(sock)
    return _hanging_up(wait, sock, partial(original, sock, *args, **options))


def read(wait: Wait, original: Original, sock: Any, /, *args: Any, **options: Any) -> Any:
    """Receive or accept. A socket that the block only listens to may have other users, and is left open."""
    call = partial(original, sock, *args, **options)
    if (timeout := sock.gettimeout()) == 0 or _is_told_not_to_wait(original, args, options):
        return call()
    is_tls = hasattr(sock, "pending") and original.__name__ == "read"
    # Under TLS a readable socket may hold no data, so polling is the last resort there.
    if (is_tls or wait.has_written_to(sock)) and not _is_multiplexed(sock):
        return _hanging_up(wait, sock, call)
    if not (is_tls and sock.pending()) and not wait.in_slices(partial(_is_readable, sock), timeout):
        raise TimeoutError("timed out")
    return call()


def _hanging_up(wait: Wait, sock: Any, call: Callable[[], Any]) -> Any:
    """Left open, the connection would give this request's answer to its next user."""
    try:
        wait.check()
        outcome = wait.during(call, partial(_hang_up, sock))
        wait.check()
    except Interrupted:
        _hang_up(sock)
        raise
    return outcome


def _hang_up(connection: Any) -> None:
    with suppress(OSError):  # it is closed
        hang_up(socket.dup(connection.fileno()))


@shield
def _is_readable(sock: Any, seconds: float) -> bool:
    if sock.fileno() < 0:
        return True  # the call itself says that it is closed
    with selectors.DefaultSelector() as selector:
        selector.register(sock, selectors.EVENT_READ)
        return bool(selector.select(seconds))


def _is_told_not_to_wait(original: Original, args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    flags = {"recv": args[1:], "recvfrom": args[1:], "read": ()}.get(original.__name__, args[2:])
    return bool((flags[0] if flags else options.get("flags", 0)) & getattr(socket, "MSG_DONTWAIT", 0))


def _is_multiplexed(sock: Any) -> bool:
    if hasattr(sock, "selected_alpn_protocol"):
        return bool(sock.selected_alpn_protocol() == "h2")
    callers = islice(traceback.walk_stack(sys._getframe(2)), 4)  # without TLS, only the caller knows
    return any(frame.f_globals.get("__name__", "").endswith(".http2") for frame, _ in callers)


# Processes


def start_process(wait: Wait, original: Original, process: Any, /, *args: Any, **options: Any) -> None:
    wait.check()
    if len(args) <= 10:  # the eleventh is `env`
        options["env"], _marks[process] = marked(options.get("env"))
    original(process, *args, **options)
    for block in wait.blocks:
        for child in list(block.kills):
            if child.returncode is not None:  # a command that has ended may leave a server behind on purpose
                block.kills.pop(child, None)
        block.kills[process] = lambda: process.returncode is None and _kill_process(process)
        block.kill_children()  # the cancel may have come while it was starting


def wait_for_process(wait: Wait, original: Original, process: Any, /, *args: Any, **options: Any) -> Any:
    if process.returncode is not None:
        return original(process, *args, **options)
    try:
        outcome = wait.during(partial(original, process, *args, **options), partial(_kill_process, process))
        wait.check()
    except BaseException as error:
        if is_interrupt(error):
            _kill_process(process)
        raise
    return outcome


def _kill_process(process: Any) -> bool:
    return kill_tree(process.pid if process.poll() is None else None, _marks.pop(process, None))


def join_process(wait: Wait, original: Original, process: Any, /, timeout: float | None = None) -> None:
    try:
        wait.in_slices(lambda seconds: original(process, seconds) or not process.is_alive(), timeout)
    except BaseException as error:
        if is_interrupt(error) and process.is_alive():
            kill_tree(process.pid)
        raise


def leave_process_pool(wait: Wait, original: Original, pool: Any, kind: Any, /, *details: Any) -> Any:
    """The pool ends here, so nobody else is waiting for its workers."""
    if kind in (Interrupted, KeyboardInterrupt):
        for worker in list((pool._processes or {}).values()):
            if worker.is_alive():
                kill_tree(worker.pid)
    return original(pool, kind, *details)


def receive_from_process(wait: Wait, original: Original, pipe: Any, /, *args: Any, **options: Any) -> Any:
    """A `multiprocessing` pipe or queue. Its `poll` waits in a selector, so no message is cut in the middle."""
    pipe.poll(None)
    return original(pipe, *args, **options)


def system(wait: Wait, original: Original, /, command: Any) -> int:
    code = subprocess.call(command, shell=True)
    return code if os.name == "nt" else -code if code < 0 else code << 8  # as a wait status


# Databases. The query is cancelled on the server, so the connection can be used again.


def query(connection_of: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that runs a query. `connection_of` is given its arguments, and finds the driver's connection."""

    def run(wait: Wait, original: Original, /, *args: Any, **options: Any) -> Any:
        if not (cancel := _canceller(connection_of(*args))):
            return original(*args, **options)
        wait.check()
        return wait.during(partial(_run_whole, original, *args, **options), cancel, stop_is_slow=True)

    return run


@shield
def _run_whole(original: Original, /, *args: Any, **options: Any) -> Any:
    """A driver that is interrupted in its own waits leaves its connection busy."""
    return original(*args, **options)


def sqlalchemy_query(cursor_of: Callable[..., Any]) -> Callable[..., Any]:
    """As `query`. SQLAlchemy drops a connection after an interrupt, and with it an in-memory database."""

    def find(*args: Any) -> Any:
        _keep_sqlalchemy_connections()
        return getattr(cursor_of(*args), "connection", None)

    return query(find)


@cache
def _keep_sqlalchemy_connections() -> None:
    from sqlalchemy import Engine, event

    @event.listens_for(Engine, "handle_error")
    def keep(context: Any) -> None:
        if isinstance(context.original_exception, Interrupted) and context.connection is not None:
            connection = context.connection.connection.dbapi_connection
            context.is_disconnect = not _canceller(connection) or bool(getattr(connection, "closed", False))


def _canceller(connection: Any) -> Callable[[], object] | None:
    if _is_connection_of("sqlite3", "Connection", connection):
        return connection.interrupt  # type: ignore[no-any-return]
    if _is_connection_of("psycopg", "Connection", connection) or _is_connection_of(
        "psycopg2.extensions", "connection", connection
    ):
        return _PostgresCancel(connection)
    return None


def _is_connection_of(module: str, name: str, connection: Any) -> bool:
    return isinstance(connection, getattr(sys.modules.get(module), name, ()))


class _PostgresCancel:
    """Asks the server to cancel, and hangs up if that has had no effect for a while."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._gives_up_at = inf

    def __call__(self) -> None:
        connection = self._connection
        self._gives_up_at = min(self._gives_up_at, monotonic() + CLEAN_UP_SECONDS)
        with suppress(Exception):  # the driver's own errors: closed, or the server cannot be reached
            if monotonic() >= self._gives_up_at:
                _hang_up(connection)
            elif hasattr(connection, "cancel_safe"):
                connection.cancel_safe(timeout=CLEAN_UP_SECONDS)
            else:
                connection.cancel()


def wait_for_pooled_connection(wait: Wait, original: Original, client: Any, /, *args: Any, **options: Any) -> Any:
    """psycopg_pool would hand a connection to a client that has left, and lose it."""
    try:
        return original(client, *args, **options)
    except Interrupted:
        if client.fail(AbortError()) or not client.conn:
            raise
        return client.conn
