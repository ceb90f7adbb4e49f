"""Runs the prompt of `distdebug attach`, in a process of its own, on a job's control socket."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import signal
import socket

from distdebug.dap.channel import Channel
from distdebug.display.screen import Screen
from distdebug.host.keyboard import Keyboard
from distdebug.model.streams import STDIN
from distdebug.supervisor import processes
from distdebug.terminal.prompt import Prompt

_FLUSH_SECONDS = 5.0


async def attach(connection: socket.socket) -> int:
    if not os.isatty(STDIN):
        return await _run_prompt(connection)
    guardian = processes.guard(None)
    try:
        await guardian.gone.wait()  # by then the guardian has saved the terminal's modes
        return await _run_prompt(connection)
    finally:
        await guardian.dismiss()


async def _run_prompt(connection: socket.socket) -> int:
    loop, keyboard, exit_code = asyncio.get_running_loop(), Keyboard(), 0

    def leave(code: int) -> None:
        nonlocal exit_code
        exit_code = code
        running.cancel()

    def cannot_write(error: OSError) -> None:
        if error.errno == errno.EPIPE:
            leave(128 + signal.SIGPIPE)
        else:
            screen.say(f"cannot write the output ({error.strerror}); the job runs on")
            leave(1)

    screen = Screen(lambda is_full: None, cannot_write, mirror_only=False)
    channel = Channel(*await asyncio.open_unix_connection(sock=connection))
    prompt = Prompt(channel, screen, keyboard, owns_job=False)
    running = asyncio.create_task(prompt.run())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        loop.add_signal_handler(number, leave, 128 + number)
    if keyboard.is_terminal:
        loop.add_signal_handler(signal.SIGINT, prompt.interrupt)
    with contextlib.suppress(asyncio.CancelledError):
        await running
    flushed = screen.flushed()
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(flushed, _FLUSH_SECONDS if exit_code else None)
    return 2 if prompt.has_refused_input else exit_code
