"""Prints in an editor's console. Lines are dropped, not waited on, if the editor falls behind."""

from __future__ import annotations

from distdebug.dap.channel import Channel
from distdebug.model.streams import STDOUT


class ConsoleOutput:
    """Owns the `output` events of one session."""

    def __init__(self, editor: Channel) -> None:
        self._editor = editor
        self._is_dropping = False

    def mirror(self, stream: int, text: str) -> None:
        """Copy text from the launcher's screen."""
        category = "stdout" if stream == STDOUT else "stderr"
        self._send("console" if text.startswith("distdebug: ") else category, text)

    def say(self, text: str) -> None:
        self._send("console", f"distdebug: {text}\n")

    def from_debugger(self, rank: int, category: str, text: str) -> None:
        """Show logpoints and an expression's prints. print() sends its newline separately."""
        lines = "".join(f"[rank {rank}] {line}\n" for line in text.splitlines() if line.strip())
        if lines:
            self._send("console" if category == "important" else category, lines)

    def _send(self, category: str, text: str) -> None:
        was_dropping, self._is_dropping = self._is_dropping, self._editor.congested
        if not self._is_dropping:
            readable = text.encode(errors="backslashreplace").decode()
            self._editor.event("output", category=category, output=readable)
        elif not was_dropping:
            self._editor.event(
                "output", output="distdebug: output is skipped until the editor catches up\n"
            )
