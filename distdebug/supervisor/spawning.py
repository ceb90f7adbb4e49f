"""How the guardian starts ranks: one interpreter per rank, or one that forks them all."""

from __future__ import annotations

import json
import os
import resource
import socket
import subprocess
from collections.abc import Iterator, Sequence

from distdebug.model.messages.guardian import Start
from distdebug.model.rank_setup import FORK_VARIABLE


def start_each(order: Start) -> Iterator[subprocess.Popen[bytes]]:
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for plan in order.ranks:
        stdout, stderr, *passed = plan.descriptors
        yield subprocess.Popen(
            plan.argv,
            env={**order.env, **plan.env},
            stdin=None if plan.reads_stdin else subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=passed,
            start_new_session=not order.shares_terminal,
            preexec_fn=lambda: resource.setrlimit(
                resource.RLIMIT_NOFILE, (order.open_files, hard_limit)
            ),
        )
        _close(plan.descriptors)


class Forker:
    """Owns the process that imports torch once and forks the ranks, under --fork."""

    def __init__(self, order: Start) -> None:
        plans = order.ranks
        shared = dict(set.intersection(*(set(plan.env.items()) for plan in plans)))
        passed = [descriptor for plan in plans for descriptor in plan.descriptors]
        self._socket, theirs = socket.socketpair()
        self.process = subprocess.Popen(
            plans[0].argv,
            env={**order.env, **shared, FORK_VARIABLE: str(theirs.fileno())},
            stdout=passed[0],
            stderr=passed[1],
            pass_fds=[theirs.fileno(), *passed],
            start_new_session=True,
        )
        theirs.close()
        _close(passed)
        own = [{**p._asdict(), "env": dict(p.env.items() - shared.items())} for p in plans]
        task = {"ranks": own, "modules": order.fork, "open_files": order.open_files}
        self._socket.sendall(json.dumps(task).encode() + b"\n")

    def ranks(self) -> dict[int, int]:
        """The ranks by pid. Call this once the forker has exited and the guardian has its ranks."""
        self._socket.setblocking(False)
        try:
            with self._socket, self._socket.makefile("rb") as lines:
                return {int(pid): int(rank) for rank, pid in map(bytes.split, lines)}
        except ConnectionResetError:  # the forker was ended before it had read its task
            return {}


def _close(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
