"""Opens the prompt in the launcher's terminal, and shares the keyboard with the script."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from distdebug.aio import Tasks
from distdebug.dap.channel import Channel, channel_pair
from distdebug.display.screen import Screen
from distdebug.host.keyboard import Keyboard
from distdebug.model.errors import UsageError
from distdebug.model.messages.answers import Input
from distdebug.model.process_id import ProcessId
from distdebug.model.wire import Reply
from distdebug.supervisor.output import Output


class Prompt(Protocol):
    """The prompt in terminal/. The command line passes it in, since launcher/ cannot import it."""

    async def run(self) -> None: ...

    def interrupt(self) -> None: ...


MakePrompt = Callable[[Channel, Screen, Keyboard], Prompt]


class PromptHost:
    """Owns the launcher's keyboard, and the prompt that runs in the launcher's process."""

    def __init__(
        self,
        make_prompt: MakePrompt | None,
        screen: Screen,
        serve: Callable[[Channel], Awaitable[None]],
        is_wanted: bool,
    ) -> None:
        """`is_wanted` is --terminal, under which standard input holds commands even as a pipe."""
        self._make_prompt = make_prompt
        self._screen = screen
        self._serve = serve
        self._tasks = Tasks()
        self._prompt: Prompt | None = None
        self._running: asyncio.Task[None] | None = None
        self._offer: asyncio.Task[None] | None = None
        self.keyboard = Keyboard()
        self.is_scripted = is_wanted and not self.keyboard.is_terminal
        self.shares_input = make_prompt is not None and (is_wanted or self.keyboard.is_terminal)

    @property
    def is_open(self) -> bool:
        return self._running is not None and not self._running.done()

    @property
    def has_user(self) -> bool:
        return self.shares_input and self.keyboard.is_in_foreground

    def open(self) -> None:
        self.withdraw_offer()
        if not self.is_open:
            self._running = asyncio.create_task(self._run())

    def offer(self) -> bool:
        """Let Enter open the prompt. Return whether there is a terminal to press Enter on."""

        async def on_enter() -> None:
            if await self.keyboard.read():
                self._offer = None
                self.open()

        is_possible = self.shares_input and self.keyboard.is_terminal
        if is_possible and self._offer is None:
            self._offer = asyncio.create_task(on_enter())
        return is_possible

    def withdraw_offer(self) -> None:
        if self._offer is not None:
            self._offer.cancel()
            self._offer = None

    def takes_interrupt(self) -> bool:
        """Pass Ctrl-C to the prompt. Return False if no interactive prompt is open."""
        if self._prompt is None or not self.keyboard.is_terminal:
            return False
        self._prompt.interrupt()
        return True

    def relay_input(self, reader: ProcessId, output: Output, reply: Reply) -> None:
        """Give a process that reads its standard input the next line that the user types."""

        async def relay() -> None:
            data = await self.keyboard.read()
            if (
                data.endswith(b"\n")
                and self.keyboard.is_terminal
                and self._screen.note_echo(reader)
            ):
                output.drop_unfinished(reader)
            reply(Input(data.decode("latin-1")))

        output.drain()
        self._screen.show_unfinished()  # the script's own prompt, which has no newline
        self._tasks.start(relay())

    async def close(self) -> None:
        self.withdraw_offer()
        if self._running is not None:
            self._running.cancel()
            await asyncio.wait([self._running])
        self._tasks.cancel()

    async def _run(self) -> None:
        assert self._make_prompt is not None
        ours, theirs = await channel_pair()
        serving = asyncio.ensure_future(self._serve(ours))
        serving.add_done_callback(lambda _: ours.close())
        self._prompt = self._make_prompt(theirs, self._screen, self.keyboard)
        try:
            await self._prompt.run()
        except UsageError as error:
            self._screen.say(str(error))
        finally:
            self._prompt = None
