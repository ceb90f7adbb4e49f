"""--fork: one process imports torch, forks every rank, and exits. The guardian adopts the ranks."""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import resource
import sys
import time
import warnings
from typing import Any


def become_rank(descriptor: int) -> list[str]:
    """Fork the ranks. Returns only in a forked rank, with that rank's arguments."""
    forker = os.getpid()
    with open(descriptor, "rb", closefd=False) as orders:
        order = json.loads(orders.readline())
    with contextlib.suppress(Exception):  # each rank then gets the error at its own import of torch
        for module in order["modules"]:
            importlib.import_module(module)
    _skip_inherited_destructors()
    gc.freeze()  # a garbage collection writes to every object, which would unshare the pages
    for rank, plan in enumerate(order["ranks"]):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # BLAS's threads survive a fork
            pid = os.fork()
        if pid == 0:
            os.setsid()
            os.close(descriptor)
            _set_up_process(plan, order)
            _reseed()
            while os.getppid() == forker:
                time.sleep(0.002)
            arguments: list[str] = plan["argv"][2:]
            sys.orig_argv[:] = plan["argv"]
            return arguments
        os.write(descriptor, f"{rank} {pid}\n".encode())
    os._exit(0)


def _skip_inherited_destructors() -> None:
    """Exit before torch's static destructors run.

    They take half a second for each rank, since every shared page is copied first. Exit handlers
    run in reverse order, so Python's shutdown and libraries that are loaded later are unaffected.
    """
    with contextlib.suppress(AttributeError, ImportError, OSError):  # only glibc has on_exit
        import ctypes

        libc = ctypes.CDLL(None)
        on_exit, at_exit = libc.on_exit, libc["__cxa_atexit"]
        on_exit(libc._exit, None)
        at_exit(libc.fflush, None, None)


def _set_up_process(plan: dict[str, Any], order: dict[str, Any]) -> None:
    stdout, stderr, *kept = plan["descriptors"]
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    for other in order["ranks"]:
        for descriptor in set(other["descriptors"]) - set(kept):
            os.close(descriptor)
    if not plan["reads_stdin"]:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
    os.environ.update(plan["env"])
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (order["open_files"], hard_limit))


def _reseed() -> None:
    """Reseed torch and numpy. Python reseeds `random` itself, and CUDA is seeded as it starts."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
