"""Reads how much memory is left, and how many processes the kernel's OOM killer has ended."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

# The keys are the controllers in /proc/self/cgroup, for cgroup v2 and v1. Each value has the mount,
# the file with the limit, and the key in memory.stat of the memory that cannot be reclaimed.
_LAYOUTS = {
    "": ("sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


def out_of_memory_kills() -> int:
    """Count the machine's OOM kills, including those for cgroup limits; zero if unknown."""
    try:
        with open("/proc/vmstat") as counters:
            return next((int(row.split()[1]) for row in counters if row.startswith("oom_kill ")), 0)
    except OSError:
        return 0


def available_bytes() -> int:
    """Return the memory that is left, on the machine and within each of this process's cgroups."""
    import psutil

    return min([psutil.virtual_memory().available, *room_in_cgroups(Path("/"))])


def room_in_cgroups(root: Path) -> Iterator[int]:
    """Yield the bytes left under the limit of this process's cgroup, and of each ancestor.

    All levels matter: a container's limit is at the top, and Slurm's is at the job's own level.
    """
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers not in _LAYOUTS:
            continue
        mount, limit_file, used_key = _LAYOUTS[controllers]
        for level in (Path(path), *Path(path).parents):
            group = root / mount / level.relative_to("/")
            with contextlib.suppress(OSError, ValueError, KeyError):  # no limit reads as "max"
                counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield int((group / limit_file).read_text()) - int(counts[used_key])
