"""Offers the user a way in when one is needed: the editor port, or the prompt."""

from __future__ import annotations

import contextlib

from distdebug.launcher.debug.editor_port import EditorPort
from distdebug.launcher.debug.prompt_host import PromptHost
from distdebug.launcher.reporter import Reporter
from distdebug.model.errors import UsageError

_OPEN_PORT = "the editor port"  # a topic, so that it is told of once


class AttachHints:
    def __init__(self, port: EditorPort, prompting: PromptHost, voice: Reporter) -> None:
        self._port = port
        self._prompting = prompting
        self._voice = voice
        self.has_said_waiting = False

    def at_start(self, in_terminal: bool, ranks_wait: bool) -> None:
        if in_terminal:
            self._open_prompt()
        elif self._port.reserved is not None and ranks_wait:
            self.say_waiting()
        elif self._port.reserved is not None:
            self._voice.say_once(f"a debugger can attach on {self._port.open()}", _OPEN_PORT)

    def for_held_rank(self, rank: int) -> None:
        if self._prompting.is_open or self._prompting.has_user:
            self._open_prompt()
            return
        try:
            self.say_waiting()
        except UsageError as error:
            self._voice.screen.say(
                f"{error}; rank {rank} waits for `distdebug attach --listen --port PORT`"
            )

    def say_waiting(self) -> None:
        if not self.has_said_waiting:
            offer = " or press Enter to debug here" * self._prompting.offer()
            self._voice.screen.say(f"waiting for a debugger on {self._port.open()} ...{offer}")
            self.has_said_waiting = True

    def _open_prompt(self) -> None:
        self._prompting.open()
        if self._port.reserved is not None or not self._prompting.is_scripted:
            with contextlib.suppress(UsageError):
                text = f"a debugger can attach on {self._port.open()}, in place of this prompt"
                self._voice.say_once(text, _OPEN_PORT)
