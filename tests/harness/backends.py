"""The backends that a test's ranks can run on: gloo, and both of torch's backends for NCCL.

TEST_CUDA says where NCCL runs. It is `gpu` for this machine's GPUs and this interpreter's torch, or
a virtual environment in which the stand-in has been built. The default is scripts/setup-cuda's.
"""

import os
import re
import sys
from pathlib import Path

import pytest

from harness.versions import version_of

_WHERE = os.environ.get("TEST_CUDA") or Path(__file__).parents[2] / ".venv" / "cuda"
IS_REAL_GPU = _WHERE == "gpu"
# distdebug's line on which rank has which GPU.
PLACEMENT = re.compile(r"^distdebug: ranks? [\d,-]+ on GPU .*\n", re.MULTILINE)


class Backend:
    def __init__(self, name, folder):
        self.name = name
        self.on_gpu = name != "gloo"
        self.env = {"TEST_BACKEND": "nccl" if self.on_gpu else "gloo"}
        self.torch_version = _cuda_torch_version() if self.on_gpu else version_of("torch")[:2]
        if not self.on_gpu:
            return
        if name == "nccl2" and self.torch_version != (2, 14):
            pytest.skip("only torch 2.14 has a choice of backends for NCCL")
        self.env |= {
            "TORCH_DIST_USE_NCCL2": "1" if name == "nccl2" else None,
            # torch has several warnings about how NCCL is used, which tests do not want to see.
            "TORCH_CPP_LOG_LEVEL": "ERROR",
            "PYTHONWARNINGS": "ignore",
            **(_on_real_gpus() if IS_REAL_GPU else _on_stand_in(folder)),
        }

    def device(self, rank):
        """As distdebug shows it, and as a pattern, since real GPUs may be shared."""
        if not self.on_gpu:
            return "cpu"
        return r"cuda:\d+" if IS_REAL_GPU else f"cuda:{rank}"


def _cuda_torch_version():
    if IS_REAL_GPU:
        return version_of("torch")[:2]
    found = list(Path(_WHERE).glob("lib/*/site-packages/torch-*.dist-info"))
    assert found, f"{_WHERE} has no torch; run scripts/setup-cuda"
    return tuple(map(int, re.findall(r"\d+", found[0].name)[:2]))


def _on_real_gpus():
    """With a GPU for each rank, --share-gpus changes no number."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible, "DISTDEBUG_SHARE_GPUS": "1"}


def _on_stand_in(folder):
    built = Path(_WHERE).resolve() / "stand-in"
    return {
        "DISTDEBUG_PYTHON": str(built.parent / "bin" / "python"),
        "LD_PRELOAD": str(built / "libstand_in.so"),
        "LD_LIBRARY_PATH": str(built),
        "PATH": f"{built / 'bin'}:{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": None,
        "STAND_IN_FOLDER": str(folder / "stand-in"),
    }


_NCCL_MARKS = [pytest.mark.nccl, pytest.mark.full]
NCCL = [pytest.param(name, marks=_NCCL_MARKS) for name in ("nccl", "nccl2")]
# For its time limit, CI runs a test that also runs on gloo on only one of NCCL's backends.
ALL = ["gloo", NCCL[0], pytest.param("nccl2", marks=[*_NCCL_MARKS, pytest.mark.exhaustive])]
EVERYWHERE_IN_CI = pytest.mark.parametrize("backend", ["gloo", *NCCL], indirect=True)
ON_NCCL = pytest.mark.parametrize("backend", NCCL, indirect=True)  # for what gloo does not do
ON_A_GPU = pytest.mark.parametrize(
    "backend", NCCL[:1], indirect=True
)  # for CUDA, whatever its NCCL
STAND_IN_ONLY = pytest.mark.skipif(IS_REAL_GPU, reason="it needs a switch of the stand-in")
# Importing torch in every rank is most of a short job's cost, so tests with many cases or ranks
# use --fork. On a real GPU they do not, since such runs are rare and should check the default.
FORK = ["--fork"] if sys.platform == "linux" and not IS_REAL_GPU else []
# By default, NCCL's watchdog allows a minute for dumps before it aborts.
ABORT_AT_ONCE = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "10"}
