"""Teaches debugpy the arguments that distdebug's session adds to `attach` and `setBreakpoints`."""

from __future__ import annotations

import functools
import os
import sys
from typing import TYPE_CHECKING, Any

from distdebug.model import user_code
from distdebug.rank.core import frames
from distdebug.rank.core.patching import Function, PatchedCall, observe, replace
from distdebug.rank.debugger.backends.pydevd_core import part

if TYPE_CHECKING:
    from distdebug.rank.debugger.backends.pydevd_core import Pydevd


def debug_packages(backend: Pydevd) -> None:
    """Make the debugger take the packages that the user debugs for part of the project."""

    def in_project(original: Function, file: str) -> bool:
        return bool(original(file)) or user_code.is_debugged(file)

    def configure(call: PatchedCall) -> None:
        frames.debug_packages(call["args"].get("distdebugPackages", ()))

    replace(backend.pydb._files_filtering, "in_project_roots", in_project)
    if backend.is_first_in_process:  # debugpy clears its caches as it applies the other options
        observe(_processor(), "_set_debug_options", configure)


def change_single_breakpoints() -> None:
    """Let a request add and remove single breakpoints, where debugpy would set them all again.

    With `distdebugRemoves`, a request removes the breakpoints that were asked for at those lines,
    and keeps the others. Every answer has `distdebugCanRemove`, so the session knows that it can.
    If a breakpoint is refused, `distdebugFolders` says where the rank has its code.
    """

    def set_breakpoints(original: Function, processor: Any, pydb: Any, request: Any) -> Any:
        lines = request.arguments.kwargs.get("distdebugRemoves")
        if lines is not None:
            processor.api.remove_all_breakpoints = functools.partial(_remove, processor.api, lines)
        try:
            response = original(processor, pydb, request)
        finally:
            vars(processor.api).pop("remove_all_breakpoints", None)
        response.as_dict["body"]["distdebugCanRemove"] = True
        if not all(point["verified"] for point in response.as_dict["body"].get("breakpoints", ())):
            response.as_dict["body"]["distdebugFolders"] = _folders()
        return type(response)(response.id, response.seq, response.as_dict, is_json=True)

    @functools.lru_cache(maxsize=1)
    def lines_of(original: Function, file: str, version: object) -> list[int]:
        return list(original(file))

    def code_lines(original: Function, source: Any) -> Any:
        """debugpy compiles the file anew for each breakpoint."""
        if not isinstance(source, str):
            return original(source)
        status = os.stat(source)
        return lines_of(original, source, (status.st_mtime_ns, status.st_size))

    replace(_processor(), "on_setbreakpoints_request", set_breakpoints)
    replace(part("pydevd_api"), "_get_code_lines", code_lines)


def _folders() -> list[str]:
    """The working folder, and the import path without Python's own folders."""
    # Until the script begins, its folder is not on that path, and the script is sys.argv[1].
    scripts = [os.path.dirname(script) for script in sys.argv[1:2] if os.path.isfile(script)]
    own = [folder for folder in sys.path if not folder.startswith((sys.prefix, sys.base_prefix))]
    return [os.path.abspath(folder) for folder in (".", *scripts, *own)]


def _remove(api: Any, lines: list[int], pydb: Any, file: str) -> None:
    wanted = set(lines)
    for _, given in list(pydb.api_received_breakpoints.values()) if wanted else ():
        given_file, kind, number, line = given[:4]
        if line in wanted and given_file == file:
            api.remove_breakpoint(pydb, file, kind, number)


def _processor() -> Any:
    return part("pydevd_process_net_command_json").PyDevJsonCommandProcessor
