"""The port that editors attach to, which opens on request or when it is first needed."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Awaitable, Callable

from distdebug.dap.channel import Channel
from distdebug.host import ports
from distdebug.launcher.debug.listeners import Listener
from distdebug.model.errors import UsageError
from distdebug.model.spec import DEFAULT_PORT, JobSpec


class EditorPort:
    """Owns the job's editor port, from its reservation to its listener."""

    def __init__(
        self,
        spec: JobSpec,
        greet: Callable[[Channel], Awaitable[None]],
        say_once: Callable[[str], None],
    ) -> None:
        self._spec = spec
        self._greet = greet
        self._say_once = say_once
        self._listener: Listener | None = None
        self.reserved: socket.socket | None = None

    def reserve(self, cleanup: contextlib.AsyncExitStack) -> None:
        """Call this before any rank starts, so that a --port that is in use starts nothing."""
        spec = self._spec
        if spec.port is not None or (spec.debug_ranks and not spec.terminal):
            self.reserved = cleanup.enter_context(
                ports.listen_for_editor(spec.debug_host, spec.port)
            )

    def open(self, port: int | None = None) -> str:
        """Start listening if need be, and return the address. Raises UsageError on failure."""
        if self._listener is None:
            wanted = self._spec.port if port is None else port
            listening = self.reserved or ports.listen_for_editor(self._spec.debug_host, wanted)
            self._listener = Listener(listening, self._greet, self._say_once)
            self._warn(self._listener, is_default=wanted is None)
        if port and self._listener.port != port:
            raise UsageError(
                f"the job already listens on {self._listener.address}; "
                "attach there, or leave --port out"
            )
        return self._listener.address

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()

    def _warn(self, listener: Listener, is_default: bool) -> None:
        if is_default and listener.port != DEFAULT_PORT:
            self._say_once(
                f"NOTE: port {DEFAULT_PORT} is in use, so this job listens on port "
                f"{listener.port}; an editor has to attach there"
            )
        if not listener.is_private:
            self._say_once(
                f"warning: anyone who can reach {listener.address} can run code as you; "
                "use this only in a container or on a network that you trust"
            )
