"""Checks the options of `run`, `exec` or `serve`, and turns them into a JobSpec."""

from __future__ import annotations

import functools
import math
import os
import re
import sys
import uuid
from collections.abc import Sequence
from typing import Any

from distdebug.cli import other_launchers, targets
from distdebug.cli.torchrun_variables import TorchrunVariables
from distdebug.display.direct import say
from distdebug.host import gpus
from distdebug.model import recording
from distdebug.model.errors import UsageError
from distdebug.model.python_command import is_launcher
from distdebug.model.ranks import MAX_RANKS, as_count, parse_ranks
from distdebug.model.spec import DEFAULT_GRACE, DEFAULT_WITHOUT_GPUS, JobSpec
from distdebug.model.user_code import package_name

_CHECKS = ("check_collectives", "check_nan", "check_replicas")
_TAKEN_AS_GIVEN = (
    "debug_host",
    "exit_on_hang",
    "exit_on_stall",
    "keep_compile",
    "keep_timeouts",
    "port",
    "post_mortem",
    "terminal",
)


def build_spec(command: Sequence[str], values: dict[str, Any]) -> JobSpec:
    other_launchers.check(values)
    if not command:
        raise UsageError("name the script to run: distdebug run -n 4 train.py")
    values = {**values, "nproc": values.get("short_nproc") or values["nproc"]}
    defaults = TorchrunVariables(values, say)
    defaults.take_simple_options(command[0])
    for variable in ("PET_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"):
        defaults.take("grace", variable, _grace)
    visible = _gpus(values, are_counted=values["nproc"] in (None, "auto", "gpu"))
    defaults.take("nproc", "PET_NPROC_PER_NODE", lambda text: _world_size(text, visible or []))
    world_size = _world_size(values["nproc"], visible or [])
    if values["fork"] and sys.platform != "linux":
        raise UsageError("--fork is safe only on Linux; leave it out")
    possible = _possible_ranks(world_size)
    debugging = _debugging(values, possible)
    show_ranks = _rank_set("--show-ranks", values["show_ranks"], possible)
    if show_ranks is None:
        parse_filter = functools.partial(_rank_set, "--local-ranks-filter", world_size=world_size)
        defaults.take("local_ranks_filter", "PET_LOCAL_RANKS_FILTER", parse_filter)
        show_ranks = parse_filter(values.get("local_ranks_filter") or None)
    python = targets.find_interpreter(values["python"])
    if not values["is_module"]:
        targets.check_script(command)
    if values["is_module"] or values["python"]:
        targets.check_interpreter(python, command[0] if values["is_module"] else "")
    if is_launcher(command[0]):
        line = targets.exec_line(["python", "-m", *command] if values["is_module"] else command)
        say(f"{command[0]} starts ranks that `run` does not follow; to debug them use `{line}`")
    return JobSpec(
        python=python,
        target=command[0],
        is_module=values["is_module"],
        args=tuple(command[1:]),
        world_size=world_size,
        run_id=str(uuid.uuid4()),
        gpus=None if visible is None else tuple(visible),
        picks_gpus=values["gpus"] is not None,
        share_ray=values["share_ray"],
        fork=values["fork"],
        cold=values["cold"],
        pass_local_rank=values["pass_local_rank"],
        show_ranks=show_ranks,
        log_dir=values["log_dir"],
        master_port=other_launchers.store_port(values),
        rdzv_id=values.get("rdzv_id"),
        role=values.get("role") or "default",
        **debugging,
        **_local(values),
    )


def build_command_spec(command: Sequence[str], values: dict[str, Any]) -> JobSpec:
    """The world size is 1 until the command's ranks say otherwise."""
    targets.check_command(command)
    visible = _gpus({**values, "gpus": None}, are_counted=False)
    return JobSpec(
        python="",
        target="",
        is_module=False,
        args=(),
        world_size=1,
        run_id=str(uuid.uuid4()),
        command=tuple(command),
        gpus=None if visible is None else tuple(visible),
        **_debugging(values, MAX_RANKS),
        **_local(values),
    )


def _local(values: dict[str, Any]) -> dict[str, Any]:
    """Return the JobSpec fields for the options that `run` and `exec` have, and `serve` lacks."""
    names = ("cpu", "keep_children", "keep_network", "share_gpus", "skip_workers", "watch")
    return {"grace": _grace(values["grace"]), **{name: values[name] for name in names}}


def build_served_spec(values: dict[str, Any]) -> JobSpec:
    size = as_count(text := values["world_size"]) or 0
    if not 1 <= size <= MAX_RANKS:
        raise UsageError(
            f"--world-size {text[:40]} cannot work; give a number from 1 to {MAX_RANKS}"
        )
    # Once `serve` has exited, only the script's own timeouts can end a hang.
    is_only_watched = not (values["debug_rank"] or values["terminal"] or values["post_mortem"])
    values["keep_timeouts"] |= (
        values["exit_on_hang"] or values["exit_on_stall"]
    ) and is_only_watched
    return JobSpec(
        "", "", False, (), size, str(uuid.uuid4()), grace=None, **_debugging(values, size)
    )


