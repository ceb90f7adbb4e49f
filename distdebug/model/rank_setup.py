"""How a process learns that it is a rank: variables in its environment, and a first message."""

from typing import NamedTuple

CHANNEL_VARIABLE = "_DISTDEBUG_CHANNEL"
EXEC_VARIABLE = "_DISTDEBUG_EXEC"  # the setup, as JSON, for the program that os.exec starts
FORK_VARIABLE = "_DISTDEBUG_FORK"
JOIN_VARIABLE = "_DISTDEBUG_JOIN"
# Makes a rank dump its stack. SIGURG is ignored by default, so it cannot kill an exiting rank.
STACK_SIGNAL = "SIGURG"
BREAKPOINT_HOOK = "distdebug.rank.debugger.stops.breakpoint_hook"
# A rank's origin is who has started it: distdebug, the script, or another launcher.
LAUNCHED, SPAWNED, JOINED = "launched", "spawned", "joined"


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
    emulates_gpus: bool
    shared_gpus: int  # under --share-gpus, how many GPUs there are; otherwise 0
    shares_ray: bool
    is_spare: bool
    watches_sources: bool
    origin: str = LAUNCHED
