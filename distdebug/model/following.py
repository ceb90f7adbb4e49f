"""How distdebug follows Python processes that it does not start, through rank/sitecustomize.py."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import NamedTuple

from distdebug.model.paths import HOOK_FOLDER
from distdebug.model.rank_setup import RankSetup

# Each variable holds a Following, as JSON in hex: `colossalai run` passes variables on through a
# shell line, without escaping them. rank/sitecustomize.py repeats their names.
COMMAND_VARIABLE = "_DISTDEBUG_COMMAND"  # for every process under `distdebug exec`
CHILD_VARIABLE = "_DISTDEBUG_CHILD"  # for one interpreter that multiprocessing starts


class Following(NamedTuple):
    """What a followed process knows of the job before it has spoken to the launcher."""

    setup: RankSetup  # the job's options
    may_be_rank: bool = True
    patches_first: bool = False  # install a rank's patches before the process becomes one


class Arrival(NamedTuple):
    """What a process sends to the socket in the job's folder, to join the job."""

    rank: int
    world_size: int
    pid: int
    parent: int = 0  # under `run`, the rank of the process that has started this one
    local_rank: int = 0
    local_size: int = 0  # how many of the ranks are on this machine; 0 if unknown
    store: str = ""  # names where the ranks meet, which tells jobs apart; empty if unknown
    thread: str = ""  # the thread that does the rank's work, unless it is the main one
    is_in_init: bool = False  # the process is inside init_process_group
    worker: int | None = None  # the number of a DataLoader worker, whose rank is `rank`


def hook_folder(setup: RankSetup) -> str:
    return os.path.join(str(setup.job_folder), HOOK_FOLDER)


def hook_variables(name: str, following: Following, env: Mapping[str, str]) -> dict[str, str]:
    """The variables that make a new interpreter with this environment run the hook."""
    folders = filter(None, [hook_folder(following.setup), env.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(folders), name: json.dumps(following).encode().hex()}
