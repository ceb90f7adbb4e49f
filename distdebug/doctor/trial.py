"""Runs a real job of two ranks, which must stop at a breakpoint and step over an all_reduce."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from distdebug.doctor.findings import FAILED, OK, Finding
from distdebug.model.spec import is_option_variable

_DEADLINE_SECONDS = 240
_LINES_QUOTED = 15
_SCRIPT = """\
import torch, torch.distributed as dist
dist.init_process_group("{backend}"); rank = dist.get_rank(); {choose_device}
x = torch.tensor([rank + 1.0], device="{device}"); dist.all_reduce(x.clone()); x.item()
dist.all_reduce(x); x.item()
dist.destroy_process_group()
"""
_ON_CPU = {"backend": "gloo", "device": "cpu", "choose_device": "pass"}
_ON_GPU = {"backend": "nccl", "device": "cuda", "choose_device": "torch.cuda.set_device(rank)"}
# Other checks report these warnings, with their own advice.
_CHECKED_ELSEWHERE = re.compile("is newer than|flight recorder|nvidia-smi")
_COMMANDS = "b 4\nc\np x.item()\nn\np x.item()\n"
_EXPECTED = {
    "stop at a breakpoint": "stopped at trial.py:4",
    "show their values": "rank 0: 1.0\nrank 1: 2.0",
    "step over an all_reduce": "ranks 0-1: 3.0",
}


def run_trial(python: str, found: dict[str, Any]) -> Iterator[Finding]:
    """Run the trial, over NCCL if torch sees a GPU. `found` is from `software.take_inventory`."""
    began = time.monotonic()
    gpus = len(found.get("gpus") or ()) if "nccl" in found["backends"] else 0
    try:
        code, answers, messages = _run(python, gpus)
    except OSError as error:
        advice = "make room for temporary files, or set TMPDIR to another folder"
        yield Finding(FAILED, "trial", f"cannot write its script ({error.strerror})", advice)
        return
    missed = [what for what, text in _EXPECTED.items() if text not in answers]
    warnings = [line for line in messages.splitlines() if line.startswith("distdebug: warning")]
    warnings = [line for line in warnings if not _CHECKED_ELSEWHERE.search(line)]
    if missed or code != 0 or warnings:
        problem = [*missed, "end well" if code != 0 else "run without a warning"][0]
        quoted = [line[:200] for line in (answers + messages).splitlines()[-_LINES_QUOTED:]]
        advice = "mend what is listed above; if nothing is, report this output as a bug"
        yield Finding(
            FAILED, "trial", "\n".join([f"two ranks did not {problem}:", *quoted]), advice
        )
    else:
        seconds = time.monotonic() - began
        ranks = ("gloo ranks", "NCCL ranks on one GPU", "NCCL ranks")[min(gpus, 2)]
        fact = f"two {ranks} stopped at a breakpoint and stepped together, in {seconds:.0f} s"
        yield Finding(OK, "trial", fact)


def _run(python: str, gpus: int) -> tuple[int | None, str, str]:
    environment = {
        k: v for k, v in os.environ.items() if not (is_option_variable(k) or k.startswith("PET_"))
    }
    with tempfile.TemporaryDirectory() as folder:
        with open(script := os.path.join(folder, "trial.py"), "w") as file:
            file.write(_SCRIPT.format(**(_ON_GPU if gpus else _ON_CPU)))
        options = ["-n", "2", "--terminal", "--cold", "--python", python]
        if gpus == 1:
            options.append("--share-gpus")
        try:
            done = subprocess.run(
                [sys.executable, "-m", "distdebug", "run", *options, script],
                input=_COMMANDS.encode(),
                capture_output=True,
                env=environment,
                timeout=_DEADLINE_SECONDS,
            )
            code, streams = done.returncode, (done.stdout, done.stderr)
        except subprocess.TimeoutExpired as error:  # the job's guardian ends the ranks
            code, streams = -1, (error.stdout or b"", error.stderr or b"")
    return code, streams[0].decode(errors="replace"), streams[1].decode(errors="replace")
