"""Tells the user how to attach when a debugger is needed: on the editor port, or at the prompt."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Set

from distdebug.launcher.debug.editor_port import EditorPort
from distdebug.launcher.debug.prompt_host import PromptHost
from distdebug.launcher.reporter import Reporter
from distdebug.model.errors import UsageError
from distdebug.model.process_id import ProcessId
from distdebug.model.ranks import EVERY_RANK, name_ranks

_OPEN_PORT = "the editor port"  # a `say_once` topic, so that the port is announced only once


class AttachHints:
    """Owns the lines that tell the user how to attach, and what is being debugged."""

    def __init__(self, port: EditorPort, prompt_host: PromptHost, reporter: Reporter) -> None:
        self._port = port
        self._prompt_host = prompt_host
        self._reporter = reporter
        self.has_said_waiting = False

    def at_start(self, in_terminal: bool, ranks_wait: bool, has_job: bool) -> None:
        """Until the command of `exec` has started a job, the keyboard is the command's."""
        if in_terminal:
            self._open_prompt()
        elif self._port.reserved is not None and ranks_wait:
            self.say_waiting(offers_prompt=has_job)
        elif self._port.reserved is not None:
            self._reporter.say_once(f"a debugger can attach on {self._port.open()}", _OPEN_PORT)

    def for_held(self, process: ProcessId) -> None:
        if self._prompt_host.is_open or self._prompt_host.has_user:
            self._open_prompt()
            return
        try:
            self.say_waiting()
        except UsageError as error:
            command = f"distdebug attach --listen --port PORT {os.getpid()}"
            self._reporter.screen.say(f"{error}; {process.label} waits for `{command}`")

    def offer_prompt(self) -> None:
        if not self._prompt_host.is_open and self._prompt_host.offer():
            self._reporter.say_once("the ranks wait for the debugger; press Enter to debug here")

    def say_waiting(self, offers_prompt: bool = True) -> None:
        if not self.has_said_waiting:
            is_offered = offers_prompt and self._prompt_host.offer()
            offer = " or press Enter to debug here" if is_offered else ""
            self._reporter.screen.say(f"waiting for a debugger on {self._port.open()} ...{offer}")
            self.has_said_waiting = True

    def say_debugging(self, wanted: Set[int], world_size: int | None, has_own_prompt: bool) -> None:
        """`world_size` is None under `exec`, until the command has started a job."""
        chosen = {rank for rank in wanted if rank < (world_size or 0)}
        text = f"debugging {name_ranks(chosen)} of {world_size}"
        if world_size is None:
            names = "all ranks" if wanted == EVERY_RANK else name_ranks(wanted)
            text = f"debugging {names} of the jobs that the command starts"
        elif not chosen:
            text = f"debugging {name_ranks(wanted)}, once the script starts its ranks"
        if has_own_prompt and len(chosen) < (world_size or 0):
            text += "; `debug all` adds the rest"
        self._reporter.screen.say(f"{text}; `h` lists the commands" if has_own_prompt else text)

    def say_detached(self, was_prompt: bool) -> None:
        self._reporter.screen.say(
            "the prompt in the other terminal has detached; the job runs on"
            if was_prompt
            else f"the debugger detached; the job runs on, and listens on {self._port.open()}"
        )

    def _open_prompt(self) -> None:
        self._prompt_host.open()
        if self._port.reserved is not None or not self._prompt_host.is_scripted:
            with contextlib.suppress(UsageError):
                text = f"a debugger can attach on {self._port.open()}, in place of this prompt"
                self._reporter.say_once(text, _OPEN_PORT)
