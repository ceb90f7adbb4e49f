"""The launcher's part in Ray: one rank is chosen to start the shared cluster, and the rest wait."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable

from distdebug.launcher.ranks.probes import Probes
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Message
from distdebug.supervisor.plan import gpu_list

MESSAGES = ("ray_started", "ray_wanted", "ray_ready")


class RayCluster:
    def __init__(self, spec: JobSpec, probes: Probes, say_once: Callable[[str], None]) -> None:
        gpus = gpu_list(spec, os.environ)  # a rank may have narrowed its own
        self._probes = probes
        self._environment = {} if gpus is None else {"CUDA_VISIBLE_DEVICES": gpus}
        self._say_once = say_once
        self._with_own: set[int] = set()
        self._waiting: list[tuple[int, Message]] = []
        self._ready: Message | None = None
        self.is_wanted = False

    def hear(self, rank: int, message: Message) -> None:
        if message["kind"] == "ray_started":
            self._with_own.add(rank)
            if len(self._with_own) > 1:
                self._say_once(
                    "warning: ray.init() starts a whole Ray cluster in each rank, and each claims "
                    "every CPU and GPU; --share-ray gives the job one"
                )
        elif message["kind"] == "ray_ready":
            self._ready = message
        elif self.is_wanted:
            self._waiting.append((rank, message))
        else:
            self.is_wanted = True
            self._probes.peers[rank].reply(message, environment=self._environment)
        while self._ready is not None and self._waiting:
            waiter, question = self._waiting.pop()
            self._probes.peers[waiter].reply(question, address=self._ready["address"])

    def end(self) -> None:
        """Needed under --keep-children, which spares every other process."""
        if self._ready and self._ready["address"]:
            with contextlib.suppress(OSError):
                os.killpg(self._ready["pid"], signal.SIGTERM)
