"""Cuts faulthandler's dump down to the thread that crashed, without our frames."""

from __future__ import annotations

import os

from distdebug.model.paths import PACKAGE_FOLDER

_OURS = f'  File "{PACKAGE_FOLDER}{os.sep}'


def crashed_stack(dump: str) -> list[str]:
    blocks = [block.splitlines() for block in dump.split("\n\n")]
    headers = [block for block in blocks if block and block[0].startswith("Fatal Python error")]
    current = [block for block in blocks if block and block[0].startswith("Current thread")]
    # With no current thread the crash was in native code: show where the script's threads were.
    threads = current or [block for block in blocks if block and block[0].startswith("Thread")]
    lines = [line for header in headers for line in header]
    for title, *frames in threads:
        own = [
            frame for frame in frames if not frame.startswith(_OURS) and "/debugpy/" not in frame
        ]
        if own:
            lines += [title, *own]
    return lines
