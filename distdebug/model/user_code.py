"""The one rule for whether a file holds the user's code, from its name alone.

A rank also knows where distdebug and the debugger are installed; see rank/core/frames.py.
"""

import os
import re

# The pattern finds the standard library of another interpreter, such as that of a joined rank.
_STANDARD_LIBRARY = re.compile(
    rf"^<frozen |^{re.escape(os.path.dirname(os.__file__))}/|/lib(64)?/python3\.\d+t?/"
)


def is_users(file: str) -> bool:
    return not (is_generated(file) or is_library(file))


def is_generated(file: str) -> bool:
    """Code that has no file, such as a dataclass's `__init__`, which is in "<string>"."""
    return file.startswith("<")


def is_library(file: str) -> bool:
    return is_installed(file) or is_standard(file)


def is_standard(file: str) -> bool:
    return not is_installed(file) and _STANDARD_LIBRARY.search(file) is not None


def is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


def package_of(file: str) -> str:
    """The top package of an installed file; empty for any other file."""
    return file.rpartition("-packages/")[2].partition("/")[0].removesuffix(".py")
