"""Derives torch.distributed's environment variables from those that srun gives a task."""

from __future__ import annotations

import re
from collections.abc import Mapping

# MASTER_PORT stays below the kernel's range of ephemeral ports.
_FIRST_PORT, _PORTS = 15000, 15000
_STEPS_APART = 16


def torch_variables(env: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to `env`. Empty outside a Slurm step, or under torchrun."""
    if "RANK" in env or not {"SLURM_PROCID", "SLURM_STEP_ID"} <= env.keys():
        return {}
    found = {
        "RANK": env["SLURM_PROCID"],
        "LOCAL_RANK": env.get("SLURM_LOCALID"),
        "WORLD_SIZE": env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS"),
        "GROUP_RANK": env.get("SLURM_NODEID"),
        "LOCAL_WORLD_SIZE": _tasks_here(env),
        "MASTER_ADDR": _first_host(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "")),
        "MASTER_PORT": _port(env.get("SLURM_JOB_ID", ""), env["SLURM_STEP_ID"]),
    }
    return {name: value for name, value in found.items() if value and name not in env}


def _first_host(hosts: str) -> str:
    """The first host of a Slurm node list: gpu07 for `gpu[07-09,12],big1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _tasks_here(env: Mapping[str, str]) -> str | None:
    """This node's task count. Slurm's `2(x3),1` is two on each of three nodes, then one."""
    counts = env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE", "")
    nodes_before = _number(env.get("SLURM_NODEID", ""))
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d{1,9})\))?", counts):
        nodes_before -= int(nodes or 1)
        if nodes_before < 0:
            return str(tasks)
    return None


def _port(job: str, step: str) -> str:
    """A port that all tasks of a step agree on, and that other jobs and steps rarely get."""
    return str(_FIRST_PORT + (_number(job) * _STEPS_APART + _number(step)) % _PORTS)


def _number(text: str) -> int:
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else 0
