"""The kernel's count of processes that it killed for memory."""

from __future__ import annotations


def out_of_memory_kills() -> int:
    """For the whole machine, cgroup limits included. Zero where the kernel does not say."""
    try:
        with open("/proc/vmstat") as counters:
            return next((int(row.split()[1]) for row in counters if row.startswith("oom_kill ")), 0)
    except OSError:
        return 0
