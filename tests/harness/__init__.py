"""What the tests drive distdebug with: real processes, and a DAP client."""

from harness.editor import Editor, Refused
from harness.job import DEADLINE, EDITOR_TOOLS, EXAMPLES, GALLERY, Job, Script, wait_until

__all__ = [
    "DEADLINE",
    "EDITOR_TOOLS",
    "EXAMPLES",
    "GALLERY",
    "Editor",
    "Job",
    "Refused",
    "Script",
    "wait_until",
]