def _debugging(values: dict[str, Any], world_size: int) -> dict[str, Any]:
    """Return the JobSpec fields for the debugging options that every command has."""
    if values["terminal"] and values["no_wait"]:
        raise UsageError("--terminal stops before the first line, so leave --no-wait out")
    chosen = values["debug_rank"] or ("all" if values["terminal"] else values["debug_rank"])
    return {
        "debug_ranks": _rank_set("--debug-rank", chosen, world_size) or frozenset(),
        "debug_packages": tuple(
            package_name(name) for names in values["debug_package"] for name in names.split(",")
        ),
        "recording": _recording(values),
        "wait": not values["no_wait"],
        "hang_after": _hang_after(values["hang_after"]),
        **{name: values[name] or values["check"] for name in _CHECKS},
        **{name: values[name] for name in _TAKEN_AS_GIVEN},
    }


def _recording(values: dict[str, Any]) -> recording.Order | None:
    steps, budget = _record_steps(values), record_budget(values["record_budget"])
    if (folder := values["record"]) is None:
        return None
    recording.check_is_free(folder or ".", "--record")
    return recording.Order(os.path.abspath(folder), str(uuid.uuid4()), *steps, budget)


def _record_steps(values: dict[str, Any]) -> tuple[int, int]:
    if (text := values["record_steps"]) is None:
        return 0, recording.DEFAULT_STEPS - 1
    first, dash, last = (word.strip() for word in text.partition("-"))
    low, high = as_count(first), as_count(last if dash else first)
    if low is None or high is None or low > high:
        raise UsageError(f"--record-steps {text[:40]} cannot work; give a step or a range: 100-101")
    if values["record"] is None:
        raise UsageError("--record-steps goes with --record DIR; add that")
    return low, high


def record_budget(text: str | None) -> int:
    if text is None:
        return recording.DEFAULT_BUDGET
    if not (size := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT]?)(?:i?B)?", text.strip(), re.I)):
        raise UsageError(
            f"--record-budget {text[:40]} cannot work; give a size, such as 500M or 8G"
        )
    return int(float(size[1]) * 1024 ** " KMGT".index(size[2].upper() or " "))


def _possible_ranks(world_size: int) -> int:
    """Return how many ranks a rank set may name. Under -n 1 the script may start its own."""
    return MAX_RANKS if world_size == 1 else world_size


def check_for_later(values: dict[str, Any]) -> None:
    """Check the options that `init` stores. There may be more GPUs by the time they are used."""
    other_launchers.check(values)
    if values["terminal"]:
        raise UsageError("--terminal is not for an editor's configuration; leave it out")
    other_launchers.store_port(values)
    _hang_after(values["hang_after"])
    _grace(values["grace"])
    _record_steps(values)
    record_budget(values["record_budget"])
    counted_later = values["nproc"] in (None, "auto", "gpu", "cpu")
    world_size = MAX_RANKS if counted_later else _possible_ranks(_world_size(values["nproc"], []))
    _check_placement(values)
    _rank_set("--debug-rank", values["debug_rank"], world_size)
    _rank_set("--show-ranks", values["show_ranks"], world_size)


def _hang_after(seconds: float) -> float:
    if not seconds > 0:
        raise UsageError(f"--hang-after {seconds:g} cannot work; give seconds above 0, such as 30")
    return seconds


def _grace(text: str | None) -> float:
    try:
        seconds = DEFAULT_GRACE if text is None else float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise UsageError(
            f"--grace (--shutdown-timeout) {text!s:.40} cannot work; "
            "give a number of seconds, 0 or more"
        )
    return seconds


def _check_placement(values: dict[str, Any]) -> None:
    if values["cpu"] and (values["share_gpus"] or values["gpus"] is not None):
        other = "--share-gpus" if values["share_gpus"] else "--gpus"
        raise UsageError(f"--cpu uses no GPU, so leave out either it or {other}")


def _gpus(values: dict[str, Any], are_counted: bool) -> list[str] | None:
    """Return the job's GPUs, or None if start-up can skip the slow query to nvidia-smi."""
    _check_placement(values)
    if values["cpu"]:
        return []
    if values["gpus"] is not None:
        return gpus.pick(values["gpus"], say)
    visible = gpus.visible_gpus(say) if are_counted or values["share_gpus"] else gpus.listed_gpus()
    if values["share_gpus"] and not visible:
        raise UsageError("--share-gpus found no GPU to share; use --cpu, which needs none")
    return visible


def _world_size(text: str | None, visible: Sequence[str]) -> int:
    text = "auto" if text is None else text
    if text == "cpu":
        count = os.cpu_count() or 1
    elif text in ("auto", "gpu"):
        count = len(visible)
        if count == 0 and text == "gpu":
            raise UsageError("-n gpu found no GPU; give a number, such as -n 2")
        count = count or DEFAULT_WITHOUT_GPUS
    else:
        count = as_count(text) or 0
    if not 1 <= count <= MAX_RANKS:
        raise UsageError(
            f"-n {text[:40]} cannot be started; give a number from 1 to {MAX_RANKS}, or auto"
        )
    return count


def _rank_set(flag: str, text: str | None, world_size: int) -> frozenset[int] | None:
    try:
        return None if text is None else parse_ranks(text, world_size)
    except UsageError as error:
        raise UsageError(f"{flag}: {error}") from None
