"""Tells the user about GPUs: at the job's start, and after a failure that concerns GPUs."""

from __future__ import annotations

import asyncio
import contextlib
import re
import threading
from collections.abc import Callable

from distdebug.host import gpus
from distdebug.model.ranks import group_ranks, name_ranks
from distdebug.model.spec import JobSpec

EMULATING = "--cpu: CUDA and NCCL are emulated on the CPU and gloo; no GPU is used"
_LAST_CHANCE_SECONDS = 1.0
_SAME = re.compile("duplicate GPU|using the same GPU", re.IGNORECASE)
_TOO_FEW = re.compile(
    r"invalid device (ordinal|id)|GPU device may be out of range"
    r"|device_id \S+ is out of range|ranks but only \d+",
    re.IGNORECASE,
)
_NONE = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|doesn't have NCCL|no GPUs found"
    r"|_cuda_setDevice|Cannot access accelerator",
    re.IGNORECASE,
)
# What torch and libraries say when they find that the GPU, or NCCL, is not real. The mere word CUDA
# proves nothing, since the script's own errors and file names have it too.
_NOT_EMULATED = re.compile(
    r"distdebug --cpu cannot emulate"
    r"|has no attribute '(_cuda_|_nccl|ProcessGroupNCCL)|instantiate dummy base class"
    r"|Cannot initialize CUDA|not linked with support for cuda|arguments from the '\w*CUDA' backend"
    r"|lib(cuda|nvidia|nccl|cudnn|cublas)\S*\.so|CUDA (driver|error)|CUDA_HOME|NVMLError"
    r"|\d active drivers|associated with device type cuda|getFuture not implemented"
    r"|(Backend |ProcessGroup)gloo (does not|doesn't)|with Gloo$|Invalid scalar type"
    r"|InductorError: .*(not (yet )?supported|NotImplemented).*CPU"
    r"|(Import|ModuleNotFound)Error: .*(cuda|nccl|triton|flash_attn|transformer_engine)"
    r"|(must|needs? to) (be|reside) (\w+ ){0,2}(CUDA|GPU)\b|Expected \S*is_cuda\b"
    r"|expected (\w+ ){0,4}(CUDA|GPU) (tensor|device)"
    r"|only (\w+ ){1,2}(on|for|with) (CUDA|GPU|NCCL)",
    re.IGNORECASE | re.MULTILINE,
)


def announce(spec: JobSpec, say: Callable[[str], None]) -> asyncio.Future[None]:
    """Say which rank has which GPU. nvidia-smi can take seconds, so it runs on a thread."""
    loop = asyncio.get_running_loop()
    done = loop.create_future()

    warnings: list[str] = []

    def report(visible: list[str]) -> None:
        if not done.done():
            done.set_result(None)
            for line in [*warnings, *_lines(spec, visible)]:
                say(line)

    def query() -> None:
        visible = gpus.visible_gpus(warnings.append, is_awaited=False)
        with contextlib.suppress(RuntimeError):  # the job has ended
            loop.call_soon_threadsafe(report, visible)

    if spec.gpus is None:
        threading.Thread(target=query, daemon=True).start()
    else:
        report(list(spec.gpus))
    return done


async def finish_announcing(announcing: asyncio.Future[None]) -> None:
    await asyncio.wait([announcing], timeout=_LAST_CHANCE_SECONDS)
    announcing.cancel()


def advice(spec: JobSpec, evidence: str) -> str | None:
    if spec.cpu:
        return (
            "--cpu only emulates a GPU. Custom kernels, and libraries that call CUDA themselves, "
            "need a real one, which --share-gpus can give to several ranks"
            if _NOT_EMULATED.search(evidence) or _NONE.search(evidence)
            else None
        )
    if not spec.share_gpus and _SAME.search(evidence):
        return (
            "several ranks have used one GPU. Each must first call torch.cuda.set_device with its "
            "LOCAL_RANK. With fewer GPUs than ranks, add --share-gpus or --cpu"
        )
    if not spec.share_gpus and (_TOO_FEW.search(evidence) or _NONE.search(evidence)):
        return (
            "the script needs more GPUs than it has. --share-gpus puts several ranks on one GPU, "
            "and --cpu runs it with none"
        )
    return None


def _lines(spec: JobSpec, visible: list[str]) -> list[str]:
    if spec.cpu:
        return [EMULATING]
    if not visible:
        return []
    ranks_gpus = {r: gpus.gpu_of(r, visible, spec.share_gpus) for r in range(spec.world_size)}
    groups = group_ranks(ranks_gpus)
    places = (
        f"{name_ranks(ranks)} on {f'GPU {gpu}' if gpu else 'no GPU'}"
        for gpu, ranks in groups.items()
    )
    lines = [", ".join(places)]
    if None in groups:
        lines.append(
            f"there are more ranks than GPUs ({spec.world_size} and {len(visible)}). That is fine "
            "for gloo; otherwise use --share-gpus or --cpu"
        )
    return lines
