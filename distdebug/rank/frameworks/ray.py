"""--share-ray: gives the job one Ray cluster, where ray.init() would start one in each rank.

A separate process holds that cluster, so that no rank's ray.shutdown() or exit ends it.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from typing import Any

from distdebug.model.messages.answers import SharedRay
from distdebug.model.messages.from_rank import RayReady, RayStarted, RayWanted
from distdebug.model.rank_setup import RankSetup
from distdebug.rank.core import channel
from distdebug.rank.core.patching import Function, replace

# The ray.init arguments that belong to a driver. The others describe the cluster, and Ray refuses
# them from a driver that only connects.
_DRIVERS_OWN = (
    "configure_logging",
    "ignore_reinit_error",
    "job_config",
    "log_to_driver",
    "logging_config",
    "logging_format",
    "logging_level",
    "namespace",
    "runtime_env",
)
_RANKS_OWN = ("RANK", "LOCAL_RANK", "ROLE_RANK", "CUDA_VISIBLE_DEVICES")
_HOLDER = """
import os, pickle, signal, sys
import ray
context = ray.init(address="local", log_to_driver=False, **pickle.load(sys.stdin.buffer))
os.write(int(sys.argv[1]), context.address_info["gcs_address"].encode() + b"\\n")
while True:
    signal.pause()
"""


def adapt(ray: Any, setup: RankSetup) -> None:
    def init(original: Function, address: str | None = None, **options: Any) -> Any:
        starts_cluster = (address or os.environ.get("RAY_ADDRESS") or "local") == "local"
        if channel.setup is None or not starts_cluster or ray.is_initialized():
            return original(address, **options)
        if not setup.shares_ray:
            channel.send(RayStarted())
            return original(address, **options)
        own = {name: options.pop(name) for name in _DRIVERS_OWN if name in options}
        return original(_shared_address(options), **own)

    replace(ray, "init", init)


def _shared_address(cluster: dict[str, Any]) -> str:
    answer = channel.ask(RayWanted(), SharedRay) or SharedRay()
    address, pid = answer.address, None
    if answer.environment is not None:  # this rank is the first to ask
        try:
            address, pid = _start_holder(cluster, answer.environment)
        finally:
            channel.send(RayReady(address, pid))
    if not address:
        raise RuntimeError("the job's shared Ray cluster did not start; Ray's own error is above")
    return address


def _start_holder(cluster: dict[str, Any], of_job: dict[str, str]) -> tuple[str, int]:
    environment = {name: value for name, value in os.environ.items() if name not in _RANKS_OWN}
    reading, writing = os.pipe()
    with open(reading) as answer:
        try:
            holder = subprocess.Popen(
                [sys.executable, "-c", _HOLDER, str(writing)],
                env={**environment, **of_job},
                stdin=subprocess.PIPE,
                pass_fds=[writing],
                start_new_session=True,
            )
        finally:
            os.close(writing)
        assert holder.stdin is not None
        with holder.stdin:
            pickle.dump(cluster, holder.stdin)
        holder.returncode = 0  # the guardian ends the holder, so skip Popen's ResourceWarning
        return answer.readline().strip(), holder.pid
