"""`distdebug serve`."""

from __future__ import annotations

from typing import Any

import click

import distdebug
from distdebug.cli import options


@click.command(
    short_help="Debug ranks that torchrun, Slurm or Ray starts, on any machines.",
    params=options.SERVE_OPTIONS,
)
def serve(job_file: str, address: str | None, **values: Any) -> int:
    """Be the launcher for ranks that something else starts. They are never ended from here.

    \b
      distdebug serve --world-size 16 --job-file job.json --address 0.0.0.0
      torchrun --nnodes 2 ... -m distdebug join --job-file job.json train.py
      srun python -m distdebug join --job-file job.json train.py

    A rank set is 2, 0,3-5 or all. Each option also reads DISTDEBUG_<NAME>.
    """
    import asyncio

    from distdebug.cli.launching import make_prompt
    from distdebug.cli.spec import build_served_spec
    from distdebug.launcher.jobs.served import ServedJob
    from distdebug.model.spec import Serving

    spec = build_served_spec(values)

    async def listen() -> int:
        serving = Serving(job_file, address, distdebug.__version__)
        return await ServedJob(spec, serving, make_prompt).run()

    return asyncio.run(listen())
