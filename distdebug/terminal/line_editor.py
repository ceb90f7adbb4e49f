"""Reads commands from a terminal, with line editing, history and completion."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import signal
from collections.abc import AsyncGenerator, Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.application import in_terminal
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.data_structures import Size
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output.vt100 import Vt100_Output

from distdebug.dap.client import CommandError
from distdebug.display.screen import Screen
from distdebug.host.keyboard import Keyboard
from distdebug.terminal import commands
from distdebug.terminal.view import View


class LineEditor:
    """Owns the prompt_toolkit session, and prints the job's output above the line being typed."""

    def __init__(self, view: View, screen: Screen, keyboard: Keyboard) -> None:
        self._view = view
        self._screen = screen
        self._keyboard = keyboard
        stream = screen.answer_stream
        file = open(stream, "w", errors="backslashreplace", closefd=False)  # noqa: SIM115
        # Cursor position reports are off: one could arrive after the line, and be read by a rank.
        output = Vt100_Output(file, lambda: _size(stream), os.environ.get("TERM"), enable_cpr=False)
        self._session: PromptSession[str] = PromptSession(
            history=_history(),
            completer=_Names(view),
            complete_while_typing=False,
            output=output,
            key_bindings=_suspending(),
        )

    async def read(self) -> str | None:
        """Return the line that the user types, or None for Ctrl-D."""
        await self._screen.lend(self._write_above)
        try:
            with self._keyboard.taken():
                while True:
                    # Ctrl-C raises _LineDropped: a stray KeyboardInterrupt would end the loop.
                    with contextlib.suppress(_LineDropped):
                        self._session.interrupt_exception = _LineDropped
                        return await self._session.prompt_async(
                            lambda: self._view.prompt,
                            handle_sigint=False,
                            set_exception_handler=False,
                        )
        except EOFError:
            return None
        finally:
            self._screen.take_back()

    def _write_above(self, text: str) -> None:
        app = self._session.app
        is_drawn = app.is_running and not app.is_done
        with contextlib.suppress(OSError):
            if is_drawn:
                app.renderer.erase()
            app.output.write_raw(text)
            app.output.flush()
        app.invalidate()


def _suspending() -> KeyBindings:
    """Bind Ctrl-Z, which the terminal does not turn into a signal while it is in raw mode."""
    keys = KeyBindings()

    @keys.add("c-z")
    async def suspend(event: object) -> None:
        async with in_terminal():
            os.kill(0, signal.SIGTSTP)
            await asyncio.sleep(0.1)  # the launcher's own handler runs on the event loop

    return keys


class _LineDropped(Exception):
    """The user pressed Ctrl-C to discard the line being typed."""


class _Names(Completer):
    """Completes the names of commands, and Python names in the focused frame."""

    def __init__(self, view: View) -> None:
        self._view = view

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        typed = document.text_before_cursor.lstrip()
        name = re.sub(r"^(h|help) +", "", typed)
        found = (known for known in commands.BY_NAME if known.startswith(name))
        return [Completion(known, -len(name)) for known in sorted(found)]

    async def get_completions_async(
        self, document: Document, event: CompleteEvent
    ) -> AsyncGenerator[Completion, None]:
        own = list(self.get_completions(document, event))
        for completion in own:
            yield completion
        found = re.search(r"(?:[^\W\d]\w*\.)*(\w*)$", document.text_before_cursor)
        if not found or not found[0]:
            return
        with contextlib.suppress(CommandError):
            frame = (await self._view.frame())["id"]
            answer = await self._view.connection.call(
                "completions", frameId=frame, text=found[0], column=len(found[0]) + 1
            )
            names = {target["label"] for target in answer["targets"]} - {c.text for c in own}
            for name in sorted(names, key=lambda name: (name.startswith("_"), name)):
                if name.startswith(found[1]) and name.isidentifier():
                    yield Completion(name, -len(found[1]))


def _history() -> History:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    path = os.path.join(state, "distdebug", "history")
    try:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    except OSError:
        return InMemoryHistory()
    return _Saved(path)


class _Saved(FileHistory):
    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError, UnicodeError):  # a full disk must not end the session
            super().store_string(string)


def _size(stream: int) -> Size:
    try:
        columns, rows = os.get_terminal_size(stream)
    except OSError:
        columns = rows = 0
    return Size(rows or 24, columns or 80)
