"""Starts one run's debuggers, authenticates their DAP connections, and tracks which are ready."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Callable

from distdebug.dap.channel import Channel
from distdebug.launcher.debug.listeners import Listener
from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model import handshake
from distdebug.model.addresses import LOOPBACK
from distdebug.model.messages.to_rank import StartDebugger
from distdebug.mux.target.link import RankLink, Refusal, debugpy_file

ENDING = "ending"  # why a debugger is unavailable, until its process's exit gives a better reason


class Links:
    """Owns the port that the debuggers connect to, and keeps each process's `debugger` current."""

    def __init__(
        self,
        table: ProcessTable,
        needs_port: bool,
        on_ready: Callable[[Process], None],
        on_unavailable: Callable[[Process], None],
        say_once: Callable[[str], None],
    ) -> None:
        self._table = table
        self._needs_port = needs_port
        self._on_ready = on_ready
        self._on_unavailable = on_unavailable
        self._say_once = say_once
        self._port: Listener | None = None
        self._is_closed = False

    def order(self, process: Process) -> StartDebugger:
        """Returns the message that makes a process start its debugger, and connect."""
        debugger = process.debugger
        debugger.is_ordered, debugger.token = True, f"{process.id.label}:{secrets.token_hex(32)}"
        if not self._needs_port:  # the rank uses the port of `serve`, and its own debugpy
            return StartDebugger(debugger.token)
        if self._port is None:
            listening = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
            self._port = Listener(listening, self.greet, self._say_once)
        return StartDebugger(debugger.token, LOOPBACK, self._port.port, debugpy_file())

    async def greet(self, channel: Channel) -> None:
        """Serve one debugger's connection, until it closes."""
        link = RankLink(channel)
        with contextlib.closing(link), contextlib.suppress(Refusal):
            token = await link.ask_for_token()
            for process in self._table.debuggable:
                debugger = process.debugger
                if debugger.token and handshake.is_same(token, debugger.token):
                    debugger.token = ""  # a token is good for one connection
                    await link.open(process.id, process.info)
                    debugger.link = link
                    self.use_if_ready(process)
                    await asyncio.wait([link.reading])
                    if process in self._table and process.debugger is debugger:
                        self.make_unavailable(process, ENDING)
                    return

    def use_if_ready(self, process: Process) -> None:
        if process.debugger.ready_link is not None and not self._is_closed:
            self._on_ready(process)

    def make_unavailable(self, process: Process, why: str) -> None:
        debugger = process.debugger
        if self._is_closed or (why == ENDING and debugger.unavailable):
            return
        if debugger.ready_link is not None:
            debugger.ready_link.close()
        debugger.unavailable = why
        self._on_unavailable(process)

    def close(self) -> None:
        self._is_closed = True
        for process in self._table.debuggable:
            if process.debugger.link is not None:
                process.debugger.link.close()
        if self._port is not None:
            self._port.close()
