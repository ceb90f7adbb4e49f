"""The rank's end of the probe channel, a socket that only the launcher shares.

One thread answers the launcher while the script runs, even while it is inside a collective.
Once the launcher has gone, and in a forked child, sending does nothing and nothing waits.
"""

from __future__ import annotations

import _thread
import contextlib
import itertools
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

from distdebug.model import wire

_LAST_ANSWER_SECONDS = 10.0
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # the script may have stopped ignoring it

Answer = Callable[[wire.Message], wire.Message | None]  # None if another thread will reply

setup: wire.RankSetup | None = None  # None outside a rank, forked children included

_socket: socket.socket | None = None
_decoder = wire.Decoder()
_inbox: list[wire.Message] = []
_sending = threading.RLock()
_answering = threading.Lock()
_is_exiting = False
_ids = itertools.count()
_questions: dict[int, tuple[threading.Event, wire.Message]] = {}


def connect(connection: socket.socket) -> wire.RankSetup | None:
    """None if the launcher hangs up."""
    global _socket, setup
    _socket = connection
    first = _receive()
    if first is None:
        _forget()
        return None
    setup = wire.RankSetup(*first["setup"])
    os.register_at_fork(after_in_child=_forget)
    return setup


def serve(answer: Answer, on_loss: Callable[[], None]) -> None:
    # Not a threading.Thread: scripts that join every thread that they find would wait for it.
    _thread.start_new_thread(_serve, (answer, on_loss))


@contextlib.contextmanager
def in_torch() -> Iterator[bool]:
    """For the channel's thread. Gives whether it may still enter torch."""
    with _answering:
        yield not _is_exiting


def hang_up() -> None:
    if (connection := _socket) is not None:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def stop_answering() -> None:
    """A thread that is inside torch when the interpreter shuts down aborts the process."""
    global _is_exiting
    _is_exiting = True
    if setup is not None and _answering.acquire(timeout=_LAST_ANSWER_SECONDS):
        _answering.release()


def send(kind: str, **fields: Any) -> None:
    if (connection := _socket) is not None:
        try:
            with _sending:
                connection.sendall(wire.encode(kind, **fields), _NO_SIGPIPE)
        except OSError:
            hang_up()  # half a message may have gone


def ask(kind: str, **fields: Any) -> wire.Message:
    """Wait for the launcher's reply, which is empty if the launcher has gone."""
    number, answered = next(_ids), threading.Event()
    reply: wire.Message = {}
    _questions[number] = (answered, reply)
    try:
        if _socket is not None:
            send(kind, id=number, **fields)
            answered.wait()
    finally:
        _questions.pop(number, None)
    return reply


def notice(text: str) -> None:
    """Tell the user, once for the whole job however many ranks say the same."""
    send("notice", text=text)


@contextlib.contextmanager
def degrading(purpose: str) -> Iterator[None]:
    """Turn a fault of ours, usually a private name that has moved, into one warning."""
    try:
        yield
    except Exception as error:
        notice(f"warning: cannot {purpose} here ({type(error).__name__}: {error}); going on")


def hide_from_debugger(thread: threading.Thread) -> None:
    vars(thread).update(is_pydev_daemon_thread=True, pydev_do_not_trace=True)


def _receive() -> wire.Message | None:
    while not _inbox:
        try:
            data = _socket.recv(65536) if _socket else b""
            _inbox.extend(_decoder.feed(data))
        except (OSError, wire.WireError):
            return None
        if not data:
            return None
    return _inbox.pop(0)


def _serve(answer: Answer, on_loss: Callable[[], None]) -> None:
    global _socket
    # The script's signals must interrupt its main thread, not this one.
    signal.pthread_sigmask(
        signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGURG}
    )
    while (message := _receive()) is not None:
        if "debug" in message:
            hide_from_debugger(threading.current_thread())
        if message["kind"] == "reply":
            if question := _questions.get(message["id"]):
                question[1].update(message)
                question[0].set()
            continue
        reply: wire.Message | None = {}
        with _answering, degrading(f"answer the launcher's {message['kind']} request"):
            reply = {} if _is_exiting else answer(message)
        if "id" in message and reply is not None:
            send("reply", id=message["id"], **reply)
    hang_up()
    _socket = None
    for answered, _ in list(_questions.values()):
        answered.set()
    on_loss()


def _forget() -> None:
    """A forked child may become a rank itself, and another thread may have held a lock."""
    global _socket, setup, _decoder, _sending, _answering
    if _socket is not None:
        with contextlib.suppress(OSError):
            _socket.close()
    _socket = setup = None
    _decoder, _sending, _answering = wire.Decoder(), threading.RLock(), threading.Lock()
    _inbox.clear()
    _questions.clear()
