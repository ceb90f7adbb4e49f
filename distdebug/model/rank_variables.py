"""The environment variables through which launchers give a process its rank.

A process under `distdebug exec` may load this file without being a rank, so it imports nothing.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# Rank, local rank and world size, under Open MPI, MPICH or Intel MPI, MVAPICH, and Slurm.
OTHER_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS"),
)
# The restart count marks torchrun's rank 0 even if the user's shell has RANK=0 and LOCAL_RANK=0.
_LAUNCHERS = (("RANK", "LOCAL_RANK", "TORCHELASTIC_RESTART_COUNT", "WORLD_SIZE"), *OTHER_LAUNCHERS)
# Holds `NAME=value,...`: the ranks that a process has only inherited, and so cannot claim.
INHERITED_VARIABLE = "_DISTDEBUG_INHERITED"


def as_inherited(env: Mapping[str, str]) -> str:
    """The value of INHERITED_VARIABLE for the children of a process with this environment."""
    names = (name for *ranks, _ in _LAUNCHERS for name in ranks)
    return ",".join(f"{name}={env.get(name, '')}" for name in names)


def gives_new_rank(env: Mapping[str, str]) -> bool:
    """Whether a launcher has given this process a world size, and a rank that its parent lacks."""
    inherited = env.get(INHERITED_VARIABLE, "").split(",")
    return any(
        env.get(size) and env.get(name) and f"{name}={env[name]}" not in inherited
        for *ranks, size in _LAUNCHERS
        for name in ranks
    )
