"""The one rule for whether a file holds the user's code, from its name alone.

A rank also knows where distdebug and the debugger are installed; see rank/core/frames.py.
"""

import os
import re

from distdebug.model.errors import UsageError

# The pattern finds the standard library of another interpreter, such as that of a joined rank.
_STANDARD_LIBRARY = re.compile(
    rf"^<frozen |^{re.escape(os.path.dirname(os.__file__))}/|/lib(64)?/python3\.\d+t?/"
)


# The installed packages and modules that the user debugs as their own, by their import names.
debugged_packages: frozenset[str] = frozenset()


def is_users(file: str) -> bool:
    return not (is_generated(file) or is_library(file)) or is_debugged(file)


def is_debugged(file: str) -> bool:
    """Whether an installed file is in one of `debugged_packages`."""
    module = f"{in_package(file).removesuffix('.py').replace('/', '.')}."
    return is_installed(file) and any(module.startswith(f"{name}.") for name in debugged_packages)


def package_name(text: str) -> str:
    """Check a name that the user has given for `debugged_packages`."""
    if not all(part.isidentifier() for part in text.split(".")):
        raise UsageError(
            f"{text[:60]!r} is not a package's name; give the name that you import, "
            "such as transformers or megatron.core"
        )
    return text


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
    return in_package(file).partition("/")[0].removesuffix(".py")


def in_package(file: str) -> str:
    """An installed file's path from its top package on, such as `torch/nn/modules/linear.py`."""
    return file.rpartition("-packages/")[2]
