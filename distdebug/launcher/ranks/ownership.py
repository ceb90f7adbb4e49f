"""What differs between ranks that distdebug has started and ranks that have joined `serve`."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from typing import Protocol

from distdebug.launcher.ranks import probes
from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model.messages.answers import Usage
from distdebug.model.rank_setup import STACK_SIGNAL
from distdebug.supervisor import usage


class Ownership(Protocol):
    """How the launcher may reach a job's processes, apart from their channels."""

    can_end_ranks: bool  # if not, a rank that has disconnected may still be training
    needs_debugger_port: bool  # if not, the debuggers connect through the port of `serve`

    async def usages(self, table: ProcessTable) -> dict[int, Usage]: ...

    def is_suspended(self, process: Process) -> bool: ...

    def is_asleep(self, process: Process) -> bool: ...

    def request_stack_dump(self, process: Process) -> None:
        """Make faulthandler write the process's stack, which works even while the GIL is held."""

    def open_shared_file(self, process: Process, kind: str, path: str) -> None: ...


class OwnRanks:
    """Ranks on this machine, under the guardian. Their pids and paths can be used."""

    can_end_ranks = needs_debugger_port = True

    async def usages(self, table: ProcessTable) -> dict[int, Usage]:
        return {p.rank: found for p in table if p.pid and (found := usage.read(p.pid))}

    def is_suspended(self, process: Process) -> bool:
        return process.pid is not None and usage.is_suspended(process.pid)

    def is_asleep(self, process: Process) -> bool:
        return process.pid is not None and usage.is_asleep(process.pid)

    def request_stack_dump(self, process: Process) -> None:
        if process.pid is not None:
            with contextlib.suppress(OSError):
                os.kill(process.pid, getattr(signal, STACK_SIGNAL))

    def open_shared_file(self, process: Process, kind: str, path: str) -> None:
        with contextlib.suppress(OSError):  # the job's folder has gone
            process.shared_files[kind] = open(path, "rb", buffering=0)  # noqa: SIM115
            os.unlink(path)


class ServedRanks:
    """Ranks of another launcher. Their pids and paths can be those of another machine."""

    can_end_ranks = needs_debugger_port = False

    async def usages(self, table: ProcessTable) -> dict[int, Usage]:
        return await probes.usages(table)

    def is_suspended(self, process: Process) -> bool:
        return False

    def is_asleep(self, process: Process) -> bool:
        return False

    def request_stack_dump(self, process: Process) -> None:
        if process.faults is not None:
            with contextlib.suppress(OSError):
                process.faults.send(b"!", socket.MSG_OOB)  # urgent data raises SIGURG in the rank

    def open_shared_file(self, process: Process, kind: str, path: str) -> None:
        """Do nothing: the file may be on another machine."""
