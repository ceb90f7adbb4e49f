"""Which keys of an attach or launch request are for the ranks' debuggers, and which for the job."""

from __future__ import annotations

from distdebug.dap.framing import Json

# Only these keys go to the ranks. The rest of a request can hold the whole environment.
_RANK_SETTINGS = (
    "autoReload",
    "breakOnSystemExit",
    "breakOnSystemExitZero",
    "clientOS",
    "debugStdLib",
    "distdebugPackages",
    "django",
    "flask",
    "jinja",
    "justMyCode",
    "maxExceptionStackFrames",
    "pathMappings",
    "resolveSymlinks",
    "rules",
    "showReturnValue",
    "variablePresentation",
)
_JOB_SETTINGS = (
    "args",
    "console",
    "cwd",
    "env",
    "module",
    "noDebug",
    "program",
    "python",
    "stopOnEntry",
)


def named_for_ranks(arguments: Json) -> Json:
    return {name: arguments[name] for name in _RANK_SETTINGS if name in arguments}


def for_ranks(arguments: Json) -> Json:
    options = arguments.get("debugOptions") or []
    settings = named_for_ranks(arguments)
    # debugpy keeps what the last editor chose, so its defaults are spelled out.
    settings.setdefault("justMyCode", not ("DebugStdLib" in options or settings.get("debugStdLib")))
    settings.setdefault("showReturnValue", "ShowReturnValue" in options)
    if "WindowsClient" in options:
        settings.setdefault("clientOS", "windows")
    return settings


def is_same_job(first: Json, second: Json) -> bool:
    return all(first.get(name) == second.get(name) for name in _JOB_SETTINGS)
