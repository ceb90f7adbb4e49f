"""What the user asked for, checked and complete."""

from __future__ import annotations

from dataclasses import dataclass

from distdebug.model.recording import Order

DEFAULT_HOST = "127.0.0.1"
# The default of --debug-rank while an editor's own debugger runs the launcher.
EDITOR_RANKS_VARIABLE = "DISTDEBUG_EDITOR_RANKS"
DEFAULT_PORT = 5678
DEFAULT_HANG_AFTER = 30.0
DEFAULT_GRACE = 10.0
DEFAULT_WITHOUT_GPUS = 2  # ranks


@dataclass(frozen=True)
class JobSpec:
    """The script, the number of ranks and the options of one job."""

    python: str
    target: str
    is_module: bool
    args: tuple[str, ...]
    world_size: int
    run_id: str
    debug_ranks: frozenset[int] = frozenset()
    wait: bool = True
    debug_host: str = DEFAULT_HOST
    port: int | None = None
    terminal: bool = False
    post_mortem: bool = False
    debug_packages: tuple[str, ...] = ()  # installed packages that count as the user's code
    skip_workers: bool = False
    stop_on_entry: bool = False
    is_from_adapter: bool = False  # an editor has started the job, through `distdebug adapter`
    hang_after: float = DEFAULT_HANG_AFTER
    exit_on_hang: bool = False
    exit_on_stall: bool = False
    grace: float | None = DEFAULT_GRACE  # None if another launcher ends the ranks
    check_collectives: bool = False
    check_nan: bool = False
    check_replicas: bool = False
    recording: Order | None = None
    gpus: tuple[str, ...] | None = None  # the ranks' GPUs; None until nvidia-smi is asked
    picks_gpus: bool = False
    share_gpus: bool = False
    cpu: bool = False
    share_ray: bool = False
    watch: bool = False
    fork: bool = False
    cold: bool = False
    keep_timeouts: bool = False
    keep_compile: bool = False
    keep_children: bool = False
    keep_network: bool = False
    pass_local_rank: bool = False
    show_ranks: frozenset[int] | None = None
    log_dir: str | None = None
    master_port: int | None = None
    rdzv_id: str | None = None
    role: str = "default"
    command: tuple[str, ...] = ()  # under `exec`, in place of the script and its arguments

    def marker(self, number: int) -> str:
        """The id that marks the processes of the job's run with this number."""
        return f"{self.run_id}.{number}" if number > 1 else self.run_id


@dataclass(frozen=True)
class Serving:
    """The settings that only `distdebug serve` has."""

    job_file: str
    address: str | None
    version: str


def is_option_variable(name: str) -> bool:
    """Whether an environment variable stands for a flag, as DISTDEBUG_NPROC does for -n."""
    return name.startswith("DISTDEBUG_") and name != "DISTDEBUG_LOG"
