"""The debugger links of one run's ranks: who has been told to dial in, who has, and who is lost."""

from __future__ import annotations

import asyncio
import secrets
import socket
from collections.abc import Callable

from distdebug.dap.channel import Channel
from distdebug.dap.framing import Json
from distdebug.launcher.debug.listeners import Listener
from distdebug.model.addresses import LOOPBACK
from distdebug.model.handshake import RankInfo
from distdebug.mux.target.link import RankLink, Refusal, debugpy_file, token_for


class Links:
    def __init__(
        self,
        on_ready: Callable[[RankLink], None],
        on_lost: Callable[[int, str], None],
        say_once: Callable[[str], None],
        is_served: bool,
    ) -> None:
        self._is_served = is_served
        self.guests: dict[int, RankInfo] = {}
        self._on_ready = on_ready
        self._on_lost = on_lost
        self._say_once = say_once
        self._secret = secrets.token_bytes(32)
        self._port: Listener | None = None
        self._greeted: dict[int, RankLink] = {}
        self._started: set[int] = set()
        self._is_closed = False
        self.ordered: set[int] = set()
        self.ready: dict[int, RankLink] = {}
        self.lost: dict[int, str] = {}  # ranks that cannot be debugged, with their state

    def order(self, rank: int) -> Json:
        """What a rank needs to start its debugger."""
        self.ordered.add(rank)
        token = token_for(self._secret, rank)
        if self._is_served:  # it comes through the door, with its own debugpy
            return {"token": token}
        if self._port is None:
            listening = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
            self._port = Listener(listening, self.greet, self._say_once)
        return {
            "host": LOOPBACK,
            "port": self._port.port,
            "token": token,
            "debugpy": debugpy_file(),
        }

    async def greet(self, channel: Channel) -> None:
        link = RankLink(channel)
        try:
            await link.authenticate(self._secret, self.guests)
            if link.rank in self.ordered and link.rank not in self._greeted:
                self._greeted[link.rank] = link
                self._use_if_ready(link.rank)
                await asyncio.wait([link.reading])
                if self._greeted.get(link.rank) is link:
                    self.lose(link.rank, "ending")
        except Refusal:
            pass
        finally:
            link.close()

    def set_aside(self, rank: int) -> RankLink | None:
        """Keep a link open past this run's end, with no breakpoints."""
        if link := self.ready.pop(rank, None):
            del self._greeted[rank]
            link.end()
        return link

    def take_back(self, rank: int, link: RankLink) -> None:
        link.rank = link.local_rank = rank
        self.ordered.add(rank)
        self._greeted[rank] = link
        self.started(rank)

    def forget(self, rank: int) -> None:
        for known in (self.ordered, self._started):
            known.discard(rank)
        self._greeted.pop(rank, None)
        self.lost.pop(rank, None)

    def started(self, rank: int) -> None:
        self._started.add(rank)
        self._use_if_ready(rank)

    def lose(self, rank: int, how: str) -> None:
        if self._is_closed or (how == "ending" and rank in self.lost):
            return
        self.lost[rank] = how
        if link := self.ready.pop(rank, None):
            link.close()
        self._on_lost(rank, how)

    def close(self) -> None:
        self._is_closed = True
        for link in self._greeted.values():
            link.close()
        if self._port is not None:
            self._port.close()

    def _use_if_ready(self, rank: int) -> None:
        if rank in self._started and rank in self._greeted and rank not in self.lost:
            self.ready[rank] = self._greeted[rank]
            if not self._is_closed:
                self._on_ready(self.ready[rank])
