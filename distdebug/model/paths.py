"""Where distdebug's own files are."""

import contextlib
import os
import sys
from collections.abc import Iterator

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
BOOT_FILE = os.path.join(PACKAGE_FOLDER, "rank", "boot.py")
INVENTORY_FILE = os.path.join(PACKAGE_FOLDER, "rank", "inventory.py")
TERMINAL_SHIM_FILE = os.path.join(PACKAGE_FOLDER, "editors", "terminal_shim.py")
HOOK_FILE = os.path.join(PACKAGE_FOLDER, "rank", "sitecustomize.py")
CONTROL_SOCKET, CHILDREN_SOCKET, HOOK_FOLDER = "control", "children", "hook"  # in a job's folder


@contextlib.contextmanager
def socket_address(folder: str, name: str) -> Iterator[str]:
    """A socket's path holds about 100 bytes, which a deep folder would overflow."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield os.path.join(
            f"/proc/self/fd/{descriptor}" if sys.platform == "linux" else folder, name
        )
    finally:
        os.close(descriptor)
