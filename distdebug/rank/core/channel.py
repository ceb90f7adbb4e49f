"""The rank's end of the probe channel, a private socket to the launcher.

One thread answers the launcher while the script runs, even while the script is in a collective.
Once the launcher has gone, and in a forked child, sending does nothing and nothing waits.
"""

from __future__ import annotations

import _thread
import contextlib
import errno
import itertools
import os
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from distdebug.model import wire
from distdebug.model.decoding import decode
from distdebug.model.messages import to_rank, to_worker
from distdebug.model.messages.answers import Proceed
from distdebug.model.messages.from_rank import Notice
from distdebug.model.rank_setup import RankSetup
from distdebug.model.wire import Json, Message, Reply
from distdebug.rank.core import unobtrusive

T = TypeVar("T", bound=Message)

_LAST_ANSWER_SECONDS = 10.0
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # the script may have stopped ignoring SIGPIPE
_CLOSED_BY_SCRIPT = (
    b"distdebug: warning: the script has closed distdebug's file descriptors, so this rank can no "
    b"longer be debugged or watched for hangs\n"
)
_KINDS = [*wire.kinds_in(to_rank), *wire.kinds_in(to_worker)]

setup: RankSetup | None = None  # None outside a rank, forked children included
worker_of: RankSetup | None = None  # in a DataLoader worker that has a channel: its rank's setup
_socket: socket.socket | None = None
_decoder = wire.Decoder()
_inbox: list[Json] = []
_sending = threading.RLock()
_answering = threading.Lock()
_is_exiting = False
_ids = itertools.count()
_reported_faults: set[tuple[str, type]] = set()
# For each open question: the kinds of answer, an event, and a list to put the answer in.
_questions: dict[int, tuple[list[type], threading.Event, list[Any]]] = {}


def connect(connection: socket.socket, known: Any = None) -> RankSetup | None:
    """Read the setup from the launcher, unless its fields are `known`. None if it hangs up."""
    global _socket, setup
    _socket = connection
    if (first := {"fields": known} if known else _receive()) is None:
        _forget()
        return None
    setup = decode(RankSetup, first["fields"])
    os.register_at_fork(after_in_child=_forget)
    return setup


def connect_worker(connection: socket.socket, ranks_setup: RankSetup) -> None:
    global _socket, worker_of
    _socket, worker_of = connection, ranks_setup
    os.register_at_fork(after_in_child=_forget)


def serve(handle: Callable[[Message, Reply], None], on_loss: Callable[[], None]) -> None:
    # Not a threading.Thread: scripts that join every thread that they find would wait for it.
    with unobtrusive.signals_blocked():
        _thread.start_new_thread(_serve, (handle, on_loss))


def is_open() -> bool:
    return _socket is not None


@contextlib.contextmanager
def in_torch() -> Iterator[bool]:
    """Delay interpreter shutdown while this block uses torch. Yields False if that is too late."""
    with _answering:
        yield not _is_exiting


@contextlib.contextmanager
def quiet_descriptor() -> Iterator[int]:
    """The socket's descriptor, or -1. No thread is halfway through a message during the block."""
    with _sending:
        yield -1 if _socket is None else _socket.fileno()


def hang_up() -> None:
    if (connection := _socket) is not None:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def stop_answering() -> None:
    """Stop handling requests at exit: a thread inside torch at shutdown aborts the process."""
    global _is_exiting
    _is_exiting = True
    if setup is not None and _answering.acquire(timeout=_LAST_ANSWER_SECONDS):
        _answering.release()


def send(message: Message | None, **numbers: int) -> None:
    if (connection := _socket) is not None:
        try:
            with _sending:
                connection.sendall(wire.pack(message, **numbers), _NO_SIGPIPE)
        except OSError as error:
            _disconnect(error)  # half a message may have been sent, so the stream is unusable


def ask(question: Message, *kinds: type[T]) -> T | None:
    """Send a question and wait. Returns None for an empty answer, or if the launcher has gone."""
    number, answered = next(_ids), threading.Event()
    answers: list[T] = []
    _questions[number] = (list(kinds), answered, answers)
    try:
        if _socket is not None:
            send(question, id=number)
            answered.wait()
    finally:
        _questions.pop(number, None)
    return answers[0] if answers else None


def notice(text: str, topic: str = "") -> None:
    """Show the user a message, once for the whole job however many ranks send it."""
    send(Notice(text, topic))


@contextlib.contextmanager
def degrading(purpose: str) -> Iterator[None]:
    """Turn an exception in the block into one warning. The usual cause is a moved private name."""
    try:
        yield
    except Exception as error:
        warn_of_fault(purpose, error)


def warn_of_fault(purpose: str, error: Exception) -> None:
    """Warn once of distdebug's own error. Re-raise one that the script's signal handler raised."""
    handlers = [getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()]
    if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error
    if is_open() and (purpose, type(error)) not in _reported_faults:
        _reported_faults.add((purpose, type(error)))
        text = f"warning: cannot {purpose} here ({type(error).__name__}: {error}); going on"
        send(Notice(text, traceback="".join(traceback.format_exception(error))))


def hide_from_debugger(thread: threading.Thread) -> None:
    vars(thread).update(is_pydev_daemon_thread=True, pydev_do_not_trace=True)


def _receive() -> Json | None:
    while not _inbox:
        try:
            data = _socket.recv(65536) if _socket else b""
            _inbox.extend(_decoder.feed(data))
        except (OSError, wire.WireError) as error:
            _disconnect(error)
            return None
        if not data:
            return None
    return _inbox.pop(0)


def _serve(handle: Callable[[Message, Reply], None], on_loss: Callable[[], None]) -> None:
    while (line := _receive()) is not None:
        if "reply_to" in line:
            _take_answer(line)
        else:
            _take_request(line, handle)
    _disconnect()
    on_loss()


def _disconnect(error: Exception | None = None) -> None:
    """Stop using the socket, and end the wait for every answer."""
    global _socket
    is_closed = getattr(error, "errno", None) == errno.EBADF
    if is_closed and (connection := _socket) is not None and connection.detach() != -1:
        with contextlib.suppress(OSError):
            os.write(2, _CLOSED_BY_SCRIPT)
    hang_up()
    _socket = None
    for _, answered, _ in list(_questions.values()):
        answered.set()


def _take_answer(line: Json) -> None:
    if question := _questions.get(line["reply_to"]):
        kinds, answered, answers = question
        with degrading(f"read the launcher's {line['kind']} answer"):
            if line["fields"] is not None:
                answers.append(answer := wire.unpack(line, kinds))
                if isinstance(answer, Proceed) and answer.start_debugger:
                    hide_from_debugger(threading.current_thread())
        answered.set()


def _take_request(line: Json, handle: Callable[[Message, Reply], None]) -> None:
    def reply(answer: Message | None = None, /) -> None:
        if "id" in line:
            send(answer, reply_to=line["id"])

    with _answering, degrading(f"answer the launcher's {line['kind']} request"):
        if not _is_exiting:
            handle(wire.unpack(line, _KINDS), reply)
            return
    reply()


def _forget() -> None:
    """Reset this module in a forked child, which may become a rank and may inherit held locks."""
    global _socket, setup, worker_of, _decoder, _sending, _answering
    if _socket is not None:
        with contextlib.suppress(OSError):
            _socket.close()
    _socket = setup = worker_of = None
    _decoder, _sending, _answering = wire.Decoder(), threading.RLock(), threading.Lock()
    _inbox.clear()
    _questions.clear()
