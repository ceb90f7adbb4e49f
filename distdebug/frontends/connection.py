"""Takes the editor's connection away from the debugger that runs the launcher.

PyCharm's pydevd and debugpy each have a thread that reads from the editor and one that writes to
it. Both threads keep running, but carry distdebug's messages in place of the debugger's.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from typing import Any, NamedTuple

_EXIT = 129  # the id of the debugger's last message, in both debuggers


class _Outgoing(NamedTuple):
    """Bytes for the editor, with the attributes that the writer thread reads from a message."""

    data: bytes | None  # None closes the connection
    id: int = 0
    as_dict: None = None

    def send(self, sock: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the reader thread notices a closed connection
            if self.data is None:
                sock.shutdown(socket.SHUT_RDWR)
            else:
                sock.sendall(self.data)


class EditorConnection:
    """Owns the editor's connection. What the editor sends can be read from `incoming`."""

    def __init__(self, pydb: Any) -> None:
        self._socket = pydb.writer.sock
        self._writer = pydb.writer
        self._enqueue = pydb.writer.add_command
        self.incoming, self._feeding = socket.socketpair()
        self._writer.add_command = self._filter
        # Several small messages follow each other at a stop, and Nagle's algorithm would hold them.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        watcher = threading.Thread(target=self._end_after, args=(pydb.reader,), daemon=True)
        vars(watcher).update(is_pydev_daemon_thread=True, pydev_do_not_trace=True)
        watcher.start()

    def feed(self, data: bytes) -> None:
        """Called on the debugger's reader thread, with bytes from the editor."""
        with contextlib.suppress(OSError):  # the front end has stopped reading
            self._feeding.sendall(data)

    def send(self, data: bytes) -> None:
        self._enqueue(_Outgoing(data))

    def hang_up(self) -> None:
        """Close the connection, after what has been sent."""
        self._enqueue(_Outgoing(None))

    def give_back(self) -> None:
        """Let the debugger write to the editor again."""
        self._writer.add_command = self._enqueue

    def _filter(self, message: Any) -> None:
        """Drop the debugger's reports on the launcher, but not answers that the editor awaits."""
        is_answer = (getattr(message, "as_dict", None) or {}).get("type") == "response"
        if is_answer or message.id == _EXIT:
            self._enqueue(message)

    def _end_after(self, reader: threading.Thread) -> None:
        reader.join()
        self._feeding.close()
