"""Each rank's command line, environment and first message."""

from __future__ import annotations

import os
import string
from collections.abc import Mapping
from dataclasses import dataclass

from distdebug.model.addresses import LOOPBACK, LOOPBACK_VARIABLES
from distdebug.model.following import COMMAND_VARIABLE, Following, hook_variables
from distdebug.model.limits import NCCL_WITHOUT_TIMEOUTS
from distdebug.model.paths import BOOT_FILE
from distdebug.model.rank_setup import BREAKPOINT_HOOK, FOUND, RankSetup
from distdebug.model.rank_variables import INHERITED_VARIABLE, as_inherited
from distdebug.model.spec import DEFAULT_WITHOUT_GPUS, JobSpec
from distdebug.supervisor.process_tree import MARKER

# Variables left by an outer launcher. TORCHELASTIC_USE_AGENT_STORE would leave the store with no
# host.
_STALE_PREFIXES = ("TORCHELASTIC_", "MASTER_", "NODE_RANK")
_RANKS_WORTH_DYNAMO = 8


@dataclass(frozen=True)
class RankPlan:
    """One rank's command line and environment variables."""

    rank: int
    argv: list[str]
    env: dict[str, str]  # only what distdebug sets


def plan_ranks(
    spec: JobSpec, master_port: int, job_folder: str | None, inherited: Mapping[str, str]
) -> list[RankPlan]:
    shared = _shared_variables(spec, master_port, inherited)
    plans = []
    for rank in range(spec.world_size):
        env = {"RANK": str(rank), "LOCAL_RANK": str(rank), "ROLE_RANK": str(rank), **shared}
        if job_folder is not None:
            env["TORCHELASTIC_ERROR_FILE"] = os.path.join(job_folder, f"error{rank}.json")
        argv = [spec.python, BOOT_FILE, *(["-m"] if spec.is_module else []), spec.target]
        if spec.pass_local_rank:
            argv.append(f"--local-rank={rank}")
        plans.append(RankPlan(rank, [*argv, *(_for_rank(arg, rank) for arg in spec.args)], env))
    return plans


def _for_rank(argument: str, rank: int) -> str:
    """Fill in `${local_rank}` or `$local_rank`, as torchrun does.

    torchrun also turns `$$` into `$` in every argument. Here, one without the macro is left alone.
    """
    if "$local_rank" not in argument and "${local_rank}" not in argument:
        return argument
    return string.Template(argument).safe_substitute(local_rank=rank)


def setup_for(
    spec: JobSpec, rank: int, fault_fd: int, job_folder: str | None, relays_input: bool
) -> RankSetup:
    return RankSetup(
        rank=rank,
        world_size=spec.world_size,
        fault_fd=fault_fd,
        job_folder=job_folder,
        lift_timeouts=not spec.keep_timeouts,
        loopback_only=not spec.keep_network,
        eager=bool(spec.debug_ranks or spec.cpu or spec.check_nan or spec.recording)
        and not spec.keep_compile,
        post_mortem=spec.post_mortem,
        relays_input=relays_input,
        check_collectives=spec.check_collectives,
        check_nan=spec.check_nan,
        check_replicas=spec.check_replicas,
        emulates_gpus=spec.cpu,
        shared_gpus=len(spec.gpus or ()) if spec.share_gpus else 0,
        shares_ray=spec.share_ray,
        is_spare=False,
        watches_sources=spec.watch,
        follows_workers=job_folder is not None and not spec.skip_workers,
        debug_packages=spec.debug_packages,
        recording=spec.recording,
    )


def command_variables(
    spec: JobSpec, marker: str, job_folder: str, inherited: Mapping[str, str]
) -> dict[str, str]:
    """What `exec` adds to its command's environment."""
    listed = [gpu for gpu in inherited.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    # A process that has no rank yet is shown this many GPUs, under --cpu and --share-gpus.
    gpus = max(len(listed), DEFAULT_WITHOUT_GPUS)
    setup = setup_for(spec, 0, -1, job_folder, False)._replace(origin=FOUND, world_size=gpus)
    env = hook_variables(COMMAND_VARIABLE, Following(setup), inherited)
    hidden = ("CUDA_VISIBLE_DEVICES", *{"HIP_VISIBLE_DEVICES"} & inherited.keys())
    env |= dict.fromkeys(hidden if spec.cpu else (), "")
    return {**env, MARKER: marker, INHERITED_VARIABLE: as_inherited(inherited)}


def forked_modules(spec: JobSpec) -> list[str]:
    """What --fork imports once. Any optimizer imports dynamo, which takes as long as torch."""
    if not spec.fork:
        return []
    is_many = spec.world_size > _RANKS_WORTH_DYNAMO
    # dynamo lists torch.cuda's functions as it loads, so it must load after --cpu or --share-gpus
    # has replaced them.
    with_dynamo = is_many and not (spec.cpu or spec.share_gpus)
    return ["torch", "torch._dynamo"] if with_dynamo else ["torch"]


def gpu_list(spec: JobSpec, inherited: Mapping[str, str]) -> str | None:
    """The ranks' CUDA_VISIBLE_DEVICES."""
    is_ours = spec.cpu or spec.picks_gpus
    return ",".join(spec.gpus or ()) if is_ours else inherited.get("CUDA_VISIBLE_DEVICES")


def without_stale(inherited: Mapping[str, str]) -> dict[str, str]:
    return {k: v for k, v in inherited.items() if not k.startswith(_STALE_PREFIXES)}


def _shared_variables(spec: JobSpec, port: int, inherited: Mapping[str, str]) -> dict[str, str]:
    size = str(spec.world_size)
    env = {
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "ROLE_WORLD_SIZE": size,
        "ROLE_NAME": spec.role,
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": spec.rdzv_id or spec.run_id,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        "PYTHONUNBUFFERED": "1",
        MARKER: spec.run_id,
    }
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "PYTHONBREAKPOINT": BREAKPOINT_HOOK}
    if spec.cpu or spec.picks_gpus:
        env["CUDA_VISIBLE_DEVICES"] = gpu_list(spec, inherited) or ""
        if "HIP_VISIBLE_DEVICES" in inherited:  # on ROCm, overrides CUDA_VISIBLE_DEVICES
            env["HIP_VISIBLE_DEVICES"] = env["CUDA_VISIBLE_DEVICES"]
    if spec.picks_gpus and "CUDA_VISIBLE_DEVICES" not in inherited:
        defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # the numbers are nvidia-smi's
    if spec.share_ray and not spec.keep_network:
        defaults["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # 0 keeps Ray on loopback, on Linux too
    if spec.world_size > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    env.update({name: value for name, value in defaults.items() if not inherited.get(name)})
    if not spec.keep_network:
        env.update(LOOPBACK_VARIABLES)
    if not spec.keep_timeouts:
        env.update(NCCL_WITHOUT_TIMEOUTS)
    return env
