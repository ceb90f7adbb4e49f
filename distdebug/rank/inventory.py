"""Reports an interpreter's Python, torch and GPUs to `doctor`, which runs this file by path.

Facts are printed one JSON line at a time, since torch may crash the process.
"""

import sys


def main() -> None:
    import json
    import platform

    def tell(**facts: object) -> None:
        print(json.dumps(facts), flush=True)

    tell(python=platform.python_version())
    try:
        torch = __import__("torch")
        dist = __import__("torch.distributed").distributed
        names = ("gloo", "nccl", "mpi") if dist.is_available() else ()
        native = getattr(torch._C, "_distributed_c10d", None)
        tell(
            torch=torch.__version__,
            backends=[name for name in names if getattr(dist, f"is_{name}_available")()],
            records_gloo=hasattr(native, "_dump_fr_trace"),
            records_nccl=hasattr(dist.ProcessGroup, "register_post_hook")
            if hasattr(native, "ProcessGroupNCCL2")
            else hasattr(native, "_dump_nccl_trace"),
            cuda=torch.version.cuda or getattr(torch.version, "hip", None),
        )
        tell(gpus=[torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())])
    except Exception as error:
        tell(error=f"{type(error).__name__}: {error}".splitlines()[0][:300])


if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # distdebug's modules would shadow others of the same name
    main()
