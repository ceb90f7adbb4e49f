"""Reads commands from a terminal, with line editing, history and completion."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import re
import signal
import sys
from collections.abc import AsyncGenerator, Callable, Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.application import in_terminal
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.data_structures import Size
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory
from prompt_toolkit.input.posix_utils import PosixStdinReader
from prompt_toolkit.input.vt100 import Vt100Input
from prompt_toolkit.key_binding import KeyBindings, KeyPress
from prompt_toolkit.output.vt100 import Vt100_Output

from distdebug.dap.client import CommandError
from distdebug.display.screen import Screen, size_of
from distdebug.host.keyboard import Keyboard
from distdebug.model import commands
from distdebug.model.streams import STDIN
from distdebug.model.writing import is_out_of_space
from distdebug.terminal.pastes import Pastes
from distdebug.terminal.plain_reader import TOO_LONG
from distdebug.terminal.view import View

_REFUSAL = f"{TOO_LONG} up to its end, or up to Ctrl-C"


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
            history=_History(screen.say),
            completer=_Names(view),
            complete_while_typing=False,
            input=_Input(Pastes(lambda: screen.answer([_REFUSAL]))),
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


class _Reader(PosixStdinReader):
    def __init__(self, pastes: Pastes) -> None:
        super().__init__(STDIN, encoding=sys.stdin.encoding)
        self._pastes = pastes

    def read(self, count: int = 1024) -> str:
        return self._pastes.feed(super().read(count))


class _Input(Vt100Input):
    """The terminal's keys, after `Pastes` has seen them."""

    def __init__(self, pastes: Pastes) -> None:
        super().__init__(sys.stdin)
        self._pastes = pastes
        self.stdin_reader = _Reader(pastes)

    def flush_keys(self) -> list[KeyPress]:
        self.vt100_parser.feed(self._pastes.pause())
        return super().flush_keys()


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


class _History(FileHistory):
    """The history file. The prompt works without it, and says so once if the disk is full."""

    def __init__(self, say: Callable[[str], None]) -> None:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        self._path = os.path.join(state, "distdebug", "history")
        super().__init__(self._path)
        self._say = functools.cache(say)

    def load_history_strings(self) -> Iterable[str]:
        with contextlib.suppress(OSError):
            if os.path.isfile(self._path):  # a device could be read for ever
                return super().load_history_strings()
        return []

    def store_string(self, string: str) -> None:
        try:
            os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
            os.close(os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600))
            super().store_string(string)
        except OSError as error:
            if is_out_of_space(error):
                self._say(f"cannot write {self._path} ({error.strerror}); commands are not saved")


def _size(stream: int) -> Size:
    columns, rows = size_of(stream)
    return Size(rows, columns)
