"""The launcher's part in --share-ray: one rank starts the shared cluster, and the rest wait."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable

from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model.messages.answers import SharedRay
from distdebug.model.messages.from_rank import RayReady, RayStarted, RayWanted
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Reply
from distdebug.supervisor.plan import gpu_list


class RayCluster:
    """Owns one run's shared Ray cluster, under --share-ray."""

    def __init__(self, spec: JobSpec, table: ProcessTable, say_once: Callable[[str], None]) -> None:
        gpus = gpu_list(spec, os.environ)  # a rank may have narrowed its own list
        self._table = table
        self._environment = {} if gpus is None else {"CUDA_VISIBLE_DEVICES": gpus}
        self._say_once = say_once
        self._waiting: list[Reply] = []
        self._ready: RayReady | None = None
        self.is_wanted = False

    def handle_started(self, process: Process, message: RayStarted, reply: Reply) -> None:
        process.has_own_ray = True
        if len(self._table.ranks(lambda p: p.has_own_ray)) > 1:
            self._say_once(
                "warning: ray.init() starts a whole Ray cluster in each rank, and each claims "
                "every CPU and GPU; --share-ray gives the job one"
            )

    def handle_wanted(self, process: Process, message: RayWanted, reply: Reply) -> None:
        if self._ready is not None:
            reply(SharedRay(self._ready.address))
        elif self.is_wanted:
            self._waiting.append(reply)
        else:
            self.is_wanted = True
            reply(SharedRay(environment=self._environment))

    def handle_ready(self, process: Process, message: RayReady, reply: Reply) -> None:
        self._ready = message
        while self._waiting:
            self._waiting.pop()(SharedRay(message.address))

    def end(self) -> None:
        """End the shared cluster, which --keep-children would otherwise leave running."""
        if self._ready and self._ready.address and self._ready.pid:
            with contextlib.suppress(OSError):
                os.killpg(self._ready.pid, signal.SIGTERM)
