"""The rank's end of the probe channel, an inherited socket that only the launcher shares.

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
import time
from collections.abc import Callable, Iterator
from typing import Any

from distdebug.model import wire

_LAST_ANSWER_SECONDS = 10.0

setup: wire.RankSetup | None = None  # None outside a rank, forked children included

_socket: socket.socket | None = None
_decoder = wire.Decoder()
_inbox: list[wire.Message] = []
_sending = threading.RLock()
_answering = threading.Lock()
_is_exiting = False
_ids = itertools.count()
_questions: dict[int, tuple[threading.Event, wire.Message]] = {}


def connect(descriptor: int) -> wire.RankSetup:
    global _socket, setup
    os.set_inheritable(descriptor, False)
    _socket = socket.socket(fileno=descriptor)
    first = _receive()
    if first is None:
        raise SystemExit(1)
    setup = wire.RankSetup(*first["setup"])
    os.register_at_fork(after_in_child=_forget)
    return setup


def serve(answer: Callable[[wire.Message], wire.Message]) -> None:
    # Not a threading.Thread: scripts that join every thread that they find would wait for it.
    _thread.start_new_thread(_serve, (answer, os.getppid()))


def stop_answering() -> None:
    """A thread that is inside torch when the interpreter shuts down aborts the process."""
    global _is_exiting
    _is_exiting = True
    if _socket is not None and _answering.acquire(timeout=_LAST_ANSWER_SECONDS):
        _answering.release()


def send(kind: str, **fields: Any) -> None:
    if (connection := _socket) is not None:
        with _sending, contextlib.suppress(OSError):
            connection.sendall(wire.encode(kind, **fields))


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
        del _questions[number]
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
        except OSError:
            return None
        if not data:
            return None
        _inbox.extend(_decoder.feed(data))
    return _inbox.pop(0)


def _serve(answer: Callable[[wire.Message], wire.Message], guardian: int) -> None:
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
        reply: wire.Message = {}
        with _answering, degrading(f"answer the launcher's {message['kind']} request"):
            reply = {} if _is_exiting else answer(message)
        if "id" in message:
            send("reply", id=message["id"], **reply)
    _socket = None
    for answered, _ in list(_questions.values()):
        answered.set()
    # The guardian ends the job now. If it was killed as well, only we are left to do so.
    while os.getppid() == guardian:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


def _forget() -> None:
    global _socket, setup
    if _socket is not None:
        with contextlib.suppress(OSError):
            _socket.close()
    _socket = setup = None
