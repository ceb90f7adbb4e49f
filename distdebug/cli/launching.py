"""What the commands that run a job share: an outer debugger, and the prompt."""

from __future__ import annotations

import asyncio
import dataclasses
import os
from typing import TYPE_CHECKING, Any, NamedTuple

from distdebug.frontends import outer_debugger
from distdebug.launcher.debug import external
from distdebug.model.errors import UsageError
from distdebug.model.spec import EDITOR_RANKS_VARIABLE, JobSpec

if TYPE_CHECKING:
    from distdebug.dap.channel import Channel
    from distdebug.display.screen import Screen
    from distdebug.host.keyboard import Keyboard
    from distdebug.launcher.debug.interface import FrontEnd
    from distdebug.launcher.jobs.local import LocalJob
    from distdebug.terminal.prompt import Prompt


class OuterEditor(NamedTuple):
    """How the editor that runs the launcher is served. One of the fields is set."""

    front_end: FrontEnd | None = None
    fallback: external.ExternalDebugger | None = None


def take_over_editor(values: dict[str, Any]) -> OuterEditor | None:
    """If an editor's debugger runs the launcher, take its connection and choose ranks to debug."""
    if (outer := outer_debugger.find()) is None:
        return None
    from distdebug.frontends import takeover

    outer_debugger.keep_away()
    try:
        editor = OuterEditor(front_end=takeover.take_connection(outer))
    except takeover.CannotTakeOver as error:
        editor = OuterEditor(fallback=external.for_ranks(str(error)))
    if values["terminal"]:
        raise UsageError("this run is already under an editor's debugger; leave --terminal out")
    values["debug_rank"] = values["debug_rank"] or os.environ.get(EDITOR_RANKS_VARIABLE) or "0"
    return editor


def run_job(kind: type[LocalJob], spec: JobSpec, editor: OuterEditor | None) -> int:
    prompts: list[Prompt] = []

    def open_prompt(channel: Channel, screen: Screen, keyboard: Keyboard) -> Prompt:
        prompts.append(make_prompt(channel, screen, keyboard))
        return prompts[-1]

    async def launch() -> int:
        if editor is None:
            job = kind(spec, make_prompt=open_prompt)
        elif editor.fallback is None:
            job = kind(spec, front_end=editor.front_end)
        else:  # the editor would open a session for each worker, at every epoch
            job = kind(dataclasses.replace(spec, skip_workers=True), editor.fallback)
        exit_code = await job.run()
        return 2 if any(prompt.has_refused_input for prompt in prompts) else exit_code

    return asyncio.run(launch())


def make_prompt(channel: Channel, screen: Screen, keyboard: Keyboard) -> Prompt:
    from distdebug.terminal.prompt import Prompt

    return Prompt(channel, screen, keyboard, owns_job=True)
