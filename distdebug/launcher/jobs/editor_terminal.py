"""Makes one of the editor's terminals this process's standard input, output and error."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import sys
import tempfile

from distdebug.dap.channel import Channel, is_request
from distdebug.model.errors import UsageError
from distdebug.model.paths import TERMINAL_SHIM_FILE, socket_address

_KINDS = {"integratedTerminal": "integrated", "externalTerminal": "external"}
_SOCKET = "terminal"
_OPEN_SECONDS = 60.0  # the terminal's shell runs the user's start-up files first


class EditorLeft(Exception):
    """The editor has ended the session before the terminal opened."""


async def borrow(editor: Channel, console: object) -> None:
    """Do what the launch request's `console` says. Raises UsageError if no terminal opens."""
    kind = _KINDS.get(console) if isinstance(console, str) else None
    if kind is None or not editor.abilities.get("supportsRunInTerminalRequest"):
        return
    try:
        lender = await _open(editor, kind)
        descriptors = socket.recv_fds(lender, 1, 3)[1]
        if len(descriptors) != 3:
            raise OSError("it closed at once")
    except OSError as error:
        raise UsageError(
            f'the editor has not opened a terminal ({error}); set "console" to "internalConsole"'
        ) from None
    for standard, descriptor in enumerate(descriptors):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    asyncio.get_running_loop().add_reader(lender, _pass_signal_on, lender)


async def _open(editor: Channel, kind: str) -> socket.socket:
    """Have the editor run the shim in a terminal, and return the shim's connection."""
    with (
        tempfile.TemporaryDirectory(prefix="distdebug-") as folder,  # only this user can enter it
        socket.socket(socket.AF_UNIX) as server,
    ):
        with socket_address(folder, _SOCKET) as address:
            server.bind(address)
        server.listen()
        server.setblocking(False)
        command = [sys.executable, "-I", TERMINAL_SHIM_FILE, os.path.join(folder, _SOCKET)]
        arguments = {"kind": kind, "title": "distdebug", "cwd": os.getcwd(), "args": command}
        accepting = asyncio.ensure_future(asyncio.get_running_loop().sock_accept(server))
        failing = asyncio.ensure_future(
            _until_refused(editor, editor.request("runInTerminal", arguments))
        )
        both = (accepting, failing)
        done, _ = await asyncio.wait(both, timeout=_OPEN_SECONDS, return_when="FIRST_COMPLETED")
        for task in both:
            task.cancel()
        await asyncio.wait(both)
    if failing in done:
        raise OSError(failing.result())
    if not done:
        raise OSError(f"none came in {_OPEN_SECONDS:g} s")
    lender = accepting.result()[0]
    lender.settimeout(_OPEN_SECONDS)
    return lender


async def _until_refused(editor: Channel, number: int) -> str:
    """Return the reason, if the editor refuses the request with this number."""
    while (message := await editor.receive()) is not None:
        if not is_request(message):
            if message.get("request_seq") == number and not message.get("success"):
                return str(message.get("message") or "it has refused")
        elif message["command"] in ("disconnect", "terminate"):
            editor.respond(message)
            break
        else:
            editor.refuse(message, "the job has not started yet")
    raise EditorLeft


def _pass_signal_on(lender: socket.socket) -> None:
    """The terminal's signals go to the shim. It writes a byte for Ctrl-C, and dies of the rest."""
    pressed = b""
    with contextlib.suppress(OSError):
        pressed = lender.recv(1)
    if not pressed:
        asyncio.get_running_loop().remove_reader(lender)
    os.kill(os.getpid(), signal.SIGINT if pressed else signal.SIGHUP)
