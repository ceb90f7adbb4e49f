"""The session's DAP capabilities, which an editor asks for before any rank has connected."""

from __future__ import annotations

from distdebug.dap.channel import Channel
from distdebug.dap.framing import Json

CAPABILITIES: Json = {
    "supportsClipboardContext": True,
    "supportsCompletionsRequest": True,
    "supportsConditionalBreakpoints": True,
    "supportsConfigurationDoneRequest": True,
    "supportsDelayedStackTraceLoading": True,
    "supportsEvaluateForHovers": True,
    "supportsExceptionInfoRequest": True,
    "supportsExceptionOptions": True,
    "supportsFunctionBreakpoints": True,
    "supportsGotoTargetsRequest": True,
    "supportsHitConditionalBreakpoints": True,
    "supportsLogPoints": True,
    "supportsModulesRequest": True,
    "supportsRestartRequest": True,
    "supportsSetExpression": True,
    "supportsSetVariable": True,
    "supportsSingleThreadExecutionRequests": True,
    "supportsStepInTargetsRequest": True,
    "supportsTerminateRequest": True,
    "supportsValueFormattingOptions": True,
    "exceptionBreakpointFilters": [
        {"filter": "raised", "label": "Raised Exceptions", "default": False},
        {"filter": "uncaught", "label": "Uncaught Exceptions", "default": True},
        {"filter": "userUnhandled", "label": "User Uncaught Exceptions", "default": False},
    ],
}


def answer_initialize(editor: Channel, request: Json, owns_job: bool = False) -> bool:
    """Answer an `initialize` request. Return whether the editor can be served."""
    given = request.get("arguments")
    editor.abilities = given = given if isinstance(given, dict) else {}
    if given.get("linesStartAt1") is False or given.get("pathFormat") == "uri":
        reason = 'distdebug needs "linesStartAt1": true and "pathFormat": "path"; set the client so'
        editor.refuse(request, reason, show_user=True)
        return False
    # A job cannot outlive the editor that owns it, so do not offer that editor a detach.
    editor.respond(request, {**CAPABILITIES, "supportTerminateDebuggee": not owns_job})
    return True
