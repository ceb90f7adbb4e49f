"""Which process is a rank under `exec`, and to which job it belongs."""

import pytest

from distdebug.launcher.ranks.admission import Claim, Holder, Kin, Place, place
from distdebug.model import python_command, rank_variables

RANK_0 = Claim(0, 2, "29500")
RANK_1 = RANK_0._replace(rank=1)
IN_INIT = RANK_0._replace(is_in_init=True)


@pytest.mark.parametrize(
    ("claim", "holders", "expected"),
    [
        (RANK_0, [], Place.NEW_JOB),
        (RANK_1, [Holder(RANK_0)], Place.JOIN),
        (RANK_1, [Holder(RANK_0, is_alive=False)], Place.JOIN),  # a peer that was quick to end
        (RANK_1._replace(store=""), [Holder(RANK_0)], Place.JOIN),
        (RANK_1._replace(store=""), [Holder(RANK_0, is_alive=False)], Place.NEW_JOB),
        (RANK_1._replace(store="29501"), [Holder(RANK_0)], Place.BUSY),
        (RANK_1._replace(world_size=4), [Holder(RANK_0)], Place.BUSY),
        (RANK_0, [Holder(RANK_0)], Place.UNPROVEN),
        (IN_INIT, [Holder(RANK_0)], Place.BUSY),
        # A log filter or a monitor has seen the rank's variables first.
        (IN_INIT, [Holder(RANK_0, uses_torch=False), Holder(RANK_1)], Place.JOIN),
        (IN_INIT._replace(world_size=4), [Holder(RANK_0, uses_torch=False)], Place.NEW_JOB),
        # Lightning's first process starts the others before it has a group.
        (RANK_1, [Holder(RANK_0, kin=Kin.ANCESTOR)], Place.JOIN),
        (RANK_0, [Holder(RANK_1, kin=Kin.DESCENDANT)], Place.JOIN),
        # A wrapper, an os.exec and a preparing step give their rank up.
        (RANK_0, [Holder(RANK_0, kin=Kin.ANCESTOR), Holder(RANK_1)], Place.JOIN),
        (RANK_0, [Holder(RANK_0, False, True, kin=Kin.SAME), Holder(RANK_1)], Place.JOIN),
        (RANK_0, [Holder(RANK_0, is_alive=False), Holder(RANK_1)], Place.JOIN),
        (RANK_0, [Holder(RANK_0, is_alive=False, has_failed=True), Holder(RANK_1)], Place.JOIN),
        (RANK_0, [Holder(RANK_0, False, has_failed=True), Holder(RANK_1, False)], Place.NEW_JOB),
        (RANK_0, [Holder(RANK_0, is_alive=False, has_group=True), Holder(RANK_1)], Place.BUSY),
        (RANK_0, [Holder(RANK_0, False, True), Holder(RANK_1, False, True)], Place.NEW_JOB),
        # A checkpoint writer forms a group of its own.
        (Claim(0, 2, "7"), [Holder(RANK_0, has_group=True, kin=Kin.ANCESTOR)], Place.HELPER),
        # pytest has run a one-rank test in its own process, and then spawns ranks.
        (RANK_0, [Holder(Claim(0, 1, ""), has_group=True, kin=Kin.ANCESTOR)], Place.NEW_JOB),
    ],
)
def test_place(claim, holders, expected):
    assert place(claim, holders, is_open=True) is expected


def test_nobody_joins_a_job_that_is_ending():
    assert place(RANK_1, [Holder(RANK_0)], is_open=False) is Place.BUSY
    assert place(RANK_1, [Holder(RANK_0, is_alive=False)], is_open=False) is Place.NEW_JOB


@pytest.mark.parametrize(
    ("parent", "added", "expected"),
    [
        ("", "RANK=0 WORLD_SIZE=2", True),
        ("", "LOCAL_RANK=1 WORLD_SIZE=2", True),
        ("", "RANK=0", False),
        ("", "WORLD_SIZE=2", False),
        ("RANK=0 WORLD_SIZE=2", "", False),
        ("RANK=0 WORLD_SIZE=2", "LOCAL_RANK=0", True),
        ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=1", "TORCHELASTIC_RESTART_COUNT=0", True),
        ("RANK=1 WORLD_SIZE=16", "RANK=11", True),
        ("", "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", True),
        ("SLURM_PROCID=0 SLURM_NTASKS=2", "", False),
        ("SLURM_PROCID=0 SLURM_NTASKS=2", "SLURM_PROCID=1", True),
    ],
)
def test_only_a_rank_that_the_parent_lacks_is_new(parent, added, expected):
    parent, added = (dict(pair.split("=") for pair in text.split()) for text in (parent, added))
    env = {
        **parent,
        **added,
        rank_variables.INHERITED_VARIABLE: rank_variables.as_inherited(parent),
    }
    assert rank_variables.gives_new_rank(env) is expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("/venv/bin/torchrun", True),
        ("torch.distributed.launch", True),
        ("deepspeed.launcher.launch", True),
        ("accelerate", True),
        ("deepspeed_train.py", False),
        ("torchrun/train.py", False),
    ],
)
def test_known_launchers(name, expected):
    assert python_command.is_launcher(name) is expected
