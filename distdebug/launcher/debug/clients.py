"""Which editor or prompt has the job's one debug session, and how another takes it over."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from distdebug.dap.channel import Channel, is_request
from distdebug.dap.framing import FramingError, Json
from distdebug.display.screen import Screen
from distdebug.mux.client.capabilities import answer_initialize
from distdebug.mux.stepping.effects import ThreadKey

if TYPE_CHECKING:
    from distdebug.mux.session import Session

_GREETING_SECONDS = 30.0


class ClientKind(NamedTuple):
    """How the launcher treats one kind of client."""

    name: str  # shown to another client that finds the job taken
    takes_over: bool  # may replace a prompt, and cannot be replaced
    shares_screen: bool  # writes to the launcher's terminal, so needs no copy of its output
    # Blocks until a rank stops, so gets a stop on entry, and is told if none can come.
    is_prompt: bool

    @property
    def is_own_prompt(self) -> bool:
        return self.is_prompt and self.shares_screen


EDITOR = ClientKind("an editor", takes_over=True, shares_screen=False, is_prompt=False)
# An editor whose own debugger runs the launcher, as with PyCharm's Debug button.
OUTER_EDITOR = EDITOR._replace(shares_screen=True)
ATTACHED_PROMPT = ClientKind(
    "a prompt in another terminal", takes_over=False, shares_screen=False, is_prompt=True
)
OWN_PROMPT = ATTACHED_PROMPT._replace(shares_screen=True)


class Clients:
    """Owns the current session, and knows which kind of client is on its other end."""

    def __init__(
        self,
        screen: Screen,
        open_session: Callable[[Channel, ThreadKey | None], Session],
        on_leave: Callable[[Session, ClientKind, bool], None],
    ) -> None:
        """`on_leave` gets the session, its client's kind, and whether it took over another."""
        self._screen = screen
        self._open_session = open_session
        self._on_leave = on_leave
        self.session: Session | None = None
        self.kind = OWN_PROMPT

    @property
    def attached(self) -> Session | None:
        """The session, once its client has sent `attach` or `launch`."""
        return self.session if self.session is not None and self.session.attached else None

    async def greet(self, client: Channel, kind: ClientKind) -> None:
        """Serve a connection once it has sent `initialize`, so that a port scan does no harm."""
        client.name = "the prompt" if kind.is_prompt else "the editor"
        try:
            request = await asyncio.wait_for(client.receive(), _GREETING_SECONDS)
        except (FramingError, asyncio.TimeoutError):
            return
        if request is None or not is_request(request):
            return
        can_take_over = kind.takes_over and not (self.attached and self.kind.takes_over)
        if request["command"] != "initialize":
            client.refuse(request, "send initialize first")
        elif self.session is not None and not can_take_over:
            reason = "another editor is already attached to this job; detach that one first"
            client.refuse(request, reason, show_user=True)
        elif answer_initialize(client, request):
            await self.serve(client, kind)

    async def serve(self, client: Channel, kind: ClientKind, launch: Json | None = None) -> None:
        """Run a session until the client leaves. With `launch`, the job ends with the session."""
        focus = self.session.hand_over() if self.session is not None else None
        session = self.session = self._open_session(client, focus)
        self.kind, session.is_own_prompt = kind, kind.is_own_prompt
        try:
            await session.serve(launch, ends_job=launch is not None)
        finally:
            if not session.is_handed_over:
                self.session = None
                self._screen.mirror(None)
        if not (session.is_handed_over or session.ends_job):
            self._on_leave(session, kind, focus is not None)
