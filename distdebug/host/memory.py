"""How much memory is left, and the kernel's count of processes that it killed for memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

# By the controllers that /proc/self/cgroup names, for cgroup v2 and v1: the mount, the file with
# the limit, and the count of memory that cannot be reclaimed.
_LAYOUTS = {
    "": ("sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


def out_of_memory_kills() -> int:
    """For the whole machine, cgroup limits included. Zero where the kernel does not say."""
    try:
        with open("/proc/vmstat") as counters:
            return next((int(row.split()[1]) for row in counters if row.startswith("oom_kill ")), 0)
    except OSError:
        return 0


def available_bytes() -> int:
    """On the machine, and within the limit of each cgroup that holds this process."""
    import psutil

    return min([psutil.virtual_memory().available, *room_in_cgroups(Path("/"))])


def room_in_cgroups(root: Path) -> Iterator[int]:
    """A container's limit is at the top of the hierarchy, and Slurm's at the job's own level."""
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
