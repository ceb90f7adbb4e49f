"""How a process learns that it is a rank: variables in its environment, and a first message."""

from typing import NamedTuple

from distdebug.model.recording import Order

CHANNEL_VARIABLE = "_DISTDEBUG_CHANNEL"
EXEC_VARIABLE = "_DISTDEBUG_EXEC"  # the setup, as JSON, for the program that os.exec starts
FOUND_VARIABLE = "_DISTDEBUG_FOUND"  # tells boot.py to join `exec`; rank/sitecustomize.py sets it
FORK_VARIABLE = "_DISTDEBUG_FORK"
JOIN_VARIABLE = "_DISTDEBUG_JOIN"
# Makes a rank dump its stack. SIGURG is ignored by default, so it cannot kill an exiting rank.
STACK_SIGNAL = "SIGURG"
BREAKPOINT_HOOK = "distdebug.rank.debugger.stops.breakpoint_hook"
# A rank's origin is who has started it: `distdebug run`, the script under `run`, the command under
# `exec`, or another launcher beside `serve`.
LAUNCHED, SPAWNED, FOUND, JOINED = "launched", "spawned", "found", "joined"


class RankSetup(NamedTuple):
    """The launcher's first message to a rank: which rank it is, and the job's options."""

    rank: int
    world_size: int
    fault_fd: int
    job_folder: str | None
    lift_timeouts: bool
    loopback_only: bool
    eager: bool
    post_mortem: bool
    relays_input: bool
    check_collectives: bool
    check_nan: bool
    check_replicas: bool
    emulates_gpus: bool
    shared_gpus: int  # under --share-gpus, how many GPUs there are; otherwise 0
    shares_ray: bool
    is_spare: bool
    watches_sources: bool
    follows_workers: bool
    debug_packages: tuple[str, ...] = ()
    recording: Order | None = None
    origin: str = LAUNCHED
